/* SPDX-License-Identifier: GPL-2.0 */
/* What the modules' devices have in common. */
#ifndef MANX_REQUESTS_H
#define MANX_REQUESTS_H

#include <linux/fs.h>
#include <linux/pid.h>
#include <linux/sched/task.h>

#include "compat.h"

static inline bool manx_is_controller(const struct file *file)
{
	return file->f_mode & FMODE_WRITE;
}

static inline int manx_vma_make_read_only(struct vm_area_struct *vma)
{
	if (vma->vm_flags & (VM_WRITE | VM_EXEC))
		return -EPERM;
	/* A child's copy of the mapping would keep a dead controller's session alive. */
	manx_vma_change(vma, VM_DONTCOPY, VM_MAYWRITE | VM_MAYEXEC);
	return vma->vm_pgoff ? -EINVAL : 0;
}

/* The user thread that has this id and began at this time. The caller puts it. */
static inline struct task_struct *manx_get_thread(pid_t tid, u64 start_ticks)
{
	struct task_struct *task;

	rcu_read_lock();
	task = get_pid_task(find_vpid(tid), PIDTYPE_PID);
	rcu_read_unlock();
	if (task && ((task->flags & PF_KTHREAD) ||
		     task->start_boottime / (NSEC_PER_SEC / USER_HZ) != start_ticks)) {
		put_task_struct(task);
		return NULL;
	}
	return task;
}

#endif
