/* SPDX-License-Identifier: GPL-2.0 */
/* Everything that depends on the kernel's version, or stands in for what it does not export. */
#ifndef MANX_COMPAT_H
#define MANX_COMPAT_H

#include <linux/crypto.h>
#include <linux/hrtimer.h>
#include <linux/mm.h>
#include <linux/sched.h>
#include <linux/version.h>
#include <asm/msr.h>
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 8, 0)
#include <linux/io_uring.h>
#else
#include <linux/io_uring/cmd.h>
#endif

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 1, 0) || !defined(CONFIG_X86_64)
#error "Manx's modules need Linux 6.1 or later on x86-64"
#endif
#if !defined(CONFIG_TRACEPOINTS) || !defined(CONFIG_SMP) || defined(CONFIG_PREEMPT_RT)
#error "Manx's modules need CONFIG_TRACEPOINTS and CONFIG_SMP, and do not support PREEMPT_RT"
#endif

#ifndef PF_USER_WORKER
#define PF_USER_WORKER 0
#endif

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 16, 0)
#define manx_write_msr wrmsrl
#define manx_try_read_msr rdmsrl_safe
#define manx_try_write_msr wrmsrl_safe
#define MANX_EXIT_PROBE_ARGUMENTS struct task_struct *task
#else
#define manx_write_msr wrmsrq
#define manx_try_read_msr rdmsrq_safe
#define manx_try_write_msr wrmsrq_safe
#define MANX_EXIT_PROBE_ARGUMENTS struct task_struct *task, bool group_dead
#endif

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 3, 0)
typedef struct crypto_async_request *manx_crypto_argument;
#define manx_crypto_data(argument) ((argument)->data)
#else
typedef void *manx_crypto_argument;
#define manx_crypto_data(argument) (argument)
#endif

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 4, 0)
#define manx_uring_payload(command) ((command)->cmd)
#else
#define manx_uring_payload(command) ((command)->sqe->cmd)
#endif

/* From a worker, which does not hold the ring's lock. */
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 18, 0)
#define manx_uring_done(command, result) io_uring_cmd_done(command, result, 0, IO_URING_F_UNLOCKED)
#else
#define manx_uring_done(command, result) io_uring_cmd_done(command, result, IO_URING_F_UNLOCKED)
#endif

static inline void manx_timer_setup(struct hrtimer *timer,
				    enum hrtimer_restart (*function)(struct hrtimer *))
{
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 13, 0)
	hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_ABS_PINNED_HARD);
	timer->function = function;
#else
	hrtimer_setup(timer, function, CLOCK_MONOTONIC, HRTIMER_MODE_ABS_PINNED_HARD);
#endif
}

static inline void manx_vma_change(struct vm_area_struct *vma, vm_flags_t set, vm_flags_t clear)
{
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 3, 0)
	vma->vm_flags = (vma->vm_flags | set) & ~clear;
#else
	vm_flags_mod(vma, set, clear);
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
