// SPDX-License-Identifier: GPL-2.0
/*
 * Who has each core, and whether a Harvest thread may.
 *
 * A module cannot see a run queue, so it does not count a Primary's runnable threads. Any sign of
 * one claims the core, and only proof that none is left makes it quiet: the core goes idle, or a
 * Harvest thread finds itself alone on it. A wrong claim thus costs a moment of harvesting, and
 * never any of the Primary's time.
 */
#include <linux/sched/stat.h>

#include "lend.h"
#include "stats.h"
#include "trace.h"

/* Wakes happen in an interrupt, which a returning Primary waits out, so a crowd wakes in turns. */
#define WAKES_AT_ONCE 2
#define WAKE_GAP_NS (50 * NSEC_PER_USEC)

/* From when Harvest threads may run on a core. Without its lock this is only a hint. */
u64 lend_core_opens_ns(const struct lend_core *core)
{
	u64 opens_ns = READ_ONCE(core->quiet_ns);
	const struct lend_core *sibling;

	if (!READ_ONCE(core->is_online))
		return 0;
	if (READ_ONCE(core->mode) == MANX_LEND_KEEP)
		return LEND_NEVER;
	for_each_other_sibling(sibling, core)
		if (lend_core_closes_siblings(sibling))
			opens_ns = max(opens_ns, READ_ONCE(sibling->quiet_ns));
	return opens_ns;
}

/* Sets this core's timer for the first opening that a thread held here or next door awaits. */
static void await_opening(struct lend_core *core, u64 earliest_ns)
{
	const struct lend_core *sibling;
	u64 first_ns = LEND_NEVER;

	for_each_sibling(sibling, core)
		if (!list_empty(&sibling->held))
			first_ns = min(first_ns, lend_core_opens_ns(sibling));
	if (first_ns != LEND_NEVER && core->is_online)
		hrtimer_start(&core->lend_timer, max(first_ns, earliest_ns),
			      HRTIMER_MODE_ABS_PINNED_HARD);
}

static enum hrtimer_restart on_opening(struct hrtimer *timer)
{
	struct lend_core *core = container_of(timer, struct lend_core, lend_timer);
	struct lend_core *sibling;

	for_each_sibling(sibling, core)
		if (lend_now() >= lend_core_opens_ns(sibling))
			lend_hold_release_some(sibling, WAKES_AT_ONCE);
	raw_spin_lock(&core->lock);
	await_opening(core, lend_now() + WAKE_GAP_NS);
	raw_spin_unlock(&core->lock);
	return HRTIMER_NORESTART;
}

static void become_quiet(struct lend_core *core)
{
	if (core->quiet_ns == LEND_NEVER)
		WRITE_ONCE(core->quiet_ns, core->primary_seen_ns + core->threshold_ns);
	core->reclaim_began_ns = 0;
}

/* Ends this CPU's claim if the Harvest task on it has no rival. */
static void try_quiet(struct lend_core *core)
{
	if (core->quiet_ns == LEND_NEVER && single_task_running()) {
		become_quiet(core);
		await_opening(core, 0);
	}
}

/*
 * Lets the running Harvest task go on, if the core is open or it has a signal to take. A kernel
 * worker has no `thread`.
 */
static bool admit(struct lend_core *core, struct lend_thread *thread, u64 now_ns)
{
	if (now_ns >= lend_core_opens_ns(core)) {
		if (thread)
			thread->grace_ns = 0;
		core->grace_began_ns = 0;
		if (core->mode == MANX_LEND_LEND && !core->is_lent) {
			core->is_lent = true;
			lend_stats_account(core, now_ns);
			core->stats->loans++;
			trace_manx_lend_loan(core->cpu, core->task->pid,
					     now_ns - core->primary_seen_ns);
		}
	} else if (!thread || !thread->grace_ns) {
		return false;
	} else if (!core->grace_began_ns) {
		core->grace_began_ns = now_ns;
		hrtimer_start(&core->grace_timer, now_ns + thread->grace_ns,
			      HRTIMER_MODE_ABS_PINNED_HARD);
	}
	lend_hand_over(core, MANX_LEND_HARVEST);
	return true;
}

static void end_grace(struct lend_core *core, u64 now_ns)
{
	struct lend_thread *thread = lend_thread_of(core->task);

	if (thread)
		thread->grace_ns -= min(thread->grace_ns, now_ns - core->grace_began_ns);
	core->grace_began_ns = 0;
}

/* Stops the running Harvest thread, if there is one, before it runs more of its own code. */
static void evict(struct lend_core *core)
{
	struct lend_thread *thread;

	if (core->occupant != MANX_LEND_HARVEST || core->grace_began_ns)
		return;
	thread = lend_thread_of(core->task);
	/* Wake-up preemption has usually sent the interrupt already. */
	if (thread && lend_hold_arm(thread) && !test_tsk_need_resched(core->task))
		kick_process(core->task);
}

static enum hrtimer_restart on_grace_end(struct hrtimer *timer)
{
	struct lend_core *core = container_of(timer, struct lend_core, grace_timer);

	rcu_read_lock();
	raw_spin_lock(&core->lock);
	if (core->grace_began_ns) {
		end_grace(core, lend_now());
		evict(core);
	}
	raw_spin_unlock(&core->lock);
	rcu_read_unlock();
	return HRTIMER_NORESTART;
}

void lend_core_init_timers(struct lend_core *core)
{
	manx_timer_setup(&core->lend_timer, on_opening);
	manx_timer_setup(&core->grace_timer, on_grace_end);
}

/* Takes the core for its Primary. True if the caller must close its siblings, once unlocked. */
static __always_inline bool claim(struct lend_core *core, u64 now_ns)
{
	if (core->mode == MANX_LEND_OPEN || !core->is_online || core->quiet_ns == LEND_NEVER)
		return false;
	WRITE_ONCE(core->quiet_ns, LEND_NEVER);
	lend_stats_sample(core->stats->idle_histogram, core->primary_seen_ns, now_ns);
	core->primary_seen_ns = now_ns;
	if (core->is_lent && core->occupant == MANX_LEND_HARVEST)
		core->reclaim_began_ns = now_ns;
	core->is_lent = false;
	evict(core);
	return lend_core_closes_siblings(core);
}

/* A sibling that admits a thread meanwhile either sees the claim or is seen here. */
void lend_core_close_siblings(const struct lend_core *core)
{
	struct lend_core *sibling;

	for_each_other_sibling(sibling, core) {
		raw_spin_lock(&sibling->lock);
		sibling->is_lent = false;
		evict(sibling);
		raw_spin_unlock(&sibling->lock);
	}
}

static void finish_reclaim(struct lend_core *core, u64 now_ns)
{
	if (!core->reclaim_began_ns)
		return;
	if (core->flags & LEND_FLUSHES)
		now_ns = lend_now();
	core->stats->reclaims++;
	lend_stats_sample(core->stats->reclaim_histogram, core->reclaim_began_ns, now_ns);
	trace_manx_lend_reclaim(core->cpu, core->task->pid, now_ns - core->reclaim_began_ns);
	core->reclaim_began_ns = 0;
}

/* The scheduler has picked a Harvest task. True if the caller must close the core's siblings. */
static bool enter_harvest(struct lend_core *core, enum manx_lend_occupant previous,
			  bool was_runnable, u64 now_ns)
{
	struct lend_thread *thread = lend_thread_of(core->task);
	/* Kernel threads carry a Primary's I/O, so they too must not wait. */
	bool must_close = previous == MANX_LEND_KERNEL && was_runnable && claim(core, now_ns);

	try_quiet(core);
	if (admit(core, thread, now_ns))
		return must_close;
	if (thread)
		lend_hold_arm(thread);
	if (core->quiet_ns == LEND_NEVER && !(thread && lend_hold_is_near(thread)) &&
	    (was_runnable || lend_resched_is_likely(core, now_ns)))
		lend_resched_start(core);
	return must_close;
}

/* Kept out of line, so that the usual switch does not pay to save its registers. */
static noinline void change_occupant(struct lend_core *core, struct task_struct *task,
				     enum manx_lend_occupant occupant, bool was_runnable)
{
	enum manx_lend_occupant previous = core->occupant;
	bool must_close = false;
	u64 now_ns;

	raw_spin_lock(&core->lock);
	now_ns = lend_now();
	if (core->grace_began_ns)
		end_grace(core, now_ns);
	if (previous == MANX_LEND_HARVEST && occupant != MANX_LEND_HARVEST)
		lend_resched_stop(core, occupant, now_ns);
	else if (previous == MANX_LEND_PRIMARY)
		core->primary_seen_ns = now_ns;
	WRITE_ONCE(core->task, task);
	WRITE_ONCE(core->occupant, occupant);
	lend_stats_account(core, now_ns);

	switch (occupant) {
	case MANX_LEND_PRIMARY:
		must_close = claim(core, now_ns);
		lend_hand_over(core, MANX_LEND_PRIMARY);
		finish_reclaim(core, now_ns);
		break;
	case MANX_LEND_HARVEST:
		must_close = enter_harvest(core, previous, was_runnable, now_ns);
		break;
	case MANX_LEND_IDLE:
		/* Core scheduling may idle a core that its Primary still wants. */
		if (previous != MANX_LEND_PRIMARY || !was_runnable)
			become_quiet(core);
		await_opening(core, 0);
		break;
	case MANX_LEND_KERNEL:
		break;
	}
	raw_spin_unlock(&core->lock);
	if (must_close)
		lend_core_close_siblings(core);
}

/* Gives this CPU's core to a task. Interrupts are off. */
void lend_core_occupy(struct task_struct *task, bool was_runnable)
{
	struct lend_core *core = this_cpu_ptr(&lend_cores);
	enum manx_lend_occupant occupant = lend_classify(task);

	/* Between a Primary's own threads the claim stands, and the same account is charged. */
	if (occupant == MANX_LEND_PRIMARY && core->occupant == MANX_LEND_PRIMARY &&
	    !(core->flags & LEND_FLUSHES)) {
		WRITE_ONCE(core->task, task);
		WRITE_ONCE(core->stats->tid, task->pid);
		return;
	}
	change_occupant(core, task, occupant, was_runnable);
}

/* A task has become runnable on a core, which may be another CPU's. Interrupts are off. */
void lend_core_arrival(unsigned int cpu, struct task_struct *task)
{
	struct lend_core *core = lend_core_of(cpu);
	enum manx_lend_occupant arriving;
	bool must_close = false;

	if (READ_ONCE(core->occupant) == MANX_LEND_PRIMARY || READ_ONCE(task->on_cpu) ||
	    READ_ONCE(core->mode) == MANX_LEND_OPEN)
		return;
	arriving = lend_classify(task);
	if (arriving == MANX_LEND_HARVEST)
		return;
	raw_spin_lock(&core->lock);
	if (arriving == MANX_LEND_PRIMARY) {
		u64 now_ns = lend_now();

		must_close = claim(core, now_ns);
		if (core->occupant == MANX_LEND_HARVEST) {
			core->primary_seen_ns = now_ns;
			if (lend_resched_is_likely(core, now_ns))
				lend_resched_start(core);
		}
	} else if (core->occupant == MANX_LEND_HARVEST) {
		/* A kernel thread ends a loan only if it turns out to wait. */
		lend_resched_start(core);
	}
	raw_spin_unlock(&core->lock);
	if (must_close)
		lend_core_close_siblings(core);
}

/*
 * Claims this CPU's core if a Harvest task is on it while another task waits. Returns how long it
 * has been since the Primary woke or ran, or LEND_NEVER if nothing waits. Interrupts are off.
 */
u64 lend_core_contest(struct lend_core *core, u64 now_ns)
{
	u64 waited_ns = LEND_NEVER;
	bool must_close = false;

	raw_spin_lock(&core->lock);
	if (core->occupant == MANX_LEND_HARVEST && !core->grace_began_ns) {
		try_quiet(core);
		if (!single_task_running()) {
			must_close = claim(core, now_ns);
			waited_ns = now_ns - min(now_ns, core->primary_seen_ns);
		}
	}
	raw_spin_unlock(&core->lock);
	if (must_close)
		lend_core_close_siblings(core);
	return waited_ns;
}

/* Whether the current thread, at its checkpoint and with its core locked, may go on. */
bool lend_core_admit(struct lend_core *core, struct lend_thread *thread, u64 now_ns)
{
	try_quiet(core);
	return admit(core, thread, now_ns);
}

/* A claim is left standing on an idle core if the task that made it then ran elsewhere. */
void lend_core_drop_stale_claim(struct lend_core *core, u64 before_ns)
{
	if (READ_ONCE(core->occupant) != MANX_LEND_IDLE || READ_ONCE(core->quiet_ns) != LEND_NEVER)
		return;
	raw_spin_lock_irq(&core->lock);
	if (core->occupant == MANX_LEND_IDLE && core->primary_seen_ns < before_ns)
		become_quiet(core);
	raw_spin_unlock_irq(&core->lock);
}
