/* Packets from an ethdev port, on one queue. */
#include <rte_ethdev.h>

#include "dpdk.h"

#define PACKETS 2047
#define RING_PACKETS 512
#define BURST 32

static struct rte_mempool *pools[RTE_MAX_ETHPORTS];
static bool is_open[RTE_MAX_ETHPORTS];

static int start(uint16_t port)
{
    char name[RTE_MEMPOOL_NAMESIZE];
    snprintf(name, sizeof(name), "manxflow port %u", port);
    int node = rte_eth_dev_socket_id(port);
    if (!pools[port])
        pools[port] = rte_pktmbuf_pool_create(name, PACKETS, 0, 0, RTE_MBUF_DEFAULT_BUF_SIZE, node);
    if (!pools[port])
        return -rte_errno;
    uint16_t receiving = RING_PACKETS, sending = RING_PACKETS;
    struct rte_eth_conf setup = {0};
    /* Nothing is sent, but some drivers will not start without a queue for it. */
    return rte_eth_dev_configure(port, 1, 1, &setup)
               ?: rte_eth_dev_adjust_nb_rx_tx_desc(port, &receiving, &sending)
               ?: rte_eth_rx_queue_setup(port, 0, receiving, (unsigned)node, NULL, pools[port])
               ?: rte_eth_tx_queue_setup(port, 0, sending, (unsigned)node, NULL)
               ?: rte_eth_dev_start(port);
}

bool port_open(void *device, uint16_t port, struct device_info *info)
{
    (void)device;
    int code = !rte_eth_dev_is_valid_port(port) ? -ENODEV : is_open[port] ? -EBUSY : start(port);
    if (code)
        EXPLAIN(info, "%s", rte_strerror(-code));
    return !code && (is_open[port] = true);
}

size_t port_receive(void *device, uint16_t port, packet_callback *take, void *argument)
{
    (void)device;
    struct rte_mbuf *packets[BURST];
    uint16_t count = rte_eth_rx_burst(port, 0, packets, BURST);
    for (uint16_t i = 0; i < count; i++) {
        uint8_t joined[UINT16_MAX];
        uint32_t size = (uint32_t)min(packets[i]->pkt_len, sizeof(joined));
        take(argument, (struct span){rte_pktmbuf_read(packets[i], 0, size, joined), size});
    }
    rte_pktmbuf_free_bulk(packets, count);
    return count;
}

void ports_close(void)
{
    for (uint16_t port = 0; port < RTE_MAX_ETHPORTS; port++) {
        if (is_open[port])
            rte_eth_dev_stop(port);
        is_open[port] = false;
    }
}
