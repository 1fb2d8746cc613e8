// SPDX-License-Identifier: GPL-2.0
/* Loading and unloading. An open device pins the module, so no controller exists at unload. */
#include <linux/module.h>
#include <linux/rcupdate.h>

#include "lend.h"
#define CREATE_TRACE_POINTS
#include "trace.h"

static int __init lend_init(void)
{
	int error;

	error = lend_probes_find();
	if (error)
		return error;
	error = lend_stats_init();
	if (error)
		return error;
	error = lend_flush_init();
	if (error)
		goto undo_stats;
	error = lend_cores_init();
	if (error)
		goto undo_flush;
	error = lend_vcpu_init();
	if (error)
		goto undo_cores;
	error = lend_device_register();
	if (!error)
		return 0;

	lend_vcpu_exit();
undo_cores:
	lend_cores_exit();
undo_flush:
	lend_flush_exit();
undo_stats:
	lend_stats_exit();
	return error;
}

static void __exit lend_exit(void)
{
	lend_device_unregister();
	lend_threads_exit();
	/* A thread that has dropped its last reference has still to return from its checkpoint. */
	synchronize_rcu_tasks();
	lend_vcpu_exit();
	lend_cores_exit();
	lend_rescue_exit();
	lend_flush_exit();
	lend_stats_exit();
}

module_init(lend_init);
module_exit(lend_exit);

MODULE_DESCRIPTION("Lends idle cores to Harvest threads, with strict priority for their owners");
MODULE_LICENSE("GPL");
MODULE_VERSION(__stringify(MANX_LEND_ABI));
