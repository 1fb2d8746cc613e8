/* Data in DPDK's own memory. */
#include "dpdk.h"

struct rte_mempool *segment_pool;

struct rte_mbuf *chain_new(struct span start, size_t size)
{
    struct rte_mbuf *chain = NULL;
    for (size_t done = 0; done < size; done += SEGMENT_BYTES) {
        struct rte_mbuf *segment = rte_pktmbuf_alloc(segment_pool);
        if (!segment) {
            chain_free(chain);
            return NULL;
        }
        uint16_t part = (uint16_t)min(size - done, SEGMENT_BYTES);
        char *room = rte_pktmbuf_append(segment, part);
        if (done < start.size)
            memcpy(room, start.data + done, min(part, start.size - done));
        if (chain)
            rte_pktmbuf_chain(chain, segment);
        else
            chain = segment;
    }
    return chain;
}

void chain_read(const struct rte_mbuf *chain, uint8_t *out, size_t size)
{
    for (size_t part; chain && size; chain = chain->next, size -= part)
        out = mempcpy(out, rte_pktmbuf_mtod(chain, void *), part = min(size, chain->data_len));
}

void chain_free(struct rte_mbuf *chain)
{
    for (struct rte_mbuf *segment = chain; segment; segment = segment->next)
        explicit_bzero(rte_pktmbuf_mtod(segment, void *), segment->data_len);
    rte_pktmbuf_free(chain);
}
