/* The settings of manxflow_open. accel/README.md describes each. */
#pragma once

#include "base.h"

#define MEASURED UINT64_MAX
#define BACKEND_NAMES "auto, software, dsa, iaa, dpdk, kernel"

enum backend { ON_AUTO, ON_SOFTWARE, ON_DSA, ON_IAA, ON_DPDK, ON_KERNEL, BACKENDS };

struct settings {
    uint64_t workers, threads, queue, overflow, tenant_limit, max_bytes;
    uint64_t inline_bytes, offload_bytes; /* Or MEASURED. */
    unsigned backend;
    unsigned devices; /* A bit for each back end to open. */
    unsigned is_iaa_emulated;
    char *dsa_queue, *dpdk, *plugins; /* Or NULL. */
};

bool settings_read(struct settings *settings, const char *const *words, manxflow_error *error);
void settings_free(struct settings *settings);
