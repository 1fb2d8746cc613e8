// SPDX-License-Identifier: GPL-2.0
/* Setting the cores up, giving them their policies, and following them offline and online. */
#include <linux/cpuhotplug.h>
#include <linux/topology.h>

#include "lend.h"
#include "stats.h"

DEFINE_PER_CPU_ALIGNED(struct lend_core, lend_cores);
static enum cpuhp_state hotplug_state;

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
	core->is_lent = false;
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

/* A core joins its siblings' ring once and never leaves it, so readers need no lock. */
static void join_siblings(struct lend_core *core)
{
	unsigned int cpu = cpumask_any_but(topology_sibling_cpumask(core->cpu), core->cpu);
	struct lend_core *sibling;

	if (cpu >= nr_cpu_ids || core->next_sibling != core)
		return;
	sibling = lend_core_of(cpu);
	WRITE_ONCE(core->leader, sibling->leader);
	/* A walk that starts at this core cannot end between these two stores. */
	local_irq_disable();
	WRITE_ONCE(core->next_sibling, sibling->next_sibling);
	smp_store_release(&sibling->next_sibling, core);
	local_irq_enable();
}

static void set_online(struct lend_core *core, bool is_online)
{
	rcu_read_lock();
	raw_spin_lock_irq(&core->lock);
	WRITE_ONCE(core->is_online, is_online);
	core->is_lent = false;
	core->primary_seen_ns = lend_now();
	WRITE_ONCE(core->quiet_ns, is_online && core->mode != MANX_LEND_OPEN ? LEND_NEVER : 0);
	raw_spin_unlock(&core->lock);
	if (is_online && lend_core_closes_siblings(core))
		lend_core_close_siblings(core);
	local_irq_enable();
	rcu_read_unlock();
	lend_rescue_choose_cpu();
}

static int on_cpu_online(unsigned int cpu)
{
	join_siblings(lend_core_of(cpu));
	set_online(lend_core_of(cpu), true);
	return 0;
}

static int on_cpu_offline(unsigned int cpu)
{
	struct lend_core *core = lend_core_of(cpu);

	set_online(core, false);
	hrtimer_cancel(&core->lend_timer);
	hrtimer_cancel(&core->grace_timer);
	hrtimer_cancel(&core->resched_timer);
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
		core->next_sibling = core;
		core->leader = core;
		core->stats = lend_stats_of(cpu);
		INIT_LIST_HEAD(&core->held);
		lend_core_init_timers(core);
		lend_resched_init(core);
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
