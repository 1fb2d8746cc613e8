/* A flow's AES keys, by tenant and name. */
#pragma once

#include "base.h"

struct key {
    uint32_t size;
    uint8_t bytes[32];
};

struct keyring {
    /* Changes whenever a key is set, to a value that no keyring has had. Caches compare it. */
    _Atomic uint64_t generation;
    /* A list for each tenant, and then one of the keys that all tenants share. */
    struct named_key *lists[MANXFLOW_TENANTS + 1];
};

bool keyring_set(struct keyring *ring, uint32_t tenant, const char *name, struct span key,
                 manxflow_error *error);
/* Copies the tenant's key, or else the shared one. The caller must wipe the copy. */
bool keyring_get(const struct keyring *ring, uint32_t tenant, const char *name, struct key *key,
                 manxflow_error *error);
void keyring_free(struct keyring *ring);
