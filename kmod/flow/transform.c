// SPDX-License-Identifier: GPL-2.0
/* A stage's call of the crypto API: on its first choice of driver, and then on the CPU. */
#include <crypto/acompress.h>
#include <crypto/aead.h>
#include <crypto/hash.h>
#include <linux/random.h>
#include <linux/vmalloc.h>

#include "flow.h"

/* There is no backlog: when a device's queue is full, the CPU does the work. */
#define REQUEST_FLAGS CRYPTO_TFM_REQ_MAY_SLEEP

static u32 nonce_prefix;
static atomic64_t nonces;

void flow_nonces_init(void)
{
	wait_for_random_bytes();
	nonce_prefix = get_random_u32();
	atomic64_set(&nonces, get_random_u64());
}

/* A count from a random place among 2^96, shared by all keys. */
static void next_nonce(u8 *nonce)
{
	__be64 count = cpu_to_be64(atomic64_inc_return(&nonces));

	memcpy(nonce, &nonce_prefix, sizeof(nonce_prefix));
	memcpy(nonce + sizeof(nonce_prefix), &count, sizeof(count));
}

static void completed(manx_crypto_argument argument, int result)
{
	struct flow_run *run = manx_crypto_data(argument);

	if (result == -EINPROGRESS)
		return;
	run->result = result;
	queue_work(flow_queue, &run->work);
}

static int start_checksum(struct flow_run *run, struct flow_transform *transform, bool is_check)
{
	u32 size = run->size - (is_check ? FLOW_CRC_BYTES : 0);
	struct ahash_request *request = ahash_request_alloc(transform->tfm, GFP_KERNEL);

	run->request = request;
	run->produced = size;
	if (!request || flow_buffer_list(run->from, 0, size, &run->source))
		return -ENOMEM;
	ahash_request_set_callback(request, REQUEST_FLAGS, completed, run);
	ahash_request_set_crypt(request, run->source.sgl, (u8 *)&run->digest, size);
	return crypto_ahash_digest(request);
}

/*
 * Where the kernel's inflate reads a list piece by piece, it remembers only 2 KB of its output from
 * one piece to the next. A stream that refers further back is then refused, or crashes the kernel.
 * So it gets one piece, and may not sleep, for which it would split that into pages.
 */
static int map_for_inflate(struct flow_run *run, struct acomp_req *request)
{
#ifdef MANX_HAS_ACOMP_ADDRESSES
	run->mapped_source = flow_buffer_map(run->from, request->slen);
	run->mapped_target = flow_buffer_map(run->to, request->dlen);
	if (!run->mapped_source || !run->mapped_target)
		return -ENOMEM;
	acomp_request_set_callback(request, 0, completed, run);
	acomp_request_set_src_nondma(request, run->mapped_source + run->from->offset,
				     request->slen);
	acomp_request_set_dst_nondma(request, run->mapped_target + run->to->offset, request->dlen);
#endif
	return 0;
}

static int start_codec(struct flow_run *run, struct flow_transform *transform, enum manx_flow_op op)
{
	bool is_compressing = op == MANX_FLOW_DEFLATE || op == MANX_FLOW_ZSTD;
	u32 room = min_t(u32, run->to->capacity, MANX_FLOW_MAX_CODEC_BYTES);
	struct acomp_req *request =
		xchg(&transform->spare, NULL) ?: acomp_request_alloc(transform->tfm);

	run->request = request;
	if (!request || flow_buffer_list(run->from, 0, run->size, &run->source) ||
	    flow_buffer_list(run->to, 0, room, &run->target))
		return -ENOMEM;
	acomp_request_set_callback(request, REQUEST_FLAGS, completed, run);
	acomp_request_set_params(request, run->source.sgl, run->target.sgl, run->size, room);
	if (op == MANX_FLOW_INFLATE && map_for_inflate(run, request))
		return -ENOMEM;
	return is_compressing ? crypto_acomp_compress(request) : crypto_acomp_decompress(request);
}

static int start_cipher(struct flow_run *run, struct flow_transform *transform, bool is_sealing)
{
	struct aead_request *request = aead_request_alloc(transform->tfm, GFP_KERNEL);
	u32 from = is_sealing ? 0 : FLOW_NONCE_BYTES, to = FLOW_NONCE_BYTES - from;

	run->request = request;
	run->produced = is_sealing ? run->size + FLOW_NONCE_BYTES + FLOW_TAG_BYTES
				   : run->size - FLOW_NONCE_BYTES - FLOW_TAG_BYTES;
	if (!request || flow_buffer_list(run->from, from, run->size - from, &run->source) ||
	    flow_buffer_list(run->to, to, run->produced - to, &run->target))
		return -ENOMEM;
	if (is_sealing) {
		next_nonce(run->nonce);
		flow_buffer_write(run->to, 0, run->nonce, FLOW_NONCE_BYTES);
	} else {
		flow_buffer_read(run->from, 0, run->nonce, FLOW_NONCE_BYTES);
	}
	aead_request_set_callback(request, REQUEST_FLAGS, completed, run);
	aead_request_set_crypt(request, run->source.sgl, run->target.sgl, run->size - from,
			       run->nonce);
	aead_request_set_ad(request, 0);
	return is_sealing ? crypto_aead_encrypt(request) : crypto_aead_decrypt(request);
}

static int start(struct flow_run *run, enum manx_flow_op op, struct flow_transform *transform)
{
	if (flow_is_cipher(op))
		return start_cipher(run, transform, op == MANX_FLOW_ENCRYPT);
	if (flow_is_codec(op))
		return start_codec(run, transform, op);
	return start_checksum(run, transform, op == MANX_FLOW_CHECK_CRC);
}

static void end(struct flow_run *run, enum manx_flow_op op, struct flow_transform *transform)
{
	struct acomp_req *codec = flow_is_codec(op) ? run->request : NULL;

	if (codec) {
		run->produced = min(codec->dlen, run->to->capacity);
		if (cmpxchg(&transform->spare, NULL, codec))
			acomp_request_free(codec);
	} else if (flow_is_cipher(op)) {
		aead_request_free(run->request);
	} else if (run->request) {
		ahash_request_free(run->request);
	}
	run->request = NULL;
	sg_free_table(&run->source);
	sg_free_table(&run->target);
	run->source = run->target = (struct sg_table){};
	vunmap(run->mapped_source);
	vunmap(run->mapped_target);
	run->mapped_source = run->mapped_target = NULL;
}

static int explain(struct flow_run *run, enum manx_flow_op op, int result)
{
	if (op == MANX_FLOW_DECRYPT)
		flow_buffer_write(run->to, 0, NULL, run->produced);
	if (result == -ENOMEM || !flow_is_codec(op))
		return result;
	return op == MANX_FLOW_INFLATE || op == MANX_FLOW_UNZSTD ? -EBADMSG : -EMSGSIZE;
}

int flow_transform(struct flow_run *run)
{
	struct flow_stage *stage = &run->chain->stages[run->stage];

	for (;; run->choice++) {
		struct flow_transform *transform = &stage->transforms[run->choice];
		int result = run->request ? run->result : start(run, stage->op, transform);

		if (result == -EINPROGRESS)
			return result;
		end(run, stage->op, transform);
		if (!result && transform->is_device)
			atomic64_inc(&run->session->device_stages);
		if (!result)
			return 0;
		if (run->choice == FLOW_FALLBACK || !stage->transforms[FLOW_FALLBACK].tfm)
			return explain(run, stage->op, result);
		atomic64_inc(&run->session->fallbacks);
	}
}
