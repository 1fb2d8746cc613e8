/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the parts of manx_lend share.
 *
 * A core's lock is taken under run-queue locks, so nothing wakes a task or allocates while holding
 * it, and no code holds two of them.
 */
#ifndef MANX_LEND_H
#define MANX_LEND_H

#include <linux/hrtimer.h>
#include <linux/percpu.h>
#include <linux/refcount.h>
#include <linux/sched.h>
#include <linux/smp.h>
#include <linux/timekeeping.h>

#include "compat.h"
#include "uapi/manx_lend.h"

#define LEND_NEVER U64_MAX
/* Threads of a process that never leave the kernel: io_uring's and vhost's. */
#define LEND_KERNEL_WORKER (PF_IO_WORKER | PF_USER_WORKER)
#define LEND_FLUSHES (MANX_LEND_FLUSH_L1D | MANX_LEND_BRANCH_BARRIER)

/* A Harvest thread. The table has one reference, and a pending checkpoint another. */
struct lend_thread {
	struct hlist_node in_table;
	struct task_struct *task;
	refcount_t references;
	bool is_forgotten;
	u64 seen_ns;

	struct callback_head checkpoint;
	bool is_armed; /* from queueing the checkpoint until the thread is let past it */
	bool is_held;  /* whoever takes it off a held list must clear this, or put it back */
	struct list_head in_held;
	u64 held_ns;
	u64 rescued_ns; /* the rescue that last looked at it */
	u64 grace_ns;	/* how long it may still run on a closed core */

	struct list_head in_sweep;
	struct rcu_head rcu;
};

struct lend_core {
	raw_spinlock_t lock;
	unsigned int cpu;
	bool is_online;
	u32 mode;
	u32 flags;
	u64 threshold_ns;
	struct lend_core *next_sibling; /* a ring of the SMT threads of one physical core */
	struct lend_core *leader;	/* the same member for the whole ring */

	enum manx_lend_occupant occupant;
	struct task_struct *task;
	enum manx_lend_occupant last_tenant; /* whose user code ran last */
	enum manx_lend_occupant l1d_tenant;  /* in a leader, the same over the physical core */
	bool is_lent; /* a loan's end shows in the statistics at the next switch */
	u64 grace_began_ns;

	u64 primary_seen_ns; /* when the Primary last woke or left */
	u64 quiet_ns; /* when its threshold passes, or LEND_NEVER while it may want the core */
	u64 reclaim_began_ns;
	u64 polled_ns; /* when a vCPU here last polled through a whole halt */

	struct list_head held;
	struct hrtimer lend_timer;
	struct hrtimer grace_timer;
	struct manx_lend_stats *stats;

	struct hrtimer resched_timer;
	call_single_data_t resched_call;
	u64 slow_until_ns; /* until then, Harvest work here is expected to linger in the kernel */
};

DECLARE_PER_CPU_ALIGNED(struct lend_core, lend_cores);

static inline struct lend_core *lend_core_of(unsigned int cpu)
{
	return per_cpu_ptr(&lend_cores, cpu);
}

#define for_each_sibling(sibling, core)                                                            \
	for (sibling = (core); sibling; sibling = READ_ONCE(sibling->next_sibling),                \
	    sibling = sibling == (core) ? NULL : sibling)

#define for_each_other_sibling(sibling, core)                                                      \
	for (sibling = READ_ONCE((core)->next_sibling); sibling != (core);                         \
	     sibling = READ_ONCE(sibling->next_sibling))

static inline bool lend_core_closes_siblings(const struct lend_core *core)
{
	return READ_ONCE(core->flags) & MANX_LEND_EXCLUSIVE_SIBLINGS;
}

static inline u64 lend_now(void)
{
	return ktime_get_mono_fast_ns();
}

/* policies.c */
int lend_cores_init(void);
void lend_cores_exit(void);
void lend_cores_configure(const struct manx_lend_policy *by_cpu);
void lend_cores_review(void);
void lend_cores_stop(void);

/* cores.c */
void lend_core_init_timers(struct lend_core *core);
u64 lend_core_opens_ns(const struct lend_core *core);
void lend_core_occupy(struct task_struct *task, bool was_runnable);
void lend_core_arrival(unsigned int cpu, struct task_struct *task);
u64 lend_core_contest(struct lend_core *core, u64 now_ns);
bool lend_core_admit(struct lend_core *core, struct lend_thread *thread, u64 now_ns);
void lend_core_close_siblings(const struct lend_core *core);
void lend_core_drop_stale_claim(struct lend_core *core, u64 before_ns);

/* resched.c. The caller has locked the core. */
void lend_resched_init(struct lend_core *core);
bool lend_resched_is_likely(const struct lend_core *core, u64 now_ns);
void lend_resched_start(struct lend_core *core);
void lend_resched_stop(struct lend_core *core, enum manx_lend_occupant next, u64 now_ns);

/* vcpu.c */
bool lend_is_vcpu(const struct task_struct *task);
u64 lend_vcpu_mark_preempted(void);
void lend_vcpu_set_stolen(u64 stolen_ns);
int lend_vcpu_init(void);
void lend_vcpu_exit(void);

/* threads.c */
struct lend_thread *lend_thread_of(const struct task_struct *task);
enum manx_lend_occupant lend_classify(const struct task_struct *task);
void lend_thread_put(struct lend_thread *thread);
void lend_thread_forked(struct task_struct *parent, struct task_struct *child);
void lend_thread_exiting(struct task_struct *task);
int lend_threads_replace(const struct manx_lend_thread *listed, u32 count, u64 listed_ns);
void lend_threads_exit(void);

/* hold.c */
bool lend_hold_arm(struct lend_thread *thread);
bool lend_hold_is_near(const struct lend_thread *thread);
void lend_hold_disarm(struct lend_thread *thread);
void lend_hold_release(struct lend_thread *thread);
void lend_hold_release_some(struct lend_core *core, unsigned int count);

/* rescue.c */
void lend_rescue_exit(void);
void lend_rescue_schedule(void);
void lend_rescue_choose_cpu(void);

/* flush.c */
int lend_flush_init(void);
void lend_flush_exit(void);
u32 lend_supported_flags(void);
void lend_hand_over(struct lend_core *core, enum manx_lend_occupant tenant);

/* stats.c */
int lend_stats_init(void);
void lend_stats_exit(void);
struct manx_lend_stats *lend_stats_of(unsigned int cpu);
int lend_stats_map(struct vm_area_struct *vma);

/* probes.c */
int lend_probes_find(void);
int lend_probes_attach(void);
void lend_probes_detach(void);

/* device.c */
int lend_device_register(void);
void lend_device_unregister(void);

#endif
