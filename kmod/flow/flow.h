/* SPDX-License-Identifier: GPL-2.0 */
/* What the files of manx_flow share. */
#ifndef MANX_FLOW_H
#define MANX_FLOW_H

#include <linux/dmaengine.h>
#include <linux/kref.h>
#include <linux/scatterlist.h>
#include <linux/workqueue.h>
#include <linux/xarray.h>

#include "flow/compat.h"
#include "uapi/manx_flow.h"

#define FLOW_CRC_BYTES 4
#define FLOW_NONCE_BYTES 12
#define FLOW_TAG_BYTES 16
#define FLOW_PIECES 32

/* The crypto API's first choice of driver, and then, if that is not synchronous, one that is. */
enum flow_choice {
	FLOW_FIRST,
	FLOW_FALLBACK,
	FLOW_CHOICES
};

struct flow_transform {
	void *tfm;
	/* A codec's request holds its workspace, which is slow to make, so one is kept. */
	struct acomp_req *spare;
	bool is_device;
};

struct flow_stage {
	enum manx_flow_op op;
	struct flow_transform transforms[FLOW_CHOICES];
};

struct flow_chain {
	struct kref users;
	u32 count;
	struct flow_stage stages[MANX_FLOW_MAX_STAGES];
};

struct flow_session {
	struct xarray chains;
	struct dma_chan *channel; /* or NULL */
	atomic_t under_way;
	atomic_long_t held_bytes;
	atomic64_t runs, device_stages, fallbacks;
};

struct flow_buffer {
	struct page **pages;
	u32 count;
	u32 offset; /* into the first page */
	u32 capacity;
	bool is_users, is_written;
};

struct flow_piece {
	dma_addr_t from, to;
	u32 size;
};

struct flow_run {
	struct work_struct work;
	struct io_uring_cmd *command;
	struct flow_session *session;
	struct flow_chain *chain;
	long held_bytes;
	struct flow_buffer in, out, between[2];

	u32 stage;
	struct flow_buffer *from, *to;
	u32 size, produced;
	bool is_copying;

	enum flow_choice choice;
	void *request; /* the crypto API's, while there is one */
	int result;
	struct sg_table source, target;
	void *mapped_source, *mapped_target; /* or NULL */
	u8 nonce[16];
	__le32 digest;

	u32 copied, piece_count;
	atomic_t pieces_left;
	bool has_dma_failed;
	struct flow_piece pieces[FLOW_PIECES];
};

extern struct workqueue_struct *flow_queue;

static inline bool flow_is_codec(enum manx_flow_op op)
{
	return op >= MANX_FLOW_DEFLATE && op <= MANX_FLOW_UNZSTD;
}

static inline bool flow_is_cipher(enum manx_flow_op op)
{
	return op == MANX_FLOW_ENCRYPT || op == MANX_FLOW_DECRYPT;
}

/* buffers.c */
int flow_buffer_pin(struct flow_buffer *buffer, u64 address, u32 size, bool is_written);
int flow_buffer_make(struct flow_buffer *buffer, u32 size);
void flow_buffer_free(struct flow_buffer *buffer);
/* How many of the `most` bytes at `at` are physically in one piece, and where. */
u32 flow_buffer_piece(const struct flow_buffer *buffer, u32 at, u32 most, struct page **page,
		      u32 *offset);
void flow_buffer_read(const struct flow_buffer *buffer, u32 at, void *bytes, u32 size);
/* Writes zeros if `bytes` is NULL. */
void flow_buffer_write(const struct flow_buffer *buffer, u32 at, const void *bytes, u32 size);
int flow_buffer_list(const struct flow_buffer *buffer, u32 at, u32 size, struct sg_table *table);
/* Maps the pages of the first `size` bytes side by side, until vunmap(). NULL if it cannot. */
void *flow_buffer_map(const struct flow_buffer *buffer, u32 size);

/* chains.c */
struct flow_chain *flow_chain_make(const struct manx_flow_chain *wanted);
void flow_chain_put(struct flow_chain *chain);
void flow_describe_algorithms(struct manx_flow_info *info);

/*
 * These two are called until they return something other than -EINPROGRESS, after which a
 * completion queues the run's work.
 */
int flow_transform(struct flow_run *run);
/* Copies run->produced bytes. */
int flow_copy(struct flow_run *run);

/* transform.c */
void flow_nonces_init(void);

/* copy.c. Open files share one channel, which is given back when the last is closed. */
struct dma_chan *flow_channel_get(void);
void flow_channel_put(struct dma_chan *channel);

/* runs.c. It takes the reference to the chain. */
int flow_run_start(struct flow_session *session, struct flow_chain *chain,
		   const struct manx_flow_run *wanted, struct io_uring_cmd *command);

int flow_device_register(void);
void flow_device_unregister(void);

#endif
