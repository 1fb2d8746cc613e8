/*
 * An emulated DSA, to preload. FAKE_DSA is a folder that stands in for / under /sys/bus/dsa and
 * /dev/dsa. FAKE_DSA_TRAITS may have the words `portal` (it may be mapped), `faults`, `errors`,
 * `busy`, `wrong-crc` and `hangs`. It aborts on whatever the hardware or the driver would not take.
 */
#ifndef FAKE_DSA_H
#define FAKE_DSA_H

#include <linux/idxd.h>
#include <stdbool.h>
#include <stddef.h>

struct queue_settings {
    bool is_dedicated, blocks_on_fault;
    size_t size, max_transfer;
};

bool has_trait(const char *word);
void device_start(struct queue_settings settings);
/* False if a shared queue refuses it. It may be called from a signal's handler. */
bool device_accept(const struct dsa_hw_desc *descriptor);
void device_stop(void);

#endif
