/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * The interface of /dev/manx_flow.
 *
 * A program defines a chain of stages once, and then runs it on buffers with io_uring. The stages
 * follow one another in the kernel, and there is one completion at the end. Chains belong to the
 * open file. Whoever may open the device may use it. Reserved fields must be zero.
 */
#ifndef MANX_UAPI_FLOW_H
#define MANX_UAPI_FLOW_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* A request names the version that it was written for. An unknown one gets EPROTO. */
#define MANX_FLOW_ABI 1

#define MANX_FLOW_MAX_STAGES 8
#define MANX_FLOW_MAX_CHAINS 256
#define MANX_FLOW_MAX_BYTES (16 << 20)
/* Into or out of a stage that compresses or expands: the most that every kernel takes. */
#define MANX_FLOW_MAX_CODEC_BYTES (128 << 10)
/* An open file's runs under way, and the memory that they may hold. */
#define MANX_FLOW_MAX_RUNS 256
#define MANX_FLOW_MAX_HELD_BYTES (128 << 20)

enum manx_flow_op {
	MANX_FLOW_COPY = 1,
	MANX_FLOW_CRC = 2,	 /* adds a CRC-32C, least byte first */
	MANX_FLOW_CHECK_CRC = 3, /* takes it off */
	MANX_FLOW_DEFLATE = 4,	 /* RFC 1951 */
	MANX_FLOW_INFLATE = 5,
	MANX_FLOW_ZSTD = 6,
	MANX_FLOW_UNZSTD = 7,
	MANX_FLOW_ENCRYPT = 8, /* AES-GCM: a fresh nonce of 12 bytes, the text, and a tag of 16 */
	MANX_FLOW_DECRYPT = 9,
};

struct manx_flow_info {
	__u32 abi;	    /* the newest version; older ones still work */
	__u32 ops;	    /* bit n is set if this kernel can do op n */
	__u32 hardware_ops; /* those of them that go to a device first */
	__u32 reserved;
	__u64 runs; /* this and the next two count for the open file */
	__u64 device_stages;
	__u64 fallbacks;      /* stages that a device refused or failed, and the CPU did */
	char drivers[16][32]; /* by op */
};

struct manx_flow_stage {
	__u32 op;
	__u32 key_size; /* 16 or 32 to encrypt or decrypt, and otherwise 0 */
	__u8 key[32];
};

struct manx_flow_chain {
	__u32 abi;
	__u32 count;
	struct manx_flow_stage stages[MANX_FLOW_MAX_STAGES];
};

/* The two buffers must not overlap. */
struct manx_flow_run {
	__u32 abi;
	__u32 chain;
	__u64 in;
	__u64 out;
	__u32 in_size;
	__u32 out_size;
};

#define MANX_FLOW_MAGIC 0xBD

#define MANX_FLOW_GET_INFO _IOR(MANX_FLOW_MAGIC, 0x60, struct manx_flow_info)

/* Returns the chain's number. ENOENT if the kernel lacks an algorithm; ENOSPC past the limit. */
#define MANX_FLOW_DEFINE _IOW(MANX_FLOW_MAGIC, 0x61, struct manx_flow_chain)

/* The argument is a chain's number. Its runs that are under way still finish. */
#define MANX_FLOW_FORGET _IO(MANX_FLOW_MAGIC, 0x62)

/*
 * The cmd_op of an IORING_OP_URING_CMD, on a ring with IORING_SETUP_SQE128, whose cmd is a
 * manx_flow_run. The result is the size of the output, or
 *   EBADMSG   the data is damaged or forged, or expands to more than there is room for;
 *   EMSGSIZE  the output does not fit, or a stage's input is past its limit;
 *   ENODATA   a stage's input or output would be empty;
 *   EBUSY     the file is at one of its limits;
 *   ENOENT, EINVAL, EFAULT, ENOMEM.
 * After an error the output holds nothing of use, and never text that failed its tag.
 */
#define MANX_FLOW_RUN _IOW(MANX_FLOW_MAGIC, 0x63, struct manx_flow_run)

#endif
