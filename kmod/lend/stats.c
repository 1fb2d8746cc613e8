// SPDX-License-Identifier: GPL-2.0
/* The statistics that userspace maps. */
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
