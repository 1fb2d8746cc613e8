// SPDX-License-Identifier: GPL-2.0
/*
 * The slow path for threads that stay held: send them to an open core, or let them take a signal.
 *
 * A short hold is cheaper than a migration and keeps the thread's cache warm, so this looks only
 * once a tick, and only while something is held.
 */
#include <linux/cpu.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/topology.h>
#include <linux/workqueue.h>

#include "lend.h"
#include "trace.h"

#define PATIENCE_NS (2 * NSEC_PER_MSEC)

static unsigned int signal_grace_us = 500;
module_param(signal_grace_us, uint, 0644);
MODULE_PARM_DESC(signal_grace_us, "How long a held thread with no open core runs for a signal");

static void rescue(struct work_struct *work);
static DECLARE_DELAYED_WORK(rescue_work, rescue);
static unsigned int rescue_cpu;

/* A work item never runs twice at once, so it has these to itself. */
static cpumask_var_t filled, saved_affinity;
static unsigned int last_target;

void lend_rescue_schedule(void)
{
	unsigned int cpu = READ_ONCE(rescue_cpu);

	/* Orders the caller's addition to a held list before the test. */
	smp_mb();
	if (delayed_work_pending(&rescue_work))
		return;
	preempt_disable();
	queue_delayed_work_on(cpu_active(cpu) ? cpu : WORK_CPU_UNBOUND, system_highpri_wq,
			      &rescue_work, 1);
	preempt_enable();
}

/* Keeps the work off Primaries' cores where there is another. */
void lend_rescue_choose_cpu(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		const struct lend_core *core = lend_core_of(cpu);

		if (READ_ONCE(core->is_online) && READ_ONCE(core->mode) == MANX_LEND_OPEN) {
			WRITE_ONCE(rescue_cpu, cpu);
			return;
		}
	}
}

/* Higher is better, and 0 is closed. An empty core comes first, and then a near one. */
static int rank(unsigned int cpu, unsigned int from, u64 now_ns)
{
	const struct lend_core *core = lend_core_of(cpu);
	bool is_empty = READ_ONCE(core->occupant) == MANX_LEND_IDLE;

	if (!cpu_active(cpu) || now_ns < lend_core_opens_ns(core))
		return 0;
	return 1 + 4 * (is_empty && !cpumask_test_cpu(cpu, filled)) +
	       2 * (READ_ONCE(core->mode) == MANX_LEND_OPEN) +
	       (cpu_to_node(cpu) == cpu_to_node(from));
}

static bool choose_target(const struct task_struct *task, unsigned int from)
{
	unsigned int cpu, start = (last_target + 1) % nr_cpu_ids;
	u64 now_ns = lend_now();
	int best = 0;

	for_each_cpu_wrap(cpu, &task->cpus_mask, start) {
		int candidate = rank(cpu, from, now_ns);

		if (candidate > best) {
			best = candidate;
			last_target = cpu;
		}
	}
	return best;
}

/*
 * Left to itself, the scheduler would wake the thread on the idlest core, which is likely a closed
 * one. So its affinity is narrowed for the wake. It stays held until that is undone, so that no
 * child inherits the narrow mask. No exported call compares and sets a mask, so one written between
 * a test here and the next line is lost; the agent writes its own again.
 */
static void move(struct lend_thread *thread, unsigned int target)
{
	struct task_struct *task = thread->task;

	/* If the target went offline meanwhile, the kernel would discard the whole affinity. */
	if (target == task_cpu(task) || !cpus_read_trylock())
		return;
	cpumask_copy(saved_affinity, &task->cpus_mask);
	if (cpumask_test_cpu(target, saved_affinity) &&
	    !set_cpus_allowed_ptr(task, cpumask_of(target))) {
		wake_up_process(task);
		/* Any other mask is a newer wish of the task's owner. */
		if (cpumask_equal(&task->cpus_mask, cpumask_of(target)))
			set_cpus_allowed_ptr(task, saved_affinity);
	}
	cpus_read_unlock();
}

/*
 * A thread may meet its checkpoint after taking a fatal signal, when no other can reach it.
 * signal_pending() would also count io_uring's completions.
 */
static bool has_signal_to_act_on(struct task_struct *task)
{
	return task_sigpending(task) || (READ_ONCE(task->signal->flags) & SIGNAL_GROUP_EXIT) ||
	       READ_ONCE(task->signal->group_exec_task);
}

/* Takes a thread that is on no list, and releases it or puts it back. */
static void settle(struct lend_core *core, struct lend_thread *thread, u64 opens_ns)
{
	bool has_target = choose_target(thread->task, core->cpu);
	bool is_released = true;

	if (has_target) {
		cpumask_set_cpu(last_target, filled);
		move(thread, last_target);
	}
	raw_spin_lock_irq(&core->lock);
	if (has_target) {
		core->stats->moves += last_target != core->cpu;
		trace_manx_lend_move(last_target, thread->task->pid, lend_now() - thread->held_ns);
	} else if (has_signal_to_act_on(thread->task)) {
		thread->grace_ns = clamp(READ_ONCE(signal_grace_us), 50U, 1000000U) * NSEC_PER_USEC;
		core->stats->graces++;
	} else if (lend_core_opens_ns(core) >= opens_ns && !READ_ONCE(thread->is_forgotten)) {
		/* A core that became quiet meanwhile has set no timer for a thread off its list. */
		is_released = !core->is_online;
		if (!is_released)
			list_add_tail(&thread->in_held, &core->held);
	}
	raw_spin_unlock_irq(&core->lock);
	if (is_released)
		lend_hold_release(thread);
}

/* One thread at a time, because a Primary's wake waits for this lock. The oldest are first. */
static void rescue_from(struct lend_core *core, u64 overdue_ns)
{
	while (!list_empty(&core->held)) {
		struct lend_thread *thread;
		u64 opens_ns;
		bool is_due;

		raw_spin_lock_irq(&core->lock);
		opens_ns = lend_core_opens_ns(core);
		thread = list_first_entry_or_null(&core->held, struct lend_thread, in_held);
		is_due = thread && thread->held_ns < overdue_ns && thread->rescued_ns != overdue_ns;
		if (is_due) {
			thread->rescued_ns = overdue_ns;
			list_del(&thread->in_held);
		}
		raw_spin_unlock_irq(&core->lock);
		if (!is_due)
			return;
		settle(core, thread, opens_ns);
		cond_resched();
	}
}

static void rescue(struct work_struct *work)
{
	u64 overdue_ns = lend_now() - PATIENCE_NS;
	bool is_any_held = false;
	unsigned int cpu;

	cpumask_clear(filled);
	for_each_online_cpu(cpu)
		lend_core_drop_stale_claim(lend_core_of(cpu), overdue_ns);
	for_each_online_cpu(cpu) {
		struct lend_core *core = lend_core_of(cpu);

		rescue_from(core, overdue_ns);
		is_any_held |= !list_empty(&core->held);
	}
	if (is_any_held)
		lend_rescue_schedule();
}

int lend_rescue_init(void)
{
	if (!zalloc_cpumask_var(&filled, GFP_KERNEL))
		return -ENOMEM;
	if (zalloc_cpumask_var(&saved_affinity, GFP_KERNEL))
		return 0;
	free_cpumask_var(filled);
	return -ENOMEM;
}

void lend_rescue_exit(void)
{
	cancel_delayed_work_sync(&rescue_work);
	free_cpumask_var(saved_affinity);
	free_cpumask_var(filled);
}
