// SPDX-License-Identifier: GPL-2.0
/* Clearing what one tenant left in the core before the other's code runs. */
#include <linux/gfp.h>
#include <asm/cpufeature.h>

#include "lend.h"
#include "trace.h"

/* 128 KiB, which is more than twice the largest L1D. */
#define FILLER_ORDER 5
#define FILLER_BYTES (PAGE_SIZE << FILLER_ORDER)

/* For a CPU with no flush command, reading this displaces the cache instead. */
static u8 *filler;

int lend_flush_init(void)
{
	if (boot_cpu_has(X86_FEATURE_FLUSH_L1D))
		return 0;
	filler = (u8 *)__get_free_pages(GFP_KERNEL, FILLER_ORDER);
	if (!filler)
		return -ENOMEM;
	/* A hypervisor would merge equal pages into one. */
	for (unsigned int page = 0; page < 1U << FILLER_ORDER; page++)
		memset(filler + page * PAGE_SIZE, page + 1, PAGE_SIZE);
	return 0;
}

void lend_flush_exit(void)
{
	free_pages((unsigned long)filler, FILLER_ORDER);
}

u32 lend_supported_flags(void)
{
	return MANX_LEND_EXCLUSIVE_SIBLINGS | MANX_LEND_FLUSH_L1D |
	       (boot_cpu_has(X86_FEATURE_IBPB) ? MANX_LEND_BRANCH_BARRIER : 0);
}

static void flush_l1d(void)
{
	if (!filler) {
		manx_write_msr(MSR_IA32_FLUSH_CMD, L1D_FLUSH);
		return;
	}
	for (size_t offset = 0; offset < FILLER_BYTES; offset += L1_CACHE_BYTES)
		READ_ONCE(filler[offset]);
	rmb(); /* The loads must be complete before the next tenant's begin. */
}

/* SMT siblings share an L1D, so where they take turns it also changes hands between them. */
static bool passes_between_siblings(const struct lend_core *core, enum manx_lend_occupant tenant)
{
	const u32 both = MANX_LEND_EXCLUSIVE_SIBLINGS | MANX_LEND_FLUSH_L1D;
	const struct lend_core *sibling;

	for_each_sibling(sibling, core)
		if ((READ_ONCE(sibling->flags) & both) == both)
			return xchg(&READ_ONCE(core->leader)->l1d_tenant, tenant) != tenant;
	return false;
}

/* Called on the core itself, with its lock held, before a tenant's code may run. */
void lend_hand_over(struct lend_core *core, enum manx_lend_occupant tenant)
{
	u32 flags = passes_between_siblings(core, tenant) ? MANX_LEND_FLUSH_L1D : 0;

	if (core->last_tenant != tenant)
		flags |= core->flags & LEND_FLUSHES;
	core->last_tenant = tenant;
	if (!flags)
		return;
	if (flags & MANX_LEND_BRANCH_BARRIER) {
		manx_write_msr(MSR_IA32_PRED_CMD, PRED_CMD_IBPB);
		core->stats->barriers++;
	}
	if (flags & MANX_LEND_FLUSH_L1D) {
		flush_l1d();
		core->stats->flushes++;
	}
	trace_manx_lend_flush(core->cpu, core->task->pid, flags);
}
