// SPDX-License-Identifier: GPL-2.0
/* The set of Harvest threads. It is keyed by task and holds each, so a reused id means nothing. */
#include <linux/hashtable.h>
#include <linux/sched/task.h>
#include <linux/slab.h>
#include <linux/wait.h>

#include "lend.h"
#include "requests.h"

static DEFINE_HASHTABLE(table, 12);
static DEFINE_RAW_SPINLOCK(table_lock);
static unsigned int table_size;

/* Records that are not yet freed, whether in the table or not. */
static atomic_t allocated;
static DECLARE_WAIT_QUEUE_HEAD(all_freed);

/* The caller is an RCU reader, as any is that has interrupts or preemption off. */
struct lend_thread *lend_thread_of(const struct task_struct *task)
{
	struct lend_thread *thread;

	hash_for_each_possible_rcu(table, thread, in_table, (unsigned long)task)
		if (thread->task == task)
			return thread;
	return NULL;
}

/*
 * A worker of io_uring's or vhost's counts as the process that it serves. Most are threads of that
 * process, but before Linux 6.4 vhost's is a kernel thread that borrows its memory. The task must
 * not be running on another CPU, where it could give that memory back.
 */
enum manx_lend_occupant lend_classify(const struct task_struct *task)
{
	unsigned int flags = READ_ONCE(task->flags);

	if (!task->pid)
		return MANX_LEND_IDLE;
	if (flags & PF_KTHREAD) {
		task = manx_memory_owner(task);
		if (!task)
			return MANX_LEND_KERNEL;
	}
	if (lend_thread_of(task))
		return MANX_LEND_HARVEST;
	/* No tracepoint reports a worker's birth, so it may not be in the table yet. */
	if ((flags & LEND_KERNEL_WORKER) && lend_thread_of(READ_ONCE(task->group_leader)))
		return MANX_LEND_HARVEST;
	/* An exiting thread leaves the table before it has finished. */
	return flags & PF_EXITING ? MANX_LEND_KERNEL : MANX_LEND_PRIMARY;
}

static void free_thread(struct rcu_head *rcu)
{
	struct lend_thread *thread = container_of(rcu, struct lend_thread, rcu);

	put_task_struct(thread->task);
	kfree(thread);
	if (atomic_dec_and_test(&allocated))
		wake_up(&all_freed);
}

void lend_thread_put(struct lend_thread *thread)
{
	if (refcount_dec_and_test(&thread->references))
		call_rcu(&thread->rcu, free_thread);
}

static void put_after_readers(struct rcu_head *rcu)
{
	lend_thread_put(container_of(rcu, struct lend_thread, rcu));
}

/* False if the task is exiting, is there already, or there is no room. */
static bool add(struct task_struct *task, gfp_t allocation)
{
	struct lend_thread *thread = kzalloc(sizeof(*thread), allocation | __GFP_NOWARN);
	bool is_added;

	if (!thread)
		return false;
	thread->task = task;
	thread->seen_ns = lend_now();
	refcount_set(&thread->references, 1);

	rcu_read_lock();
	raw_spin_lock(&table_lock);
	is_added = table_size < MANX_LEND_MAX_THREADS && !lend_thread_of(task) &&
		   !(READ_ONCE(task->flags) & PF_EXITING);
	if (is_added) {
		get_task_struct(task);
		atomic_inc(&allocated);
		table_size++;
		hash_add_rcu(table, &thread->in_table, (unsigned long)task);
	}
	raw_spin_unlock(&table_lock);
	rcu_read_unlock();
	if (!is_added)
		kfree(thread);
	return is_added;
}

/* The table is locked. Its reference passes to the caller. */
static void forget(struct lend_thread *thread)
{
	WRITE_ONCE(thread->is_forgotten, true);
	hash_del_rcu(&thread->in_table);
	table_size--;
}

/* This runs before the child first does. A child that finds no memory waits for the next list. */
void lend_thread_forked(struct task_struct *parent, struct task_struct *child)
{
	rcu_read_lock();
	if (lend_thread_of(parent))
		add(child, GFP_ATOMIC);
	rcu_read_unlock();
}

/* An exiting task runs its pending checkpoint, so there is nothing to withdraw. */
void lend_thread_exiting(struct task_struct *task)
{
	struct lend_thread *thread;
	bool is_ours = false;

	rcu_read_lock();
	thread = lend_thread_of(task);
	if (thread) {
		raw_spin_lock(&table_lock);
		is_ours = !thread->is_forgotten;
		if (is_ours)
			forget(thread);
		raw_spin_unlock(&table_lock);
	}
	if (is_ours)
		call_rcu(&thread->rcu, put_after_readers);
	rcu_read_unlock();
}

static bool refresh(const struct task_struct *task)
{
	struct lend_thread *thread;

	rcu_read_lock();
	thread = lend_thread_of(task);
	if (thread)
		thread->seen_ns = LEND_NEVER;
	rcu_read_unlock();
	return thread;
}

/* Removes what was neither listed nor born after the list. True if there was any. */
static bool sweep(u64 listed_ns)
{
	struct lend_thread *thread, *next;
	struct hlist_node *spare;
	LIST_HEAD(swept);
	unsigned int cpu;

	for (size_t bucket = 0; bucket < HASH_SIZE(table); bucket++) {
		if (hlist_empty(&table[bucket]))
			continue;
		raw_spin_lock(&table_lock);
		hlist_for_each_entry_safe(thread, spare, &table[bucket], in_table) {
			if (thread->seen_ns == LEND_NEVER) {
				thread->seen_ns = 0;
			} else if (thread->seen_ns < listed_ns) {
				forget(thread);
				list_add(&thread->in_sweep, &swept);
			}
		}
		raw_spin_unlock(&table_lock);
	}
	if (list_empty(&swept))
		return false;

	/* After this, nothing arms these threads, and none of them begins a hold. */
	synchronize_rcu();
	for_each_possible_cpu(cpu)
		lend_hold_release_some(lend_core_of(cpu), UINT_MAX);
	list_for_each_entry_safe(thread, next, &swept, in_sweep) {
		lend_hold_disarm(thread);
		lend_thread_put(thread);
	}
	return true;
}

/* Callers take turns. Returns how many of the listed threads are now in the set. */
int lend_threads_replace(const struct manx_lend_thread *listed, u32 count, u64 listed_ns)
{
	bool has_changed = false;
	int found = 0;

	for (u32 i = 0; i < count; i++) {
		struct task_struct *task = manx_get_thread(listed[i].tid, listed[i].start_ticks);

		cond_resched();
		if (!task)
			continue;
		if (!refresh(task))
			has_changed |= add(task, GFP_KERNEL);
		found += refresh(task);
		put_task_struct(task);
	}
	has_changed |= sweep(listed_ns);
	if (has_changed)
		lend_cores_review();
	return found;
}

/* The set is empty, but released threads may be waiting for a core to leave their checkpoints. */
void lend_threads_exit(void)
{
	wait_event_idle(all_freed, !atomic_read(&allocated));
	rcu_barrier();
}
