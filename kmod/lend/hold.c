// SPDX-License-Identifier: GPL-2.0
/*
 * Holding a Harvest thread while its core is closed.
 *
 * The thread stops at a checkpoint on its way into user or guest mode, where it holds no lock that
 * other processes need. It sleeps there, off the run queue, so the scheduler owes it no share.
 */
#include <linux/sched/task_stack.h>
#include <asm/syscall.h>

#include "lend.h"
#include "trace.h"

/* Puts the current thread on its core's held list, or else lets it past the checkpoint. */
static bool begin_hold(struct lend_thread *thread, bool is_first)
{
	struct lend_core *core;
	bool is_held;
	u64 now_ns;

	local_irq_disable();
	core = this_cpu_ptr(&lend_cores);
	raw_spin_lock(&core->lock);
	now_ns = lend_now();
	if (is_first)
		thread->held_ns = now_ns;
	is_held = !READ_ONCE(thread->is_forgotten) && !(current->flags & PF_EXITING) &&
		  !lend_core_admit(core, thread, now_ns);
	if (is_held) {
		thread->is_held = true;
		list_add_tail(&thread->in_held, &core->held);
		core->stats->holds++;
		trace_manx_lend_hold(core->cpu, current->pid);
	} else {
		thread->is_armed = false;
	}
	raw_spin_unlock_irq(&core->lock);
	return is_held;
}

/*
 * A signal would wake the thread onto the Primary's core, so it sleeps through them. The rescue
 * looks for signals instead, and finds it another. TASK_IDLE also keeps it out of the load average.
 */
static void sleep_until_released(struct lend_thread *thread)
{
	for (;;) {
		set_current_state(TASK_IDLE);
		if (!smp_load_acquire(&thread->is_held))
			break;
		schedule();
	}
	__set_current_state(TASK_RUNNING);
}

static void checkpoint(struct callback_head *work)
{
	struct lend_thread *thread = container_of(work, struct lend_thread, checkpoint);

	if (begin_hold(thread, true)) {
		u64 stolen_ns = lend_vcpu_mark_preempted();

		do {
			lend_rescue_schedule();
			sleep_until_released(thread);
		} while (begin_hold(thread, false));
		lend_vcpu_set_stolen(stolen_ns + lend_now() - thread->held_ns);
	}
	lend_thread_put(thread);
}

/* The caller has locked the core that the thread runs on. True if it was not armed before. */
bool lend_hold_arm(struct lend_thread *thread)
{
	/* A worker runs task work too, but while it holds locks. */
	if (thread->is_armed || (READ_ONCE(thread->task->flags) & LEND_KERNEL_WORKER))
		return false;
	/* The table's reference outlasts any RCU reader that found the thread. */
	refcount_inc(&thread->references);
	thread->checkpoint.func = checkpoint;
	thread->is_armed = manx_task_work_add(thread->task, &thread->checkpoint);
	if (!thread->is_armed)
		refcount_dec(&thread->references);
	return thread->is_armed;
}

/* Whether a thread that is not running will meet its checkpoint as soon as it does. */
bool lend_hold_is_near(const struct lend_thread *thread)
{
	struct task_struct *task = thread->task;

	return thread->is_armed &&
	       (lend_is_vcpu(task) || syscall_get_nr(task, task_pt_regs(task)) < 0);
}

/* A thread that blocked in the kernel after it was armed might never reach its checkpoint. */
void lend_hold_disarm(struct lend_thread *thread)
{
	if (manx_task_work_withdraw(thread->task, &thread->checkpoint))
		lend_thread_put(thread);
}

/* The caller has taken the thread off a held list. */
void lend_hold_release(struct lend_thread *thread)
{
	rcu_read_lock();
	smp_store_release(&thread->is_held, false);
	wake_up_process(thread->task);
	rcu_read_unlock();
}

/* Each thread asks again wherever it wakes, so releasing one needlessly is harmless. */
void lend_hold_release_some(struct lend_core *core, unsigned int count)
{
	struct lend_thread *thread, *next;
	unsigned long interrupts;
	LIST_HEAD(released);

	raw_spin_lock_irqsave(&core->lock, interrupts);
	while (count-- && !list_empty(&core->held))
		list_move_tail(core->held.next, &released);
	raw_spin_unlock_irqrestore(&core->lock, interrupts);
	list_for_each_entry_safe(thread, next, &released, in_held)
		lend_hold_release(thread);
}
