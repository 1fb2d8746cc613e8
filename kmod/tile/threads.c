// SPDX-License-Identifier: GPL-2.0
/* Which function each thread belongs to. A task is only a key here, and leaves as it exits. */
#include <linux/hashtable.h>
#include <linux/slab.h>

#include "requests.h"
#include "tile.h"

#define JUST_LISTED U64_MAX

struct member {
	struct hlist_node node;
	const struct task_struct *task;
	struct tile_function function; /* never changed; the member is replaced */
	u64 born_ns;
	struct rcu_head rcu;
};

static DEFINE_HASHTABLE(members, 12);
static DEFINE_RAW_SPINLOCK(members_lock);
static unsigned int member_count;

static struct member *find(const struct task_struct *task)
{
	struct member *member;

	hash_for_each_possible_rcu(members, member, node, (unsigned long)task,
				   lockdep_is_held(&members_lock))
		if (member->task == task)
			return member;
	return NULL;
}

bool tile_function_of(const struct task_struct *task, struct tile_function *function)
{
	struct member *member;

	rcu_read_lock();
	member = find(task);
	if (member)
		*function = member->function;
	rcu_read_unlock();
	return member;
}

/* An exiting task sets its flag before it takes the lock, so none is left behind. */
static bool enrol(const struct task_struct *task, struct tile_function function, u64 born_ns,
		  gfp_t allocation)
{
	struct member *spare = kmalloc(sizeof(*spare), allocation | __GFP_NOWARN), *known;
	bool is_enrolled = true;

	if (!spare)
		return false;
	*spare = (struct member){.task = task, .function = function, .born_ns = born_ns};
	raw_spin_lock(&members_lock);
	known = find(task);
	if (known) {
		hlist_replace_rcu(&known->node, &spare->node);
	} else if (member_count < MANX_TILE_MAX_THREADS && !(READ_ONCE(task->flags) & PF_EXITING)) {
		hash_add_rcu(members, &spare->node, (unsigned long)task);
		member_count++;
	} else {
		is_enrolled = false;
	}
	raw_spin_unlock(&members_lock);
	if (known)
		kfree_rcu(known, rcu);
	if (!is_enrolled)
		kfree(spare);
	return is_enrolled;
}

/* This runs before the child first does. A child that finds no memory waits for the next list. */
void tile_thread_forked(void *unused, struct task_struct *parent, struct task_struct *child)
{
	struct tile_function function;

	if (tile_function_of(parent, &function))
		enrol(child, function, ktime_get_ns(), GFP_ATOMIC);
}

/* Unlocks the members, and removes this one first if it is not NULL. */
static void unlock_without(struct member *member) __releases(members_lock)
{
	if (member) {
		hash_del_rcu(&member->node);
		member_count--;
	}
	raw_spin_unlock(&members_lock);
	if (member)
		kfree_rcu(member, rcu);
}

void tile_thread_exiting(void *unused, MANX_EXIT_PROBE_ARGUMENTS)
{
	raw_spin_lock(&members_lock);
	unlock_without(find(task));
}

/* Removes what was neither listed nor born after the list. */
static void sweep(struct hlist_head *bucket, u64 listed_ns)
{
	struct member *member;

	do {
		raw_spin_lock(&members_lock);
		hlist_for_each_entry(member, bucket, node)
			if (member->born_ns < listed_ns)
				break;
		unlock_without(member);
	} while (member);

	raw_spin_lock(&members_lock);
	hlist_for_each_entry(member, bucket, node)
		if (member->born_ns == JUST_LISTED)
			member->born_ns = 0;
	raw_spin_unlock(&members_lock);
}

/* Callers take turns. Returns how many of the listed threads are now in the set. */
int tile_threads_replace(const struct manx_tile_thread *listed, u32 count, u64 listed_ns)
{
	int found = 0;

	for (u32 i = 0; i < count; i++) {
		struct task_struct *task = manx_get_thread(listed[i].tid, listed[i].start_ticks);
		struct tile_function function = {listed[i].function, listed[i].ways,
						 listed[i].code_ways};

		if (task) {
			found += enrol(task, function, JUST_LISTED, GFP_KERNEL);
			put_task_struct(task);
		}
		cond_resched();
	}
	for (size_t bucket = 0; bucket < HASH_SIZE(members); bucket++)
		if (!hlist_empty(&members[bucket]))
			sweep(&members[bucket], listed_ns);
	return found;
}
