// SPDX-License-Identifier: GPL-2.0
/* The scheduler's tracepoints. */
#include "probes.h"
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

static struct manx_probe probes[] = {
	{"sched_process_exit", on_exit},
	{"sched_process_fork", on_fork},
	{"sched_switch", on_switch},
	{"sched_wakeup", on_wake},
	{"sched_wakeup_new", on_wake},
	{"sched_migrate_task", on_migrate},
	{},
};

int lend_probes_find(void)
{
	return manx_probes_find(probes);
}

int lend_probes_attach(void)
{
	return manx_probes_attach(probes);
}

void lend_probes_detach(void)
{
	manx_probes_detach(probes, NULL);
}
