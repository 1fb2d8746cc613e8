/* A flow's AES keys, by tenant and name. */
#ifndef FLOW_KEYS_H
#define FLOW_KEYS_H

#include "base.h"

struct key {
    uint32_t size;
    uint8_t bytes[32];
};

struct keyring {
    /* Changes with any key, to a number that no other keyring has had. */
    _Atomic uint64_t generation;
    /* The last list is for every tenant. */
    struct named_key *lists[MANXFLOW_TENANTS + 1];
};

bool keyring_set(struct keyring *ring, uint32_t tenant, const char *name, struct span key,
                 manxflow_error *error);
/* The caller wipes its copy. */
bool keyring_get(const struct keyring *ring, uint32_t tenant, const char *name, struct key *key,
                 manxflow_error *error);
void keyring_free(struct keyring *ring);

#endif
