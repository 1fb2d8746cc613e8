// SPDX-License-Identifier: GPL-2.0
/* The statistics that userspace maps. Each entry is written under its core's lock. */
#include <linux/log2.h>
#include <linux/vmalloc.h>

#include "lend.h"

static_assert(sizeof(struct manx_lend_stats) % 64 == 0, "cores must not share cache lines");

static struct manx_lend_stats *entries;

int lend_stats_init(void)
{
	entries = vmalloc_user(nr_cpu_ids * sizeof(*entries));
	return entries ? 0 : -ENOMEM;
}

void lend_stats_exit(void)
{
	vfree(entries);
}

struct manx_lend_stats *lend_stats_of(unsigned int cpu)
{
	return &entries[cpu];
}

int lend_stats_map(struct vm_area_struct *vma)
{
	return remap_vmalloc_range(vma, entries, 0);
}

/* Charges the time since the last call to the published occupant, and publishes the present one. */
void lend_stats_account(struct lend_core *core, u64 now_ns)
{
	struct manx_lend_stats *stats = core->stats;
	u64 elapsed_ns = stats->since_ns && now_ns > stats->since_ns ? now_ns - stats->since_ns : 0;

	WRITE_ONCE(stats->sequence, stats->sequence + 1);
	smp_wmb(); /* Readers see the odd number before any change. */
	stats->occupied_ns[stats->occupant] += elapsed_ns;
	if (stats->occupant == MANX_LEND_HARVEST && stats->is_lent)
		stats->lent_ns += elapsed_ns;
	stats->occupant = core->occupant;
	stats->is_lent = core->is_lent;
	stats->tid = core->task ? core->task->pid : 0;
	stats->since_ns = core->task ? now_ns : 0;
	smp_store_release(&stats->sequence, stats->sequence + 1);
}

void lend_stats_sample(u64 *histogram, u64 from_ns, u64 to_ns)
{
	u64 units = to_ns > from_ns ? (to_ns - from_ns) >> 8 : 0;
	unsigned int bucket = units;

	if (units >= 4)
		bucket = 4 * (ilog2(units) - 1) + ((units >> (ilog2(units) - 2)) & 3);
	histogram[min_t(unsigned int, bucket, MANX_LEND_BUCKETS - 1)]++;
}
