// SPDX-License-Identifier: GPL-2.0
/* Loading and unloading. A run pins its file, and so the module. */
#include <linux/module.h>

#include "flow.h"

struct workqueue_struct *flow_queue;

static int __init flow_init(void)
{
	int error;

	flow_nonces_init();
	flow_queue = alloc_workqueue("manx_flow", WQ_UNBOUND | WQ_SYSFS, 0);
	if (!flow_queue)
		return -ENOMEM;
	error = flow_device_register();
	if (error)
		destroy_workqueue(flow_queue);
	return error;
}

static void __exit flow_exit(void)
{
	flow_device_unregister();
	destroy_workqueue(flow_queue);
}

module_init(flow_init);
module_exit(flow_exit);

MODULE_DESCRIPTION("Runs chains of copying, checksums, compression and encryption for io_uring");
MODULE_LICENSE("GPL");
MODULE_VERSION(__stringify(MANX_FLOW_ABI));
