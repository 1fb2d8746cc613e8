/* SPDX-License-Identifier: GPL-2.0 */
/* Writing a core's statistics, under its lock. These are inline because every switch runs them. */
#ifndef MANX_LEND_STATS_H
#define MANX_LEND_STATS_H

#include <linux/log2.h>

#include "lend.h"

/* Charges the time since the last call to the published occupant, and publishes the present one. */
static __always_inline void lend_stats_account(struct lend_core *core, u64 now_ns)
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

static __always_inline void lend_stats_sample(u64 *histogram, u64 from_ns, u64 to_ns)
{
	u64 units = to_ns > from_ns ? (to_ns - from_ns) >> 8 : 0;
	unsigned int bucket = units;

	if (units >= 4)
		bucket = 4 * (ilog2(units) - 1) + ((units >> (ilog2(units) - 2)) & 3);
	histogram[min_t(unsigned int, bucket, MANX_LEND_BUCKETS - 1)]++;
}

#endif
