// SPDX-License-Identifier: GPL-2.0
/* A run of a chain. It is one work item, which each completion queues for the next stage. */
#include <linux/slab.h>

#include "flow.h"

#define SEALING_BYTES (FLOW_NONCE_BYTES + FLOW_TAG_BYTES)

static u32 added_by(enum manx_flow_op op)
{
	return op == MANX_FLOW_CRC ? FLOW_CRC_BYTES : op == MANX_FLOW_ENCRYPT ? SEALING_BYTES : 0;
}

static u32 removed_by(enum manx_flow_op op)
{
	if (op == MANX_FLOW_CHECK_CRC)
		return FLOW_CRC_BYTES;
	return op == MANX_FLOW_DECRYPT ? SEALING_BYTES : 0;
}

static u32 most_output(enum manx_flow_op op, u32 size)
{
	if (op == MANX_FLOW_DEFLATE || op == MANX_FLOW_ZSTD)
		return min_t(u32, size + size / 8 + 1024, MANX_FLOW_MAX_CODEC_BYTES);
	return flow_is_codec(op) ? MANX_FLOW_MAX_CODEC_BYTES : size + added_by(op);
}

static int begin_stage(struct flow_run *run)
{
	enum manx_flow_op op = run->chain->stages[run->stage].op;
	bool is_last = run->stage + 1 == run->chain->count;

	run->to = is_last ? &run->out : &run->between[run->stage % 2];
	run->produced = run->size;
	run->is_copying = op == MANX_FLOW_COPY;
	run->choice = FLOW_FIRST;
	run->copied = 0;
	run->has_dma_failed = false;
	if (run->size <= removed_by(op))
		return run->size < removed_by(op) ? -EBADMSG : -ENODATA;
	if (flow_is_codec(op))
		return run->size > MANX_FLOW_MAX_CODEC_BYTES ? -EMSGSIZE : 0;
	return run->size + added_by(op) - removed_by(op) > run->to->capacity ? -EMSGSIZE : 0;
}

/* A checksum leaves the data where it was, so a copy follows it. */
static int continue_stage(struct flow_run *run)
{
	enum manx_flow_op op = run->chain->stages[run->stage].op;
	__le32 claimed;
	int error;

	if (!run->is_copying) {
		error = flow_transform(run);
		if (error || flow_is_codec(op) || flow_is_cipher(op))
			return error;
		if (op == MANX_FLOW_CHECK_CRC) {
			flow_buffer_read(run->from, run->produced, &claimed, FLOW_CRC_BYTES);
			if (claimed != run->digest)
				return -EBADMSG;
		}
		run->is_copying = true;
	}
	error = flow_copy(run);
	if (!error && op == MANX_FLOW_CRC) {
		flow_buffer_write(run->to, run->produced, &run->digest, FLOW_CRC_BYTES);
		run->produced += FLOW_CRC_BYTES;
	}
	return error;
}

static void free_run(struct flow_run *run)
{
	flow_buffer_free(&run->in);
	flow_buffer_free(&run->out);
	flow_buffer_free(&run->between[0]);
	flow_buffer_free(&run->between[1]);
	flow_chain_put(run->chain);
	atomic_long_sub(run->held_bytes, &run->session->held_bytes);
	atomic_dec(&run->session->under_way);
	kfree(run);
}

static void advance(struct work_struct *work)
{
	struct flow_run *run = container_of(work, struct flow_run, work);
	struct io_uring_cmd *command = run->command;
	int result;

	while (!(result = continue_stage(run))) {
		run->from = run->to;
		run->size = run->produced;
		if (++run->stage == run->chain->count)
			result = run->size ?: -ENODATA;
		else
			result = begin_stage(run);
		if (result)
			break;
		cond_resched();
	}
	if (result == -EINPROGRESS)
		return;
	/* The file may go as soon as the command is done. */
	free_run(run);
	manx_uring_done(command, result);
}

static int prepare(struct flow_run *run, const struct manx_flow_run *wanted)
{
	struct flow_session *session = run->session;
	u32 size = wanted->in_size, between[2] = {};
	int error;

	if (atomic_inc_return(&session->under_way) > MANX_FLOW_MAX_RUNS)
		return -EBUSY;
	if (!size || size > MANX_FLOW_MAX_BYTES || !wanted->out_size)
		return size ? -EMSGSIZE : -ENODATA;
	for (u32 i = 0; i < run->chain->count; i++) {
		size = most_output(run->chain->stages[i].op, size);
		if (i + 1 < run->chain->count)
			between[i % 2] = max(between[i % 2], size);
	}
	size = min(size, wanted->out_size);
	if (wanted->in < wanted->out + size && wanted->out < wanted->in + wanted->in_size)
		return -EINVAL;
	run->held_bytes = (long)wanted->in_size + size + between[0] + between[1];
	if (atomic_long_add_return(run->held_bytes, &session->held_bytes) >
	    MANX_FLOW_MAX_HELD_BYTES)
		return -EBUSY;
	error = flow_buffer_pin(&run->in, wanted->in, wanted->in_size, false)
			?: flow_buffer_pin(&run->out, wanted->out, size, true);
	for (u32 i = 0; i < ARRAY_SIZE(between) && between[i] && !error; i++)
		error = flow_buffer_make(&run->between[i], between[i]);
	run->from = &run->in;
	run->size = wanted->in_size;
	return error ?: begin_stage(run);
}

int flow_run_start(struct flow_session *session, struct flow_chain *chain,
		   const struct manx_flow_run *wanted, struct io_uring_cmd *command)
{
	struct flow_run *run = kzalloc(sizeof(*run), GFP_KERNEL_ACCOUNT);
	int error;

	if (!run) {
		flow_chain_put(chain);
		return -ENOMEM;
	}
	run->command = command;
	run->session = session;
	run->chain = chain;
	error = prepare(run, wanted);
	if (error) {
		free_run(run);
		return error;
	}
	atomic64_inc(&session->runs);
	INIT_WORK(&run->work, advance);
	queue_work(flow_queue, &run->work);
	return -EIOCBQUEUED;
}
