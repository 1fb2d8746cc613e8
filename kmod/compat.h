/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Everything that differs between kernels, or stands in for what they do not export. features.c
 * says what each MANX_HAS_ name means. flow/compat.h has what only manx_flow uses.
 */
#ifndef MANX_COMPAT_H
#define MANX_COMPAT_H

#include <linux/hrtimer.h>
#include <linux/mm.h>
#include <linux/sched.h>
#include <linux/sched/signal.h>
#include <asm/msr.h>

#include "manx_features.h"

#ifdef MANX_HAS_CPUID_HEADER
#include <asm/cpuid/api.h>
#endif

#ifndef CONFIG_X86_64
#error "Manx's modules need x86-64"
#endif
#if !defined(CONFIG_TRACEPOINTS) || !defined(CONFIG_SMP) || defined(CONFIG_PREEMPT_RT)
#error "Manx's modules need CONFIG_TRACEPOINTS and CONFIG_SMP, and do not support PREEMPT_RT"
#endif

/* Without this flag, vhost's workers are kernel threads. */
#ifndef PF_USER_WORKER
#define PF_USER_WORKER 0
#endif

#ifndef task_is_running
#define task_is_running(task) (READ_ONCE((task)->state) == TASK_RUNNING)
#endif

#ifndef MANX_HAS_TASK_SIGPENDING
#define task_sigpending signal_pending
#endif

#ifndef MANX_HAS_GROUP_EXEC_TASK
#define group_exec_task group_exit_task
#endif

#ifdef MANX_HAS_SWITCH_STATE
#define MANX_SWITCH_PROBE_ARGUMENTS                                                                \
	bool is_preempted, struct task_struct *previous, struct task_struct *next,                 \
		unsigned int unused_state
#else
#define MANX_SWITCH_PROBE_ARGUMENTS                                                                \
	bool is_preempted, struct task_struct *previous, struct task_struct *next
#endif

#ifdef MANX_HAS_EXIT_GROUP_DEAD
#define MANX_EXIT_PROBE_ARGUMENTS struct task_struct *task, bool unused_group_dead
#else
#define MANX_EXIT_PROBE_ARGUMENTS struct task_struct *task
#endif

#ifdef MANX_HAS_WRMSRQ
#define manx_write_msr wrmsrq
#define manx_try_read_msr rdmsrq_safe
#define manx_try_write_msr wrmsrq_safe
#else
#define manx_write_msr wrmsrl
#define manx_try_read_msr rdmsrl_safe
#define manx_try_write_msr wrmsrl_safe
#endif

static inline void manx_timer_setup(struct hrtimer *timer,
				    enum hrtimer_restart (*function)(struct hrtimer *))
{
#ifdef MANX_HAS_HRTIMER_SETUP
	hrtimer_setup(timer, function, CLOCK_MONOTONIC, HRTIMER_MODE_ABS_PINNED_HARD);
#else
	hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_ABS_PINNED_HARD);
	timer->function = function;
#endif
}

static inline void manx_vma_change(struct vm_area_struct *vma, vm_flags_t set, vm_flags_t clear)
{
#ifdef MANX_HAS_VM_FLAGS_MOD
	vm_flags_mod(vma, set, clear);
#else
	vma->vm_flags = (vma->vm_flags | set) & ~clear;
#endif
}

/* Whether it is in a resctrl group, whose class then applies in place of its CPU's. */
static inline bool manx_task_has_own_class(const struct task_struct *task)
{
#ifdef CONFIG_X86_CPU_RESCTRL
	return READ_ONCE(task->closid);
#else
	return false;
#endif
}

/* The process whose memory a kernel thread has borrowed, or NULL. The caller is an RCU reader. */
static inline struct task_struct *manx_memory_owner(const struct task_struct *task)
{
#ifdef CONFIG_MEMCG
	struct mm_struct *memory = READ_ONCE(task->mm);

	return memory ? rcu_dereference_raw(memory->owner) : NULL;
#else
	return NULL;
#endif
}

/*
 * Has a task call work->func before it next enters user or guest mode.
 *
 * Mainline exports no way to add or withdraw task work, so these two follow the protocol of
 * kernel/task_work.c on the task's own list: entries are pushed without a lock, the task takes
 * the whole list at once, and removal holds pi_lock. The list is sealed only after PF_EXITING is
 * set, so the flag is read after the head.
 */
static inline bool manx_task_work_add(struct task_struct *task, struct callback_head *work)
{
	struct callback_head *head;

	do {
		head = smp_load_acquire(&task->task_works);
		if (READ_ONCE(task->flags) & PF_EXITING)
			return false;
		work->next = head;
	} while (cmpxchg(&task->task_works, head, work) != head);
	set_tsk_thread_flag(task, TIF_NOTIFY_RESUME);
	return true;
}

/* False if the task has already taken the work, and so has called it or soon will. */
static inline bool manx_task_work_withdraw(struct task_struct *task, struct callback_head *work)
{
	struct callback_head **link, *entry;

	raw_spin_lock_irq(&task->pi_lock);
	do {
		link = &task->task_works;
		while ((entry = READ_ONCE(*link)) && entry != work)
			link = &entry->next;
	} while (entry && cmpxchg(link, work, work->next) != work);
	raw_spin_unlock_irq(&task->pi_lock);
	return entry;
}

#endif
