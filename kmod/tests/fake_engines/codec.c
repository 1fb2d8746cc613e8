// SPDX-License-Identifier: GPL-2.0
/* A deflate device, which the crypto API prefers. The kernel's software does its work. */
#include <crypto/internal/acompress.h>
#include <linux/module.h>
#include <linux/slab.h>

#include "fake_engines.h"

struct call {
	struct work_struct work;
	struct acomp_req *request;
	bool is_compressing;
};

static struct crypto_acomp *software;

static void do_call(struct work_struct *work)
{
	struct call *call = container_of(work, struct call, work);
	struct acomp_req *request = call->request;
	struct acomp_req *inner = fake_fails() ? NULL : acomp_request_alloc(software);
	int result = -EIO;

	if (inner) {
		acomp_request_set_params(inner, request->src, request->dst, request->slen,
					 request->dlen);
		result = call->is_compressing ? crypto_acomp_compress(inner)
					      : crypto_acomp_decompress(inner);
		request->dlen = inner->dlen;
		acomp_request_free(inner);
	}
	kfree(call);
	local_bh_disable();
	acomp_request_complete(request, result);
	local_bh_enable();
}

static int begin(struct acomp_req *request, bool is_compressing)
{
	struct call *call = fake_is_full() ? NULL : kzalloc(sizeof(*call), GFP_NOWAIT);

	if (!call)
		return -ENOSPC;
	call->request = request;
	call->is_compressing = is_compressing;
	INIT_WORK(&call->work, do_call);
	queue_work(fake_queue, &call->work);
	return -EINPROGRESS;
}

static int compress(struct acomp_req *request)
{
	return begin(request, true);
}

static int decompress(struct acomp_req *request)
{
	return begin(request, false);
}

static struct acomp_alg algorithm = {
	.compress = compress,
	.decompress = decompress,
	.base = {.cra_name = "deflate",
		 .cra_driver_name = "deflate-fake",
		 .cra_priority = 1000,
		 .cra_flags = CRYPTO_ALG_ASYNC,
		 .cra_module = THIS_MODULE},
};

int fake_codec_register(void)
{
	int error;

	software = crypto_alloc_acomp("deflate", 0, CRYPTO_ALG_ASYNC);
	if (IS_ERR(software))
		return PTR_ERR(software);
	error = crypto_register_acomp(&algorithm);
	if (error)
		crypto_free_acomp(software);
	return error;
}

void fake_codec_unregister(void)
{
	crypto_unregister_acomp(&algorithm);
	crypto_free_acomp(software);
}
