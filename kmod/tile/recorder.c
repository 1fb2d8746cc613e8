// SPDX-License-Identifier: GPL-2.0
/* Registers for a guest, which has none. Writes are kept and traced, and refused as a CPU would. */
#include <linux/module.h>
#include <linux/topology.h>

#include "tile.h"
#include "trace.h"

#define ALL_WAYS 0xffffU
#define RECORDED_CPUS 16

static bool record;
module_param(record, bool, 0444);
MODULE_PARM_DESC(record, "Write masks to the manx_tile_record event, and not to the CPU");

static bool record_cdp;
module_param(record_cdp, bool, 0444);
MODULE_PARM_DESC(record_cdp, "With record: code and data have separate masks");

static unsigned int record_classes[RECORDED_CPUS];
module_param_array(record_classes, uint, NULL, 0644);
MODULE_PARM_DESC(record_classes, "With record: each CPU's class, which resctrl would set");

/* SMT siblings share these. They hold the complement, since a mask starts full. */
static u32 barred_ways[RECORDED_CPUS][TILE_L2_MASK_COUNT];

static u32 *barred_in(u32 number)
{
	unsigned int cpu = smp_processor_id(), index = number - TILE_MSR_L2_MASKS;

	cpu = min(cpu, cpumask_first(topology_sibling_cpumask(cpu)));
	return cpu < RECORDED_CPUS && index < TILE_L2_MASK_COUNT ? &barred_ways[cpu][index] : NULL;
}

static int read_recorded(u32 number, u64 *value)
{
	unsigned int cpu = smp_processor_id();
	u32 *barred = barred_in(number);

	if (number == TILE_MSR_L2_CONFIG)
		*value = record_cdp;
	else if (number == TILE_MSR_ASSOCIATION && cpu < RECORDED_CPUS)
		*value = (u64)READ_ONCE(record_classes[cpu]) << 32;
	else if (barred)
		*value = ALL_WAYS & ~*barred;
	else
		return -EIO;
	return 0;
}

static int write_recorded(u32 number, u64 value)
{
	u32 *barred = barred_in(number);

	if (WARN_ON_ONCE(!barred || value > ALL_WAYS || !tile_is_run(value)))
		return -EIO;
	*barred = ALL_WAYS & ~value;
	trace_manx_tile_record(number, value);
	return 0;
}

const struct tile_registers *tile_recorder(void)
{
	static const struct tile_registers recorder = {MANX_TILE_RECORDED, read_recorded,
						       write_recorded};

	return record ? &recorder : NULL;
}
