// SPDX-License-Identifier: GPL-2.0
/* A DMA engine. A guest has no IOMMU, so its addresses are physical. */
#include <linux/dma-mapping.h>
#include <linux/dmaengine.h>
#include <linux/io.h>
#include <linux/platform_device.h>
#include <linux/slab.h>

#include "fake_engines.h"

struct move {
	struct dma_async_tx_descriptor descriptor;
	struct work_struct work;
	dma_addr_t to, from;
	size_t size;
};

static struct platform_device *platform;
static struct dma_device engine;
static struct dma_chan channel;

static void do_move(struct work_struct *work)
{
	struct move *move = container_of(work, struct move, work);
	struct dmaengine_result outcome = {fake_fails() ? DMA_TRANS_WRITE_FAILED
							: DMA_TRANS_NOERROR};

	if (outcome.result == DMA_TRANS_NOERROR)
		memcpy(phys_to_virt(move->to), phys_to_virt(move->from), move->size);
	else
		memset(phys_to_virt(move->to), 0xee, move->size);
	/* As from an interrupt, the callback must not sleep. */
	local_bh_disable();
	move->descriptor.callback_result(move->descriptor.callback_param, &outcome);
	local_bh_enable();
	kfree(move);
}

static dma_cookie_t submit(struct dma_async_tx_descriptor *descriptor)
{
	queue_work(fake_queue, &container_of(descriptor, struct move, descriptor)->work);
	return DMA_MIN_COOKIE;
}

static struct dma_async_tx_descriptor *prepare(struct dma_chan *own, dma_addr_t to, dma_addr_t from,
					       size_t size, unsigned long flags)
{
	struct move *move = fake_is_full() ? NULL : kzalloc(sizeof(*move), GFP_NOWAIT);

	WARN_ON(!size || size > dma_get_max_seg_size(engine.dev) || !(flags & DMA_PREP_INTERRUPT));
	if (!move)
		return NULL;
	dma_async_tx_descriptor_init(&move->descriptor, own);
	move->descriptor.tx_submit = submit;
	move->to = to;
	move->from = from;
	move->size = size;
	INIT_WORK(&move->work, do_move);
	return &move->descriptor;
}

static enum dma_status status(struct dma_chan *own, dma_cookie_t cookie, struct dma_tx_state *state)
{
	return DMA_OUT_OF_ORDER;
}

static void issue(struct dma_chan *own)
{
}

int fake_mover_register(void)
{
	struct platform_device_info info = {
		.name = "manx-fake-mover", .id = PLATFORM_DEVID_NONE, .dma_mask = DMA_BIT_MASK(64)};
	static struct device_driver driver = {.name = "manx-fake-mover", .owner = THIS_MODULE};
	int error;

	platform = platform_device_register_full(&info);
	if (IS_ERR(platform))
		return PTR_ERR(platform);
	dma_cap_set(DMA_MEMCPY, engine.cap_mask);
	dma_cap_set(DMA_PRIVATE, engine.cap_mask);
	engine.dev = &platform->dev;
	engine.device_prep_dma_memcpy = prepare;
	engine.device_tx_status = status;
	engine.device_issue_pending = issue;
	INIT_LIST_HEAD(&engine.channels);
	channel.device = &engine;
	list_add(&channel.device_node, &engine.channels);
	/* Registering learns from the driver which module a channel's user must pin. */
	platform->dev.driver = &driver;
	error = dma_async_device_register(&engine);
	platform->dev.driver = NULL;
	if (error)
		platform_device_unregister(platform);
	return error;
}

void fake_mover_unregister(void)
{
	dma_async_device_unregister(&engine);
	platform_device_unregister(platform);
}
