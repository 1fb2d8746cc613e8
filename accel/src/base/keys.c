#include "keys.h"

#include "process.h"

#define MAX_KEYS_PER_TENANT 256

struct named_key {
    struct named_key *next;
    struct key key;
    char name[];
};

static struct named_key *find(struct named_key *entry, const char *name, size_t *passed)
{
    for (*passed = 0; entry && strcmp(entry->name, name); entry = entry->next)
        ++*passed;
    return entry;
}

bool keyring_set(struct keyring *ring, uint32_t tenant, const char *name, struct span key,
                 manxflow_error *error)
{
    if (tenant >= MANXFLOW_TENANTS && tenant != MANXFLOW_EVERY_TENANT)
        return refuse(error, MANXFLOW_INVALID, "tenants are numbered below %d", MANXFLOW_TENANTS);
    if (!*name || strlen(name) > MAX_NAME)
        return refuse(error, MANXFLOW_INVALID, "a key's name has 1 to %d bytes", MAX_NAME);
    if (key.size != 16 && key.size != 32)
        return refuse(error, MANXFLOW_INVALID, "an AES key has 16 or 32 bytes, not %zu", key.size);
    struct named_key **list = &ring->lists[min(tenant, MANXFLOW_TENANTS)];
    size_t count;
    pthread_mutex_lock(&definitions_lock);
    struct named_key *entry = find(*list, name, &count);
    if (!entry && count < MAX_KEYS_PER_TENANT &&
        (entry = malloc(sizeof(*entry) + strlen(name) + 1))) {
        strcpy(entry->name, name);
        entry->next = *list;
        *list = entry;
    }
    if (entry) {
        entry->key = (struct key){.size = (uint32_t)key.size};
        memcpy(entry->key.bytes, key.data, key.size);
        ring->generation = next_unique_id();
    }
    pthread_mutex_unlock(&definitions_lock);
    if (!entry && count == MAX_KEYS_PER_TENANT)
        return refuse(error, MANXFLOW_TOO_LARGE, "a tenant has at most %zu keys", count);
    return entry || no_memory(error);
}

bool keyring_get(const struct keyring *ring, uint32_t tenant, const char *name, struct key *key,
                 manxflow_error *error)
{
    size_t passed;
    pthread_mutex_lock(&definitions_lock);
    const struct named_key *entry = find(ring->lists[tenant], name, &passed);
    if (!entry)
        entry = find(ring->lists[MANXFLOW_TENANTS], name, &passed);
    if (entry)
        *key = entry->key;
    pthread_mutex_unlock(&definitions_lock);
    return entry || refuse(error, MANXFLOW_INVALID, "no key named `%s` has been given", name);
}

void keyring_free(struct keyring *ring)
{
    for (size_t i = 0; i < COUNT(ring->lists); i++) {
        for (struct named_key *entry; (entry = ring->lists[i]); free(entry)) {
            ring->lists[i] = entry->next;
            explicit_bzero(&entry->key, sizeof(entry->key));
        }
    }
}
