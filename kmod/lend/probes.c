// SPDX-License-Identifier: GPL-2.0
/* The scheduler's tracepoints. They are not exported, but can be found by name. */
#include <linux/tracepoint.h>

#include "lend.h"

static void on_switch(void *unused, bool is_preempted, struct task_struct *previous,
		      struct task_struct *next, unsigned int previous_state)
{
	lend_core_occupy(next, is_preempted || task_is_running(previous));
}

static void on_wake(void *unused, struct task_struct *task)
{
	lend_core_arrival(task_cpu(task), task);
}

static void on_migrate(void *unused, struct task_struct *task, int destination)
{
	/* A task that moves as part of waking is reported by on_wake(). */
	if (READ_ONCE(task->on_rq) && task_is_running(task))
		lend_core_arrival(destination, task);
}

static void on_fork(void *unused, struct task_struct *parent, struct task_struct *child)
{
	lend_thread_forked(parent, child);
}

static void on_exit(void *unused, MANX_EXIT_PROBE_ARGUMENTS)
{
	lend_thread_exiting(task);
}

static struct probe {
	const char *name;
	void *function;
	struct tracepoint *point;
} probes[] = {
	{"sched_process_exit", on_exit}, {"sched_process_fork", on_fork},
	{"sched_switch", on_switch},	 {"sched_wakeup", on_wake},
	{"sched_wakeup_new", on_wake},	 {"sched_migrate_task", on_migrate},
};

static void match(struct tracepoint *point, void *unused)
{
	for (size_t i = 0; i < ARRAY_SIZE(probes); i++)
		if (!strcmp(point->name, probes[i].name))
			probes[i].point = point;
}

int lend_probes_find(void)
{
	for_each_kernel_tracepoint(match, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(probes); i++) {
		if (!probes[i].point) {
			pr_err("manx_lend: this kernel has no %s tracepoint\n", probes[i].name);
			return -ENODEV;
		}
	}
	return 0;
}

static void detach_first(size_t count)
{
	while (count--)
		tracepoint_probe_unregister(probes[count].point, probes[count].function, NULL);
	tracepoint_synchronize_unregister();
}

int lend_probes_attach(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(probes); i++) {
		int error = tracepoint_probe_register(probes[i].point, probes[i].function, NULL);

		if (error) {
			detach_first(i);
			return error;
		}
	}
	return 0;
}

void lend_probes_detach(void)
{
	detach_first(ARRAY_SIZE(probes));
}
