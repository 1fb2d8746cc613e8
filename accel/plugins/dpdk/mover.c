/* Copying, on a dmadev. Only one that shares the program's addresses saves the CPU a copy. */
#include <rte_dmadev.h>

#include "dpdk.h"

static int16_t number;
static enum outcome outcomes[SLOTS];
/* Completions come in order, and name their places in the device's ring. */
static uint8_t slot_at[DESCRIPTORS];

static const char *open_mover(bool *is_hardware)
{
    static struct rte_dma_info info;
    const uint64_t needed = RTE_DMA_CAPA_MEM_TO_MEM | RTE_DMA_CAPA_OPS_COPY | RTE_DMA_CAPA_SVA;
    struct rte_dma_conf setup = {.nb_vchans = 1};
    struct rte_dma_vchan_conf channel = {.direction = RTE_DMA_DIR_MEM_TO_MEM,
                                         .nb_desc = DESCRIPTORS};
    for (number = rte_dma_next_dev(0); number >= 0; number = rte_dma_next_dev(number + 1))
        if (!rte_dma_info_get(number, &info) && (info.dev_capa & needed) == needed &&
            !rte_dma_configure(number, &setup) && !rte_dma_vchan_setup(number, 0, &channel) &&
            !rte_dma_start(number)) {
            *is_hardware = !is_virtual(info.dev_name);
            return info.dev_name;
        }
    return NULL;
}

static enum outcome start(unsigned slot, struct task *task)
{
    if ((task->produced = task->in.size) > task->room)
        return DECLINED;
    int place = rte_dma_copy(number, 0, (uintptr_t)task->in.data, (uintptr_t)task->out,
                             (uint32_t)task->in.size, RTE_DMA_OP_FLAG_SUBMIT | RTE_DMA_OP_FLAG_LLC);
    if (place < 0)
        return place == -ENOSPC ? FULL : BROKEN;
    slot_at[place % DESCRIPTORS] = (uint8_t)slot;
    return outcomes[slot] = UNDER_WAY;
}

static enum outcome poll_slot(unsigned slot, struct task *task)
{
    (void)task;
    enum rte_dma_status_code status;
    for (uint16_t place; rte_dma_completed_status(number, 0, 1, &place, &status);)
        outcomes[slot_at[place % DESCRIPTORS]] = status == RTE_DMA_STATUS_SUCCESSFUL   ? DONE
                                                 : status == RTE_DMA_STATUS_PAGE_FAULT ? FAULTED
                                                                                       : BROKEN;
    return outcomes[slot];
}

const struct dpdk_engine dpdk_mover = {1u << COPY, open_mover, start, poll_slot};
