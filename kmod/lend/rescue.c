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
/* Threads that cannot go anywhere are looked at in turns, so that a crowd costs no more. */
#define MAX_PUT_BACK 8

static unsigned int signal_grace_us = 500;
module_param(signal_grace_us, uint, 0644);
MODULE_PARM_DESC(signal_grace_us, "How long a held thread with no open core runs for a signal");

static void rescue(struct work_struct *work);
static DECLARE_DELAYED_WORK(rescue_work, rescue);
static unsigned int rescue_cpu;

/* A work item never runs twice at once, so it has these to itself. */
static struct cpumask open_cores, empty_cores, unowned_cores, candidates;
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

/* Notes the cores that could take a thread, once for the whole pass. */
static void survey(u64 now_ns)
{
	unsigned int cpu;

	cpumask_clear(&open_cores);
	cpumask_clear(&empty_cores);
	cpumask_clear(&unowned_cores);
	for_each_cpu(cpu, cpu_active_mask) {
		struct lend_core *core = lend_core_of(cpu);

		lend_core_drop_stale_claim(core, now_ns - PATIENCE_NS);
		if (now_ns < lend_core_opens_ns(core))
			continue;
		__cpumask_set_cpu(cpu, &open_cores);
		if (READ_ONCE(core->occupant) == MANX_LEND_IDLE)
			__cpumask_set_cpu(cpu, &empty_cores);
		if (READ_ONCE(core->mode) == MANX_LEND_OPEN)
			__cpumask_set_cpu(cpu, &unowned_cores);
	}
}

static void prefer(const struct cpumask *preferred)
{
	if (cpumask_intersects(&candidates, preferred))
		cpumask_and(&candidates, &candidates, preferred);
}

/* An empty core comes first, then one with no Primary, then a near one. Equals take turns. */
static unsigned int choose_target(const struct task_struct *task, unsigned int from)
{
	if (!cpumask_and(&candidates, &task->cpus_mask, &open_cores))
		return nr_cpu_ids;
	prefer(&empty_cores);
	prefer(&unowned_cores);
	prefer(cpumask_of_node(cpu_to_node(from)));
	last_target = cpumask_next(last_target, &candidates);
	if (last_target >= nr_cpu_ids)
		last_target = cpumask_first(&candidates);
	__cpumask_clear_cpu(last_target, &empty_cores);
	return last_target;
}

struct move {
	struct lend_thread *thread;
	bool is_done;
};

/*
 * Left to itself, the scheduler would wake the thread on the idlest core, which is likely a closed
 * one. So for one wake the thread's cpus_ptr names this CPU alone, as it does under
 * migrate_disable(). Its affinity is another field, which its owner may read and write meanwhile.
 * This runs in an interrupt, so the thread cannot run here before the pointer is back.
 */
static void wake_here(void *argument)
{
	struct move *move = argument;
	struct lend_thread *thread = move->thread;
	struct task_struct *task = thread->task;
	unsigned int cpu = smp_processor_id();
	bool can_move;

	raw_spin_lock(&task->pi_lock);
	/* A thread that has not yet left its run queue would wake where it is. */
	can_move = !READ_ONCE(task->on_rq) && !READ_ONCE(task->on_cpu) && !task_is_running(task) &&
		   cpu_active(cpu) && cpumask_test_cpu(cpu, &task->cpus_mask);
	if (can_move)
		task->cpus_ptr = cpumask_of(cpu);
	raw_spin_unlock(&task->pi_lock);
	if (!can_move)
		return;
	wake_up_process(task);
	raw_spin_lock(&task->pi_lock);
	task->cpus_ptr = &task->cpus_mask;
	/* If its owner has just barred this CPU, the thread stays held and sleeps again. */
	move->is_done = cpumask_test_cpu(cpu, &task->cpus_mask);
	raw_spin_unlock(&task->pi_lock);
	if (move->is_done) {
		trace_manx_lend_move(cpu, task->pid, lend_now() - thread->held_ns);
		lend_hold_release(thread);
	}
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

/* True if the thread is now runnable there. It has then been released, and may be gone. */
static bool send(struct lend_core *from, struct lend_thread *thread, unsigned int target)
{
	struct move move = {.thread = thread};

	/* If the target went offline meanwhile, the kernel would discard the whole affinity. */
	if (!cpus_read_trylock())
		return false;
	smp_call_function_single(target, wake_here, &move, true);
	cpus_read_unlock();
	/* Only the rescue writes this counter, so it needs no lock. */
	from->stats->moves += move.is_done && target != from->cpu;
	return move.is_done;
}

/* Takes a thread that is on no list and has nowhere to go. False if it is put back. */
static bool release_if_due(struct lend_core *core, struct lend_thread *thread, u64 opens_ns)
{
	bool is_released = true;

	raw_spin_lock_irq(&core->lock);
	if (has_signal_to_act_on(thread->task)) {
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
	return is_released;
}

/* One thread at a time, because a Primary's wake waits for this lock. The oldest are first. */
static void rescue_from(struct lend_core *core, u64 overdue_ns)
{
	/* KVM polls only while nothing else is runnable, so one thread is enough to end that. */
	bool may_end_polling = READ_ONCE(core->mode) == MANX_LEND_LEND;
	unsigned int put_back = 0;

	while (put_back < MAX_PUT_BACK && !list_empty(&core->held)) {
		struct lend_thread *thread;
		unsigned int target;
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
		target = choose_target(thread->task, core->cpu);
		if (target >= nr_cpu_ids && may_end_polling &&
		    READ_ONCE(core->polled_ns) > thread->held_ns &&
		    !has_signal_to_act_on(thread->task)) {
			target = core->cpu;
			may_end_polling = false;
		}
		if (target >= nr_cpu_ids || !send(core, thread, target))
			put_back += !release_if_due(core, thread, opens_ns);
		cond_resched();
	}
}

static void rescue(struct work_struct *work)
{
	u64 now_ns = lend_now();
	bool is_any_held = false;
	unsigned int cpu;

	survey(now_ns);
	for_each_online_cpu(cpu) {
		struct lend_core *core = lend_core_of(cpu);

		if (list_empty(&core->held))
			continue;
		rescue_from(core, now_ns - PATIENCE_NS);
		is_any_held |= !list_empty(&core->held);
	}
	if (is_any_held)
		lend_rescue_schedule();
}

void lend_rescue_exit(void)
{
	cancel_delayed_work_sync(&rescue_work);
}
