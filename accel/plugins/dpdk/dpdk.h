/* DPDK's engines and ports. They have run only on its virtual devices. */
#pragma once

#include <rte_mbuf.h>

#include "devices/driver.h"

/* A device reaches only DPDK's own memory, so data goes through chains of these. */
#define SEGMENT_BYTES (60 << 10)
#define SEGMENTS 255
#define MAX_CHAIN_BYTES (16 * SEGMENT_BYTES)
#define DESCRIPTORS 128

extern struct rte_mempool *segment_pool;

/* A chain of `size` bytes: `start` and then zeros, as every segment is wiped when it is freed. */
struct rte_mbuf *chain_new(struct span start, size_t size);
void chain_read(const struct rte_mbuf *chain, uint8_t *out, size_t size);
/* Wipes and frees a chain. */
void chain_free(struct rte_mbuf *chain);

/* Each uses the first device of its class that can do the work. */
struct dpdk_engine {
    unsigned kinds;
    /* Returns the device's name, or NULL. */
    const char *(*open)(bool *is_hardware);
    enum outcome (*start)(unsigned slot, struct task *task);
    enum outcome (*poll)(unsigned slot, struct task *task);
};

extern const struct dpdk_engine dpdk_mover, dpdk_codec, dpdk_cipher;

/* A real device is named by its address on a bus. */
static inline bool is_virtual(const char *device_name)
{
    return !strchr(device_name, ':');
}

void cipher_forget_keys(void);
bool port_open(void *device, uint16_t port, struct device_info *info);
size_t port_receive(void *device, uint16_t port, packet_callback *take, void *argument);
void ports_close(void);
