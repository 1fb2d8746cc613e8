// SPDX-License-Identifier: GPL-2.0
/* The scheduler's tracepoints. */
#include "probes.h"
#include "lend.h"

static void on_switch(void *unused, MANX_SWITCH_PROBE_ARGUMENTS)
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
	MANX_PROBE(sched_process_exit, on_exit),
	MANX_PROBE(sched_process_fork, on_fork),
	MANX_PROBE(sched_switch, on_switch),
	MANX_PROBE(sched_wakeup, on_wake),
	MANX_PROBE(sched_wakeup_new, on_wake),
	MANX_PROBE(sched_migrate_task, on_migrate),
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
