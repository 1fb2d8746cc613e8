// SPDX-License-Identifier: GPL-2.0
/* Loading and unloading, and the faults. */
#include <linux/module.h>

#include "fake_engines.h"

struct workqueue_struct *fake_queue;

static unsigned int full_every, fail_every;
module_param(full_every, uint, 0644);
module_param(fail_every, uint, 0644);

static bool is_due(atomic_t *count, unsigned int every)
{
	return every && atomic_inc_return(count) % every == 0;
}

bool fake_is_full(void)
{
	static atomic_t count;

	return is_due(&count, READ_ONCE(full_every));
}

bool fake_fails(void)
{
	static atomic_t count;

	return is_due(&count, READ_ONCE(fail_every));
}

static int __init fake_init(void)
{
	int error;

	fake_queue = alloc_workqueue("manx_fake_engines", WQ_UNBOUND, 0);
	if (!fake_queue)
		return -ENOMEM;
	error = fake_codec_register();
	if (error)
		goto no_codec;
	error = fake_mover_register();
	if (!error)
		return 0;
	fake_codec_unregister();
no_codec:
	destroy_workqueue(fake_queue);
	return error;
}

static void __exit fake_exit(void)
{
	destroy_workqueue(fake_queue);
	fake_mover_unregister();
	fake_codec_unregister();
}

module_init(fake_init);
module_exit(fake_exit);

MODULE_DESCRIPTION("For tests: a DMA engine and a deflate device that are not there");
MODULE_LICENSE("GPL");
