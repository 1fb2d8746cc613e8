// SPDX-License-Identifier: GPL-2.0
/* Copying, by a DMA engine in rounds of a few pieces, or else by the CPU. */
#include <linux/dma-mapping.h>

#include "flow.h"

static DEFINE_MUTEX(channel_lock);
static struct dma_chan *shared_channel;
static unsigned int channel_users;

struct dma_chan *flow_channel_get(void)
{
	struct dma_chan *channel;
	dma_cap_mask_t wanted;

	dma_cap_zero(wanted);
	dma_cap_set(DMA_MEMCPY, wanted);
	mutex_lock(&channel_lock);
	if (!shared_channel)
		shared_channel = dma_request_channel(wanted, NULL, NULL);
	channel = shared_channel;
	channel_users += !!channel;
	mutex_unlock(&channel_lock);
	return channel;
}

void flow_channel_put(struct dma_chan *channel)
{
	mutex_lock(&channel_lock);
	if (channel && !--channel_users) {
		dma_release_channel(channel);
		shared_channel = NULL;
	}
	mutex_unlock(&channel_lock);
}

static void piece_done(void *argument, const struct dmaengine_result *outcome)
{
	struct flow_run *run = argument;

	if (outcome && outcome->result != DMA_TRANS_NOERROR)
		WRITE_ONCE(run->has_dma_failed, true);
	if (atomic_dec_and_test(&run->pieces_left))
		queue_work(flow_queue, &run->work);
}

static bool map_piece(struct flow_run *run, struct device *device, struct flow_piece *piece)
{
	u32 size = min(run->produced - run->copied, dma_get_max_seg_size(device));
	u32 from_offset, to_offset;
	struct page *from, *to;

	size = flow_buffer_piece(run->from, run->copied, size, &from, &from_offset);
	piece->size = flow_buffer_piece(run->to, run->copied, size, &to, &to_offset);
	if (!is_dma_copy_aligned(run->session->channel->device, from_offset, to_offset,
				 piece->size))
		return false;
	piece->from = dma_map_page(device, from, from_offset, piece->size, DMA_TO_DEVICE);
	if (dma_mapping_error(device, piece->from))
		return false;
	piece->to = dma_map_page(device, to, to_offset, piece->size, DMA_FROM_DEVICE);
	if (!dma_mapping_error(device, piece->to))
		return true;
	dma_unmap_page(device, piece->from, piece->size, DMA_TO_DEVICE);
	return false;
}

static bool submit_piece(struct flow_run *run, struct dma_chan *channel)
{
	struct flow_piece *piece = &run->pieces[run->piece_count];
	struct dma_async_tx_descriptor *descriptor;

	if (!map_piece(run, dmaengine_get_dma_device(channel), piece))
		return false;
	run->piece_count++;
	descriptor = dmaengine_prep_dma_memcpy(channel, piece->to, piece->from, piece->size,
					       DMA_PREP_INTERRUPT | DMA_CTRL_ACK);
	if (!descriptor)
		return false;
	descriptor->callback_result = piece_done;
	descriptor->callback_param = run;
	atomic_inc(&run->pieces_left);
	if (dma_submit_error(dmaengine_submit(descriptor))) {
		atomic_dec(&run->pieces_left);
		return false;
	}
	run->copied += piece->size;
	return true;
}

/* True if the round is still under way. One that cannot even start has failed. */
static bool start_round(struct flow_run *run, struct dma_chan *channel)
{
	u32 start = run->copied;

	atomic_set(&run->pieces_left, 1);
	while (run->piece_count < FLOW_PIECES && run->copied < run->produced)
		if (!submit_piece(run, channel))
			break;
	if (run->copied == start)
		run->has_dma_failed = true;
	dma_async_issue_pending(channel);
	return !atomic_dec_and_test(&run->pieces_left);
}

static void end_round(struct flow_run *run, struct device *device)
{
	while (run->piece_count) {
		const struct flow_piece *piece = &run->pieces[--run->piece_count];

		dma_unmap_page(device, piece->from, piece->size, DMA_TO_DEVICE);
		dma_unmap_page(device, piece->to, piece->size, DMA_FROM_DEVICE);
	}
}

static void copy_by_cpu(struct flow_run *run)
{
	struct page *page;
	u32 offset;

	for (u32 at = 0, size; at < run->produced; at += size) {
		size = flow_buffer_piece(run->from, at, run->produced - at, &page, &offset);
		flow_buffer_write(run->to, at, page_address(page) + offset, size);
		cond_resched();
	}
}

int flow_copy(struct flow_run *run)
{
	struct dma_chan *channel = run->session->channel;

	while (channel) {
		end_round(run, dmaengine_get_dma_device(channel));
		if (run->has_dma_failed) {
			atomic64_inc(&run->session->fallbacks);
			break;
		}
		if (run->copied == run->produced) {
			atomic64_inc(&run->session->device_stages);
			return 0;
		}
		if (start_round(run, channel))
			return -EINPROGRESS;
	}
	copy_by_cpu(run);
	return 0;
}
