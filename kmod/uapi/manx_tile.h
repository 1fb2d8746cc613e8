/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * The interface of /dev/manx_tile.
 *
 * Opening it needs CAP_SYS_ADMIN. One open file at a time may be writable: the controller. When
 * that is closed and unmapped, every mask is put back and the tables are emptied. Any number of
 * read-only files may ask for the information and map the cores, and may be passed to others.
 *
 * Times are nanoseconds of CLOCK_MONOTONIC. Reserved fields must be zero.
 */
#ifndef MANX_UAPI_TILE_H
#define MANX_UAPI_TILE_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* A request names the version that it was written for. An unknown one gets EPROTO. */
#define MANX_TILE_ABI 1

#define MANX_TILE_MAX_THREADS 65536
#define MANX_TILE_STATES 16
#define MANX_TILE_EVENTS 256

/* Where masks are written. */
enum manx_tile_registers {
	MANX_TILE_ABSENT = 0, /* The CPU has no L2 CAT. */
	MANX_TILE_HARDWARE = 1,
	MANX_TILE_RECORDED = 2,
};

struct manx_tile_info {
	__u32 abi; /* the newest version; older ones still work */
	__u32 registers;
	__u32 cores;	   /* entries in the mapping, indexed by CPU number */
	__u32 core_stride; /* bytes from one entry to the next */
};

/*
 * Set the L2 mask of this CPU's class at each switch to a function. The CPU must be in a resctrl
 * group that is not the root, and that no other CPU of its L2 is in. Other user threads get the
 * mask that the class had.
 */
#define MANX_TILE_SWITCH_MASKS (1U << 0)

struct manx_tile_policy {
	__u32 cpu;
	__u32 leader; /* the same CPU for all that share an L2; it must be listed and lead itself */
	__u32 ways;   /* the contiguous mask that tiles are cut from, the same as the leader's */
	__u32 flags;
};

struct manx_tile_thread {
	__s32 tid;
	__u8 ways;	/* at least 1; more than a core has means all */
	__u8 code_ways; /* under CDP, the lowest of them are for code; 0 shares them all */
	__u16 reserved;
	__u64 start_ticks; /* field 22 of /proc/TID/stat, which tells a reused id apart */
	__u64 function;	   /* any number but 0 */
};

struct manx_tile_list {
	__u32 abi;
	__u32 count;
	__u64 entries;	 /* the address of an array */
	__u64 listed_ns; /* for threads: when the caller began to make the list, or 0 for now */
};

struct manx_tile_state {
	__u64 function;
	__u32 tile; /* the ways that it last ran in */
	__u32 held; /* those of them that no other function has run in since */
};

enum manx_tile_event_kind {
	MANX_TILE_BLOCK = 1,
	MANX_TILE_WAKE = 2,
};

struct manx_tile_event {
	__u64 time_ns;
	__u64 function;
	__s32 tid; /* in the first pid namespace */
	__u32 kind;
};

/* One CPU's entry in the read-only mapping at offset 0. */
struct manx_tile_core {
	/* The States Table, in a leader's entry. */
	__u32 sequence; /* odd while the table changes; read again if it moved */
	__u32 ways;	/* 0 while the CPU has no policy */
	__u32 count;
	__u32 reserved[13];
	struct manx_tile_state states[MANX_TILE_STATES]; /* the most recently run first */

	__u32 leader;
	__u32 class_id; /* whose mask is being switched, or 0 */
	__u64 switches; /* to a function; this and the next two count from the module's loading */
	__u64 mask_writes;
	__u64 lost_classes;
	/*
	 * Event n is at n % MANX_TILE_EVENTS, and is complete once this is above n. A reader copies
	 * it, and discards the copy if this is then n + MANX_TILE_EVENTS or more.
	 */
	__u64 events_written;
	__u64 reserved_too[3];
	struct manx_tile_event events[MANX_TILE_EVENTS];
};

#define MANX_TILE_MAGIC 0xBD

#define MANX_TILE_GET_INFO _IOR(MANX_TILE_MAGIC, 0x50, struct manx_tile_info)

/*
 * Replaces every CPU's manx_tile_policy, and empties the tables. A CPU that is not listed is not
 * followed. A bad entry gets EINVAL, and switching without L2 CAT gets EOPNOTSUPP; neither changes
 * anything. If a CPU cannot switch, the policies stand with no switching at all, and the error is
 * ENXIO for a CPU that is offline or in the root class, EBUSY for a class that two CPUs of an L2
 * share, ERANGE for ways outside the class's mask, or EIO. A CPU that later goes offline or leaves
 * its class stops switching until this is called again.
 */
#define MANX_TILE_SET_POLICIES _IOW(MANX_TILE_MAGIC, 0x51, struct manx_tile_list)

/*
 * Replaces the set of manx_tile_thread, and returns how many were found. Whatever they start is
 * their function's from its birth, and stays so here if it was born after listed_ns.
 */
#define MANX_TILE_SET_THREADS _IOW(MANX_TILE_MAGIC, 0x52, struct manx_tile_list)

#endif
