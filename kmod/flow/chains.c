// SPDX-License-Identifier: GPL-2.0
/* Chains: each stage's drivers, as the crypto API chooses them. */
#include <crypto/acompress.h>
#include <crypto/aead.h>
#include <crypto/hash.h>
#include <linux/slab.h>

#include "flow.h"

static void *allocate(enum manx_flow_op op, u32 mask)
{
#ifdef MANX_HAS_ACOMP_ADDRESSES
	/* A device's driver may pass a list on to the software, which map_for_inflate() avoids. */
	if (op == MANX_FLOW_INFLATE)
		mask |= CRYPTO_ALG_ASYNC;
#endif
	if (flow_is_cipher(op))
		return crypto_alloc_aead("gcm(aes)", 0, mask);
	if (flow_is_codec(op))
		return crypto_alloc_acomp(op >= MANX_FLOW_ZSTD ? "zstd" : "deflate", 0, mask);
	return crypto_alloc_ahash("crc32c", 0, mask);
}

static struct crypto_tfm *base_of(enum manx_flow_op op, void *tfm)
{
	if (flow_is_cipher(op))
		return crypto_aead_tfm(tfm);
	return flow_is_codec(op) ? crypto_acomp_tfm(tfm) : crypto_ahash_tfm(tfm);
}

static void release(enum manx_flow_op op, struct flow_transform *transform)
{
	if (transform->spare)
		acomp_request_free(transform->spare);
	if (transform->tfm)
		crypto_destroy_tfm(transform->tfm, base_of(op, transform->tfm));
}

static bool is_asynchronous(const struct crypto_tfm *tfm)
{
	return tfm->__crt_alg->cra_flags & CRYPTO_ALG_ASYNC;
}

/* No flag says so. The CPU's vector drivers are asynchronous too, for callers in interrupts. */
static bool is_device(struct crypto_tfm *tfm)
{
	const char *name = crypto_tfm_alg_driver_name(tfm);

	return is_asynchronous(tfm) && !strstr(name, "aesni") && !strstr(name, "vaes") &&
	       !strstr(name, "cryptd");
}

static int make_transform(struct flow_transform *transform, const struct manx_flow_stage *wanted,
			  u32 mask)
{
	void *tfm = allocate(wanted->op, mask);

	if (IS_ERR(tfm))
		return PTR_ERR(tfm);
	transform->tfm = tfm;
	transform->is_device = is_device(base_of(wanted->op, tfm));
	if (!flow_is_cipher(wanted->op))
		return 0;
	return crypto_aead_setkey(tfm, wanted->key, wanted->key_size)
		       ?: crypto_aead_setauthsize(tfm, FLOW_TAG_BYTES);
}

static int make_stage(struct flow_stage *stage, const struct manx_flow_stage *wanted)
{
	int error;

	if (wanted->op < MANX_FLOW_COPY || wanted->op > MANX_FLOW_DECRYPT ||
	    (flow_is_cipher(wanted->op) ? wanted->key_size != 16 && wanted->key_size != 32
					: wanted->key_size))
		return -EINVAL;
	stage->op = wanted->op;
	if (stage->op == MANX_FLOW_COPY)
		return 0;
	error = make_transform(&stage->transforms[FLOW_FIRST], wanted, 0);
	if (error || !stage->transforms[FLOW_FIRST].is_device)
		return error;
	error = make_transform(&stage->transforms[FLOW_FALLBACK], wanted, CRYPTO_ALG_ASYNC);
	return error == -ENOENT ? 0 : error;
}

struct flow_chain *flow_chain_make(const struct manx_flow_chain *wanted)
{
	struct flow_chain *chain;
	int error = 0;

	if (wanted->abi != MANX_FLOW_ABI)
		return ERR_PTR(-EPROTO);
	if (!wanted->count || wanted->count > MANX_FLOW_MAX_STAGES)
		return ERR_PTR(-EINVAL);
	chain = kzalloc(sizeof(*chain), GFP_KERNEL_ACCOUNT);
	if (!chain)
		return ERR_PTR(-ENOMEM);
	kref_init(&chain->users);
	chain->count = wanted->count;
	for (u32 i = 0; i < chain->count && !error; i++)
		error = make_stage(&chain->stages[i], &wanted->stages[i]);
	if (error)
		flow_chain_put(chain);
	return error ? ERR_PTR(error) : chain;
}

static void free_chain(struct kref *users)
{
	struct flow_chain *chain = container_of(users, struct flow_chain, users);

	for (u32 i = 0; i < chain->count; i++)
		for (u32 choice = 0; choice < FLOW_CHOICES; choice++)
			release(chain->stages[i].op, &chain->stages[i].transforms[choice]);
	kfree(chain);
}

void flow_chain_put(struct flow_chain *chain)
{
	kref_put(&chain->users, free_chain);
}

void flow_describe_algorithms(struct manx_flow_info *info)
{
	for (enum manx_flow_op op = MANX_FLOW_CRC; op <= MANX_FLOW_DECRYPT; op++) {
		struct flow_transform transform = {allocate(op, 0)};
		struct crypto_tfm *base;

		if (IS_ERR(transform.tfm))
			continue;
		base = base_of(op, transform.tfm);
		info->ops |= BIT(op);
		info->hardware_ops |= is_device(base) ? BIT(op) : 0;
		memcpy(info->drivers[op], crypto_tfm_alg_driver_name(base),
		       strnlen(crypto_tfm_alg_driver_name(base), sizeof(*info->drivers) - 1));
		release(op, &transform);
	}
}
