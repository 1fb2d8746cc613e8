// SPDX-License-Identifier: GPL-2.0
/* What each CPU does at a context switch, and how it is told to. */
#include <linux/cpu.h>
#include <linux/topology.h>
#include <linux/vmalloc.h>
#include <linux/workqueue.h>

#include "tile.h"
#include "trace.h"

static_assert(sizeof(struct manx_tile_core) % 64 == 0, "cores must not share cache lines");

struct core {
	raw_spinlock_t lock; /* everything but the table */
	raw_spinlock_t table_lock;
	bool is_followed;
	struct tile_class class;
	struct manx_tile_core *shared;
};

static DEFINE_PER_CPU(struct core, cores);
static struct manx_tile_core *mapping;
static int hotplug_state;

static void publish(unsigned int cpu, struct task_struct *task, u64 function, u32 kind)
{
	struct core *core = per_cpu_ptr(&cores, cpu);
	struct manx_tile_core *shared = core->shared;
	unsigned long flags;

	raw_spin_lock_irqsave(&core->lock, flags);
	if (core->is_followed) {
		shared->events[shared->events_written % MANX_TILE_EVENTS] =
			(struct manx_tile_event){ktime_get_mono_fast_ns(), function, task->pid,
						 kind};
		smp_store_release(&shared->events_written, shared->events_written + 1);
	}
	raw_spin_unlock_irqrestore(&core->lock, flags);
}

/* This runs on the core, with its lock held. */
static void release_class(struct core *core)
{
	tile_class_release(&core->class);
	WRITE_ONCE(core->shared->class_id, 0);
}

static void set_mask(struct core *core, struct task_struct *previous, u32 tile, u32 code_ways)
{
	int written = -ENXIO;

	/*
	 * The register still has the previous thread's class. If that should be the reserved one
	 * and is not, the group has gone, and its number may soon be another's.
	 */
	if (manx_task_has_own_class(previous) || tile_class_is_current(&core->class))
		written = tile_class_set(&core->class, tile, code_ways);
	if (written < 0) {
		release_class(core);
		core->shared->lost_classes++;
	} else {
		core->shared->mask_writes += written;
	}
}

void tile_core_switch(void *unused, MANX_SWITCH_PROBE_ARGUMENTS)
{
	struct core *core = this_cpu_ptr(&cores), *leader;
	struct tile_function function;
	u32 tile = 0;

	if (!READ_ONCE(core->is_followed))
		return;
	if (!is_preempted && !task_is_running(previous) && tile_function_of(previous, &function))
		publish(smp_processor_id(), previous, function.id, MANX_TILE_BLOCK);
	/* The kernel's threads, and the idle one, run briefly in whatever mask is there. */
	if (next->flags & PF_KTHREAD)
		return;

	function = (struct tile_function){};
	raw_spin_lock(&core->lock);
	if (core->is_followed && tile_function_of(next, &function)) {
		leader = per_cpu_ptr(&cores, core->shared->leader);
		raw_spin_lock(&leader->table_lock);
		tile = tile_table_activate(leader->shared, &function);
		trace_manx_tile_enter(next->pid, function.id, tile);
		raw_spin_unlock(&leader->table_lock);
		core->shared->switches++;
	}
	if (core->class.id && !manx_task_has_own_class(next))
		set_mask(core, previous, tile, function.code_ways);
	raw_spin_unlock(&core->lock);
}

void tile_core_wake(void *unused, struct task_struct *task)
{
	struct tile_function function;

	if (tile_function_of(task, &function))
		publish(task_cpu(task), task, function.id, MANX_TILE_WAKE);
}

static void release_here(void *unused)
{
	struct core *core = this_cpu_ptr(&cores);
	unsigned long flags;

	raw_spin_lock_irqsave(&core->lock, flags);
	release_class(core);
	raw_spin_unlock_irqrestore(&core->lock, flags);
}

/* A sibling may stay, and with it the registers. */
static int on_offline(unsigned int cpu)
{
	release_here(NULL);
	return 0;
}

struct claim {
	struct tile_class class;
	u32 ways;
};

/* This runs in one of the kernel's workers, whose class is its CPU's. */
static long claim_here(void *argument)
{
	struct claim *claim = argument;
	long error;

	preempt_disable();
	error = manx_task_has_own_class(current) ? -ENXIO
						 : tile_class_claim(&claim->class, claim->ways);
	preempt_enable();
	return error;
}

static bool shares_l2(const struct manx_tile_policy *by_cpu, unsigned int one, unsigned int other)
{
	return by_cpu[one].leader == by_cpu[other].leader ||
	       cpumask_test_cpu(one, topology_sibling_cpumask(other));
}

static int claim_class(const struct manx_tile_policy *by_cpu, unsigned int cpu)
{
	struct claim claim = {.ways = by_cpu[cpu].ways};
	struct core *core = per_cpu_ptr(&cores, cpu);
	int error = cpu_online(cpu) ? work_on_cpu(cpu, claim_here, &claim) : -ENXIO;
	unsigned int other;

	/* The sibling's switching narrows a shared mask, so this reason comes before ERANGE. */
	for_each_online_cpu(other)
		if (claim.class.id && shares_l2(by_cpu, cpu, other) &&
		    READ_ONCE(mapping[other].class_id) == claim.class.id)
			return -EBUSY;
	if (error)
		return error;
	raw_spin_lock_irq(&core->lock);
	core->class = claim.class;
	WRITE_ONCE(core->shared->class_id, claim.class.id);
	raw_spin_unlock_irq(&core->lock);
	return 0;
}

/* Callers take turns. NULL, or an entry with no ways, follows nothing. */
int tile_cores_configure(const struct manx_tile_policy *by_cpu)
{
	unsigned int cpu;
	int error = 0;

	cpus_read_lock();
	on_each_cpu(release_here, NULL, true);
	for_each_possible_cpu(cpu) {
		struct core *core = per_cpu_ptr(&cores, cpu);
		u32 ways = by_cpu ? by_cpu[cpu].ways : 0;

		raw_spin_lock_irq(&core->lock);
		WRITE_ONCE(core->is_followed, ways);
		WRITE_ONCE(core->shared->leader, ways ? by_cpu[cpu].leader : cpu);
		raw_spin_lock(&core->table_lock);
		tile_table_reset(core->shared, ways);
		raw_spin_unlock(&core->table_lock);
		raw_spin_unlock_irq(&core->lock);
	}
	for_each_possible_cpu(cpu)
		if (!error && by_cpu && (by_cpu[cpu].flags & MANX_TILE_SWITCH_MASKS))
			error = claim_class(by_cpu, cpu);
	if (error)
		on_each_cpu(release_here, NULL, true);
	cpus_read_unlock();
	return error;
}

int tile_cores_map(struct vm_area_struct *vma)
{
	return remap_vmalloc_range(vma, mapping, 0);
}

int tile_cores_init(void)
{
	unsigned int cpu;

	mapping = vmalloc_user(nr_cpu_ids * sizeof(*mapping));
	if (!mapping)
		return -ENOMEM;
	for_each_possible_cpu(cpu) {
		struct core *core = per_cpu_ptr(&cores, cpu);

		raw_spin_lock_init(&core->lock);
		raw_spin_lock_init(&core->table_lock);
		core->shared = &mapping[cpu];
		core->shared->leader = cpu;
	}
	hotplug_state = cpuhp_setup_state_nocalls(CPUHP_AP_ONLINE_DYN, "manx_tile:online", NULL,
						  on_offline);
	if (hotplug_state < 0)
		vfree(mapping);
	return min(hotplug_state, 0);
}

void tile_cores_exit(void)
{
	cpuhp_remove_state_nocalls(hotplug_state);
	vfree(mapping);
}
