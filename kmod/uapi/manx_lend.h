/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * The interface of /dev/manx_lend.
 *
 * Opening it needs CAP_SYS_ADMIN. One open file at a time may be writable: the controller. Lending
 * starts when that is opened and ends, releasing every held thread, when it is closed and unmapped.
 * Any number of read-only files may ask for the information and map the statistics.
 *
 * Times are nanoseconds of CLOCK_MONOTONIC. Reserved fields must be zero.
 */
#ifndef MANX_UAPI_LEND_H
#define MANX_UAPI_LEND_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* A request names the version that it was written for. An unknown one gets EPROTO. */
#define MANX_LEND_ABI 1

#define MANX_LEND_MAX_THREADS 65536
#define MANX_LEND_MAX_THRESHOLD_US 1000000
#define MANX_LEND_BUCKETS 96

enum manx_lend_mode {
	MANX_LEND_OPEN = 0, /* No Primary owns the core, so Harvest threads run at will. */
	MANX_LEND_LEND = 1, /* They run once the Primary has been idle for the threshold. */
	MANX_LEND_KEEP = 2, /* They are never lent it. */
};

/* While this core's Primary wants it, its SMT siblings are closed too. */
#define MANX_LEND_EXCLUSIVE_SIBLINGS (1U << 0)
/* These two happen whenever the core passes between Primary and Harvest code. */
#define MANX_LEND_FLUSH_L1D (1U << 1)
#define MANX_LEND_BRANCH_BARRIER (1U << 2)

/*
 * Any user thread that is not Harvest counts as the Primary of the core that it runs on. A worker
 * of io_uring's or vhost's counts as the process that it serves.
 */
enum manx_lend_occupant {
	MANX_LEND_IDLE = 0,
	MANX_LEND_PRIMARY = 1,
	MANX_LEND_HARVEST = 2,
	MANX_LEND_KERNEL = 3,
};
#define MANX_LEND_OCCUPANTS 4

struct manx_lend_info {
	__u32 abi; /* the newest version; older ones still work */
	__u32 supported_flags;
	__u32 cores;	    /* entries in the statistics, indexed by CPU number */
	__u32 stats_stride; /* bytes from one entry to the next */
};

struct manx_lend_policy {
	__u32 cpu;
	__u32 mode;
	__u32 flags;
	__u32 threshold_us;
};

struct manx_lend_policies {
	__u32 abi;
	__u32 count;
	__u64 policies; /* the address of an array of manx_lend_policy */
};

struct manx_lend_thread {
	__s32 tid;
	__u32 reserved;
	__u64 start_ticks; /* field 22 of /proc/TID/stat, which tells a reused id apart */
};

struct manx_lend_harvest {
	__u32 abi;
	__u32 count;
	__u64 threads;	 /* the address of an array of manx_lend_thread */
	__u64 listed_ns; /* when the caller began to make the list, or 0 for now */
};

/*
 * One core's entry in the read-only mapping at offset 0. Counters start when the module loads, and
 * advance while there is a controller.
 *
 * A histogram counts units of 256 ns. Buckets 0 to 3 are that many units, and from there each
 * doubling has four buckets: bucket b starts at (4 + b % 4) << (b / 4 - 1) units.
 */
struct manx_lend_stats {
	/* Odd while the fields down to lent_ns change. Read again if it moved. */
	__u32 sequence;
	__u32 occupant;
	__s32 tid;
	__u32 is_lent;
	__u64 since_ns; /* when the occupant came, or 0 with no controller */
	__u64 occupied_ns[MANX_LEND_OCCUPANTS]; /* up to since_ns */
	__u64 lent_ns;				/* the part of Harvest's time that was on loan */

	__u32 mode;
	__u32 reserved;
	__u64 loans;
	__u64 reclaims;
	__u64 holds;
	__u64 moves;  /* held threads that were sent to another core */
	__u64 graces; /* held threads that were let run to take a signal */
	__u64 flushes;
	__u64 barriers;
	__u64 idle_histogram[MANX_LEND_BUCKETS];    /* from the Primary's blocking to its wake */
	__u64 reclaim_histogram[MANX_LEND_BUCKETS]; /* from its wake to its running, when lent */
};

#define MANX_LEND_MAGIC 0xBD

#define MANX_LEND_GET_INFO _IOR(MANX_LEND_MAGIC, 0x40, struct manx_lend_info)

/*
 * Replaces every core's policy; a core that is not listed becomes open. One bad entry refuses them
 * all, with EINVAL, or with EOPNOTSUPP for a flag that this CPU cannot honour.
 */
#define MANX_LEND_SET_POLICIES _IOW(MANX_LEND_MAGIC, 0x41, struct manx_lend_policies)

/*
 * Replaces the set of Harvest threads, and returns how many of those listed were found. Whatever
 * they start is Harvest from its birth, and stays so here if it was born after listed_ns.
 */
#define MANX_LEND_SET_HARVEST _IOW(MANX_LEND_MAGIC, 0x42, struct manx_lend_harvest)

#endif
