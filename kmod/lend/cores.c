// SPDX-License-Identifier: GPL-2.0
/*
 * Who has each core, and whether a Harvest thread may.
 *
 * A module cannot see a run queue, so it does not count a Primary's runnable threads. Any sign of
 * one claims the core, and only proof that none is left makes it quiet: the core goes idle, or a
 * Harvest thread finds itself alone on it. A wrong claim thus costs a moment of harvesting, and
 * never any of the Primary's time.
 */
#include <linux/cpuhotplug.h>
#include <linux/sched/stat.h>
#include <linux/topology.h>

#include "lend.h"
#include "trace.h"

/* These run no user code, so they cannot be held, and their coming does not end a loan. */
#define KERNEL_ONLY (PF_KTHREAD | PF_IO_WORKER | PF_USER_WORKER | PF_EXITING)

/* Wakes happen in an interrupt, which a returning Primary waits out, so a crowd wakes in turns. */
#define WAKES_AT_ONCE 2
#define WAKE_GAP_NS (50 * NSEC_PER_USEC)

DEFINE_PER_CPU_ALIGNED(struct lend_core, lend_cores);
static enum cpuhp_state hotplug_state;

static enum manx_lend_occupant classify(const struct task_struct *task)
{
	if (!task->pid)
		return MANX_LEND_IDLE;
	if (READ_ONCE(task->flags) & KERNEL_ONLY)
		return MANX_LEND_KERNEL;
	return lend_thread_of(task) ? MANX_LEND_HARVEST : MANX_LEND_PRIMARY;
}

static bool closes_siblings(const struct lend_core *core)
{
	return READ_ONCE(core->flags) & MANX_LEND_EXCLUSIVE_SIBLINGS;
}

/* From when Harvest threads may run on a core. Without its lock this is only a hint. */
u64 lend_core_opens_ns(const struct lend_core *core)
{
	u64 opens_ns = READ_ONCE(core->quiet_ns);
	unsigned int cpu;

	if (!READ_ONCE(core->is_online))
		return 0;
	if (READ_ONCE(core->mode) == MANX_LEND_KEEP)
		return LEND_NEVER;
	for_each_cpu(cpu, topology_sibling_cpumask(core->cpu)) {
		const struct lend_core *sibling = lend_core_of(cpu);

		if (closes_siblings(sibling))
			opens_ns = max(opens_ns, READ_ONCE(sibling->quiet_ns));
	}
	return opens_ns;
}

/* Sets this core's timer for the first opening that a thread held here or next door awaits. */
static void await_opening(struct lend_core *core, u64 earliest_ns)
{
	u64 first_ns = LEND_NEVER;
	unsigned int cpu;

	for_each_cpu(cpu, topology_sibling_cpumask(core->cpu))
		if (!list_empty(&lend_core_of(cpu)->held))
			first_ns = min(first_ns, lend_core_opens_ns(lend_core_of(cpu)));
	if (first_ns != LEND_NEVER && core->is_online)
		hrtimer_start(&core->lend_timer, max(first_ns, earliest_ns),
			      HRTIMER_MODE_ABS_PINNED_HARD);
}

static enum hrtimer_restart on_opening(struct hrtimer *timer)
{
	struct lend_core *core = container_of(timer, struct lend_core, lend_timer);
	unsigned int cpu;

	for_each_cpu(cpu, topology_sibling_cpumask(core->cpu))
		if (lend_now() >= lend_core_opens_ns(lend_core_of(cpu)))
			lend_hold_release_some(lend_core_of(cpu), WAKES_AT_ONCE);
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

/* Lets the running Harvest thread go on, if the core is open or it has a signal to take. */
static bool admit(struct lend_core *core, struct lend_thread *thread, u64 now_ns)
{
	if (now_ns >= lend_core_opens_ns(core)) {
		thread->grace_ns = 0;
		core->grace_began_ns = 0;
		if (core->mode == MANX_LEND_LEND && !core->is_lent) {
			core->is_lent = true;
			lend_stats_account(core, now_ns);
			core->stats->loans++;
			trace_manx_lend_loan(core->cpu, thread->task->pid,
					     now_ns - core->primary_seen_ns);
		}
	} else if (!thread->grace_ns) {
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
	struct lend_thread *thread = core->grace_began_ns ? lend_thread_of(core->task) : NULL;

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

static void end_loan(struct lend_core *core, u64 now_ns)
{
	if (!core->is_lent)
		return;
	core->is_lent = false;
	lend_stats_account(core, now_ns);
}

/* Takes the core for its Primary. True if the caller must close its siblings, once unlocked. */
static bool claim(struct lend_core *core, u64 now_ns)
{
	if (core->mode == MANX_LEND_OPEN || !core->is_online || core->quiet_ns == LEND_NEVER)
		return false;
	WRITE_ONCE(core->quiet_ns, LEND_NEVER);
	lend_stats_sample(core->stats->idle_histogram, core->primary_seen_ns, now_ns);
	core->primary_seen_ns = now_ns;
	if (core->is_lent && core->occupant == MANX_LEND_HARVEST)
		core->reclaim_began_ns = now_ns;
	end_loan(core, now_ns);
	evict(core);
	return closes_siblings(core);
}

/* A sibling that admits a thread meanwhile either sees the claim or is seen here. */
static void close_siblings(const struct lend_core *core, u64 now_ns)
{
	unsigned int cpu;

	for_each_cpu(cpu, topology_sibling_cpumask(core->cpu)) {
		struct lend_core *sibling = lend_core_of(cpu);

		if (sibling == core)
			continue;
		raw_spin_lock(&sibling->lock);
		end_loan(sibling, now_ns);
		evict(sibling);
		raw_spin_unlock(&sibling->lock);
	}
}

static void finish_reclaim(struct lend_core *core, u64 now_ns)
{
	if (!core->reclaim_began_ns)
		return;
	core->stats->reclaims++;
	lend_stats_sample(core->stats->reclaim_histogram, core->reclaim_began_ns, now_ns);
	trace_manx_lend_reclaim(core->cpu, core->task->pid, now_ns - core->reclaim_began_ns);
	core->reclaim_began_ns = 0;
}

/* Gives this CPU's core to a task. Interrupts are off. */
void lend_core_occupy(struct task_struct *task, bool was_runnable)
{
	struct lend_core *core = this_cpu_ptr(&lend_cores);
	enum manx_lend_occupant previous;
	struct lend_thread *thread;
	bool is_displacing, must_close = false;
	u64 now_ns;

	rcu_read_lock();
	raw_spin_lock(&core->lock);
	now_ns = lend_now();
	end_grace(core, now_ns);
	previous = core->occupant;
	/* Kernel threads carry a Primary's I/O, so they too must not wait. Harvest's own may. */
	is_displacing = previous == MANX_LEND_KERNEL && was_runnable && !lend_thread_of(core->task);
	if (previous == MANX_LEND_PRIMARY)
		core->primary_seen_ns = now_ns;
	core->task = task;
	core->occupant = classify(task);
	lend_stats_account(core, now_ns);

	switch (core->occupant) {
	case MANX_LEND_PRIMARY:
		must_close = claim(core, now_ns);
		lend_hand_over(core, MANX_LEND_PRIMARY);
		finish_reclaim(core, core->flags ? lend_now() : now_ns);
		break;
	case MANX_LEND_HARVEST:
		if (is_displacing)
			must_close = claim(core, now_ns);
		thread = lend_thread_of(task);
		if (thread && !admit(core, thread, now_ns))
			lend_hold_arm(thread);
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
		close_siblings(core, now_ns);
	rcu_read_unlock();
}

/* A task has become runnable on a core, which may be another CPU's. */
void lend_core_arrival(unsigned int cpu, struct task_struct *task)
{
	struct lend_core *core = lend_core_of(cpu);
	unsigned long interrupts;
	bool must_close;
	u64 now_ns;

	if (READ_ONCE(core->mode) == MANX_LEND_OPEN)
		return;
	rcu_read_lock();
	if (classify(task) == MANX_LEND_PRIMARY) {
		raw_spin_lock_irqsave(&core->lock, interrupts);
		now_ns = lend_now();
		must_close = claim(core, now_ns);
		raw_spin_unlock(&core->lock);
		if (must_close)
			close_siblings(core, now_ns);
		local_irq_restore(interrupts);
	}
	rcu_read_unlock();
}

/* Whether the current thread, at its checkpoint and with its core locked, may go on. */
bool lend_core_admit(struct lend_core *core, struct lend_thread *thread)
{
	if (core->quiet_ns == LEND_NEVER && single_task_running()) {
		become_quiet(core);
		await_opening(core, 0);
	}
	return admit(core, thread, lend_now());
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

static void review(void *unused)
{
	lend_core_occupy(current, false);
}

/* Judges every running task again, since one that spins alone is never switched. */
void lend_cores_review(void)
{
	on_each_cpu(review, NULL, true);
}

static bool set_policy(struct lend_core *core, const struct manx_lend_policy *policy)
{
	u64 threshold_ns = (u64)policy->threshold_us * NSEC_PER_USEC;

	if (core->mode == policy->mode && core->flags == policy->flags &&
	    core->threshold_ns == threshold_ns)
		return false;
	raw_spin_lock_irq(&core->lock);
	end_loan(core, lend_now());
	if (core->mode == MANX_LEND_OPEN)
		core->primary_seen_ns = lend_now();
	WRITE_ONCE(core->mode, policy->mode);
	WRITE_ONCE(core->flags, policy->flags);
	WRITE_ONCE(core->quiet_ns, policy->mode == MANX_LEND_OPEN ? 0 : LEND_NEVER);
	core->threshold_ns = threshold_ns;
	core->stats->mode = policy->mode;
	raw_spin_unlock_irq(&core->lock);
	return true;
}

/* NULL opens every core. */
void lend_cores_configure(const struct manx_lend_policy *by_cpu)
{
	static const struct manx_lend_policy open = {.mode = MANX_LEND_OPEN};
	bool has_changed = false;
	unsigned int cpu;

	for_each_possible_cpu(cpu)
		has_changed |= set_policy(lend_core_of(cpu), by_cpu ? &by_cpu[cpu] : &open);
	if (!has_changed)
		return;
	lend_rescue_choose_cpu();
	lend_cores_review();
}

/* With the probes gone, nothing would keep a core's task pointer valid. */
void lend_cores_stop(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		struct lend_core *core = lend_core_of(cpu);

		raw_spin_lock_irq(&core->lock);
		core->task = NULL;
		core->occupant = MANX_LEND_IDLE;
		core->last_tenant = MANX_LEND_IDLE;
		core->l1d_tenant = MANX_LEND_IDLE;
		core->grace_began_ns = 0;
		lend_stats_account(core, lend_now());
		raw_spin_unlock_irq(&core->lock);
	}
}

static void set_online(struct lend_core *core, bool is_online)
{
	unsigned int cpu;

	/* The first sibling keeps this for all, and which one is first may be changing. */
	for_each_cpu(cpu, topology_sibling_cpumask(core->cpu))
		WRITE_ONCE(lend_core_of(cpu)->l1d_tenant, MANX_LEND_IDLE);
	rcu_read_lock();
	raw_spin_lock_irq(&core->lock);
	WRITE_ONCE(core->is_online, is_online);
	end_loan(core, lend_now());
	core->primary_seen_ns = lend_now();
	WRITE_ONCE(core->quiet_ns, is_online && core->mode != MANX_LEND_OPEN ? LEND_NEVER : 0);
	raw_spin_unlock(&core->lock);
	if (is_online && closes_siblings(core))
		close_siblings(core, lend_now());
	local_irq_enable();
	rcu_read_unlock();
	lend_rescue_choose_cpu();
}

static int on_cpu_online(unsigned int cpu)
{
	set_online(lend_core_of(cpu), true);
	return 0;
}

static int on_cpu_offline(unsigned int cpu)
{
	struct lend_core *core = lend_core_of(cpu);

	set_online(core, false);
	hrtimer_cancel(&core->lend_timer);
	hrtimer_cancel(&core->grace_timer);
	lend_hold_release_some(core, UINT_MAX);
	return 0;
}

int lend_cores_init(void)
{
	unsigned int cpu;
	int state;

	for_each_possible_cpu(cpu) {
		struct lend_core *core = lend_core_of(cpu);

		raw_spin_lock_init(&core->lock);
		core->cpu = cpu;
		core->stats = lend_stats_of(cpu);
		INIT_LIST_HEAD(&core->held);
		manx_timer_setup(&core->lend_timer, on_opening);
		manx_timer_setup(&core->grace_timer, on_grace_end);
	}
	state = cpuhp_setup_state(CPUHP_AP_ONLINE_DYN, "manx_lend:online", on_cpu_online,
				  on_cpu_offline);
	if (state < 0)
		return state;
	hotplug_state = state;
	return 0;
}

void lend_cores_exit(void)
{
	cpuhp_remove_state(hotplug_state);
}
