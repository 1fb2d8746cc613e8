// SPDX-License-Identifier: GPL-2.0
/* A CPU's reserved class. This is the only code that reads or writes a register. */
#include <linux/bitops.h>
#include <asm/cpufeature.h>
#include <asm/processor.h>

#include "tile.h"

#define ALLOCATION_LEAF 0x10
#define L2_RESOURCE 2
#define HAS_CDP BIT(2)

static const struct tile_registers *registers;

static int read_hardware(u32 number, u64 *value)
{
	u32 length, shareable, features, classes;

	/* Without CDP this register does not exist. */
	if (number == TILE_MSR_L2_CONFIG) {
		cpuid_count(ALLOCATION_LEAF, L2_RESOURCE, &length, &shareable, &features, &classes);
		*value = 0;
		if (!(features & HAS_CDP))
			return 0;
	}
	return manx_try_read_msr(number, value) ? -EIO : 0;
}

static int write_hardware(u32 number, u64 value)
{
	return manx_try_write_msr(number, value) ? -EIO : 0;
}

static const struct tile_registers hardware = {MANX_TILE_HARDWARE, read_hardware, write_hardware};

static bool has_l2_cat(void)
{
	u32 unused, resources, reserved[2];

	if (boot_cpu_data.x86_vendor != X86_VENDOR_INTEL || !boot_cpu_has(X86_FEATURE_RDT_A) ||
	    boot_cpu_data.cpuid_level < ALLOCATION_LEAF)
		return false;
	cpuid_count(ALLOCATION_LEAF, 0, &unused, &resources, &reserved[0], &reserved[1]);
	return resources & BIT(L2_RESOURCE);
}

void tile_registers_init(void)
{
	registers = tile_recorder() ?: has_l2_cat() ? &hardware : NULL;
	if (!registers)
		pr_info("manx_tile: this CPU has no L2 CAT, so masks cannot be switched\n");
}

enum manx_tile_registers tile_registers_kind(void)
{
	return registers ? registers->kind : MANX_TILE_ABSENT;
}

static u32 mask_register(const struct tile_class *class, u32 index)
{
	return TILE_MSR_L2_MASKS + class->id * class->mask_count + index;
}

/* The running thread must have no class of its own, so that the CPU's is in the register. */
int tile_class_claim(struct tile_class *class, u32 ways)
{
	u64 association, config, mask;

	if (registers->read(TILE_MSR_ASSOCIATION, &association) ||
	    registers->read(TILE_MSR_L2_CONFIG, &config))
		return -EIO;
	class->id = upper_32_bits(association);
	class->mask_count = config & 1 ? 2 : 1;
	if (!class->id || class->id >= TILE_L2_MASK_COUNT / class->mask_count)
		return -ENXIO;
	for (u32 i = 0; i < class->mask_count; i++) {
		if (registers->read(mask_register(class, i), &mask))
			return -EIO;
		if (ways & ~mask)
			return -ERANGE;
		class->original[i] = class->present[i] = mask;
	}
	return 0;
}

/* As above. */
bool tile_class_is_current(const struct tile_class *class)
{
	u64 association;

	return !registers->read(TILE_MSR_ASSOCIATION, &association) &&
	       upper_32_bits(association) == class->id;
}

/* Whoever has set the class's masks since this module did keeps them. */
void tile_class_release(struct tile_class *class)
{
	u64 mask;

	for (u32 i = 0; class->id && i < class->mask_count; i++)
		if (class->present[i] != class->original[i] &&
		    !registers->read(mask_register(class, i), &mask) && mask == class->present[i])
			registers->write(mask_register(class, i), class->original[i]);
	class->id = 0;
}

int tile_class_set(struct tile_class *class, u32 tile, u32 code_ways)
{
	u32 masks[2] = {tile ?: class->original[0], tile ?: class->original[1]};
	int written = 0;

	if (class->mask_count == 2 && code_ways && code_ways < hweight32(tile)) {
		masks[1] = (BIT(code_ways) - 1) << __ffs(tile);
		masks[0] = tile & ~masks[1];
	}
	for (u32 i = 0; i < class->mask_count; i++) {
		if (masks[i] == class->present[i])
			continue;
		if (registers->write(mask_register(class, i), masks[i]))
			return -EIO;
		class->present[i] = masks[i];
		written++;
	}
	return written;
}
