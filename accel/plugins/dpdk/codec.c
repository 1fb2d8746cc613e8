/* Deflate, on a compressdev. */
#include <rte_compressdev.h>

#include "dpdk.h"

enum { FULL_WINDOW_BITS = 15, NARROW_WINDOW_BITS = 12 };
/*
 * Some drivers report success when the input runs out. With padding after it, a truncated stream
 * shows by using some of the padding.
 */
#define PADDING_BYTES 16
enum use { DEFLATING, INFLATING, DEFLATING_NARROWLY, USES };

static uint8_t number;
static size_t max_bytes;
/*
 * ISA-L's driver refuses padding. It can also leave out the last segment of a chain that it
 * deflates, and report success.
 */
static bool is_isal;
static void *transforms[USES];
static struct rte_comp_op *operations[SLOTS];
static uint32_t finished;

static bool make_transforms(const struct rte_compressdev_capabilities *capabilities)
{
    struct rte_comp_xform deflating = {.type = RTE_COMP_COMPRESS,
                                       .compress = {.algo = RTE_COMP_ALGO_DEFLATE,
                                                    .level = RTE_COMP_LEVEL_MIN,
                                                    .deflate.huffman = RTE_COMP_HUFFMAN_DEFAULT,
                                                    .window_size = FULL_WINDOW_BITS}};
    struct rte_comp_xform inflating = {
        .type = RTE_COMP_DECOMPRESS,
        .decompress = {.algo = RTE_COMP_ALGO_DEFLATE, .window_size = FULL_WINDOW_BITS}};
    if (rte_compressdev_private_xform_create(number, &deflating, &transforms[DEFLATING]) ||
        rte_compressdev_private_xform_create(number, &inflating, &transforms[INFLATING]))
        return false;
    deflating.compress.window_size = NARROW_WINDOW_BITS;
    if (capabilities->window_size.min <= NARROW_WINDOW_BITS)
        rte_compressdev_private_xform_create(number, &deflating, &transforms[DEFLATING_NARROWLY]);
    return true;
}

static const char *open_codec(bool *is_hardware)
{
    struct rte_compressdev_config setup = {SOCKET_ID_ANY, .nb_queue_pairs = 1,
                                           .max_nb_priv_xforms = 16};
    for (number = 0; number < rte_compressdev_count(); number++) {
        const struct rte_compressdev_capabilities *capabilities =
            rte_compressdev_capability_get(number, RTE_COMP_ALGO_DEFLATE);
        if (!capabilities || rte_compressdev_configure(number, &setup) ||
            rte_compressdev_queue_pair_setup(number, 0, DESCRIPTORS, SOCKET_ID_ANY) ||
            rte_compressdev_start(number) || !make_transforms(capabilities))
            continue;
        struct rte_mempool *pool =
            rte_comp_op_pool_create("manxflow codec", SLOTS, 0, 0, SOCKET_ID_ANY);
        if (!pool || rte_comp_op_bulk_alloc(pool, operations, SLOTS) != SLOTS)
            return NULL;
        max_bytes = capabilities->comp_feature_flags & RTE_COMP_FF_OOP_SGL_IN_SGL_OUT
                        ? MAX_CHAIN_BYTES
                        : SEGMENT_BYTES;
        is_isal = strstr(rte_compressdev_name_get(number), "isal");
        *is_hardware = !is_virtual(rte_compressdev_name_get(number));
        return rte_compressdev_name_get(number);
    }
    return NULL;
}

static enum outcome end(struct rte_comp_op *operation, enum outcome outcome)
{
    chain_free(operation->m_src);
    chain_free(operation->m_dst);
    return outcome;
}

static enum outcome start(unsigned slot, struct task *task)
{
    enum use use = task->kinds[0] == INFLATE ? INFLATING
                   : task->is_narrow_window  ? DEFLATING_NARROWLY
                                             : DEFLATING;
    struct rte_comp_op *operation = operations[slot];
    size_t size = task->in.size + (use == INFLATING && !is_isal ? PADDING_BYTES : 0);
    if (size > (is_isal && use != INFLATING ? SEGMENT_BYTES : max_bytes) || !transforms[use])
        return DECLINED;
    operation->op_type = RTE_COMP_OP_STATELESS;
    operation->flush_flag = RTE_COMP_FLUSH_FINAL;
    operation->status = RTE_COMP_OP_STATUS_NOT_PROCESSED;
    operation->private_xform = transforms[use];
    operation->src.length = (uint32_t)size;
    operation->consumed = operation->produced = 0;
    operation->m_src = chain_new(task->in, size);
    operation->m_dst = chain_new((struct span){0}, min(task->room, max_bytes));
    if (operation->m_src && operation->m_dst &&
        rte_compressdev_enqueue_burst(number, 0, &operation, 1))
        return UNDER_WAY;
    return end(operation, FULL);
}

static enum outcome poll_slot(unsigned slot, struct task *task)
{
    for (struct rte_comp_op *done; rte_compressdev_dequeue_burst(number, 0, &done, 1);)
        for (unsigned each = 0; each < SLOTS; each++)
            finished |= (uint32_t)(operations[each] == done) << each;
    if (!(finished & 1u << slot))
        return UNDER_WAY;
    finished &= ~(1u << slot);
    struct rte_comp_op *operation = operations[slot];
    /* DPDK has one error status for bad data and for a bad device, so the CPU has to decide. */
    if (operation->status != RTE_COMP_OP_STATUS_SUCCESS || operation->produced > task->room ||
        operation->consumed > task->in.size)
        return end(operation, DECLINED);
    chain_read(operation->m_dst, task->out, task->produced = operation->produced);
    task->consumed = operation->consumed;
    return end(operation, DONE);
}

const struct dpdk_engine dpdk_codec = {1u << DEFLATE | 1u << INFLATE, open_codec, start, poll_slot};
