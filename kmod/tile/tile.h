/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What manx_tile's files share.
 *
 * The scheduler calls in with its own locks held, so every lock here is raw. A core's lock comes
 * before its leader's table lock, and nothing is taken under the threads' lock.
 */
#ifndef MANX_TILE_H
#define MANX_TILE_H

#include <linux/types.h>

#include "compat.h"
#include "uapi/manx_tile.h"

/* The registers of Intel's manual, volume 3, "Cache Allocation Technology". */
#define TILE_MSR_L2_CONFIG 0xc82   /* bit 0 is CDP */
#define TILE_MSR_ASSOCIATION 0xc8f /* the upper half is the class */
#define TILE_MSR_L2_MASKS 0xd10	   /* one for each class; under CDP, data and then code */
#define TILE_L2_MASK_COUNT 64

struct tile_function {
	u64 id;
	u8 ways;
	u8 code_ways;
};

/* registers.c. These act on the calling CPU, and return 0 or an error. */
struct tile_registers {
	enum manx_tile_registers kind;
	int (*read)(u32 number, u64 *value);
	int (*write)(u32 number, u64 value);
};

/* One CPU's reserved class, and the masks that it had. */
struct tile_class {
	u32 id;
	u32 mask_count; /* 2 under CDP */
	u32 original[2];
	u32 present[2];
};

void tile_registers_init(void);
enum manx_tile_registers tile_registers_kind(void);
int tile_class_claim(struct tile_class *class, u32 ways);
bool tile_class_is_current(const struct tile_class *class);
void tile_class_release(struct tile_class *class);
/* A tile of 0 is the original. Returns how many registers were written, or an error. */
int tile_class_set(struct tile_class *class, u32 tile, u32 code_ways);

/* recorder.c. NULL unless the module was loaded with record=1. */
const struct tile_registers *tile_recorder(void);

/* table.c. The caller holds the table's lock. */
void tile_table_reset(struct manx_tile_core *table, u32 ways);
u32 tile_table_activate(struct manx_tile_core *table, const struct tile_function *function);

/* threads.c */
bool tile_function_of(const struct task_struct *task, struct tile_function *function);
void tile_thread_forked(void *unused, struct task_struct *parent, struct task_struct *child);
void tile_thread_exiting(void *unused, MANX_EXIT_PROBE_ARGUMENTS);
int tile_threads_replace(const struct manx_tile_thread *listed, u32 count, u64 listed_ns);

/* cores.c */
int tile_cores_init(void);
void tile_cores_exit(void);
int tile_cores_map(struct vm_area_struct *vma);
int tile_cores_configure(const struct manx_tile_policy *by_cpu);
void tile_core_switch(void *unused, MANX_SWITCH_PROBE_ARGUMENTS);
void tile_core_wake(void *unused, struct task_struct *task);

/* device.c */
int tile_device_register(void);
void tile_device_unregister(void);

static inline bool tile_is_run(u64 mask)
{
	return mask && !((mask + (mask & -mask)) & mask);
}

#endif
