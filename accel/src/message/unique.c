/*
 * Removes repeated keys from a map. If a key stayed twice, a step could test or change one of its
 * values while the next reader used the other.
 */
#include <sys/random.h>

#include "message.h"

#define SLOTS_ON_STACK 256
/* Set in the size of a key that comes again later. No message is large enough to need that bit. */
#define REPLACED (1u << 31)

/* Random, so that a sender cannot choose keys that collide. */
static uint64_t seeds[2] = {0x243f6a8885a308d3, 0x9e3779b97f4a7c15};

__attribute__((constructor)) static void choose_seeds(void)
{
    if (getrandom(seeds, sizeof(seeds), GRND_NONBLOCK) < 0)
        seeds[0] ^= now_ns();
}

static uint64_t mix(uint64_t bits)
{
    unsigned __int128 product = (unsigned __int128)bits * seeds[1];
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* It reads up to 8 bytes past the key. */
static uint64_t hash_key(const uint8_t *key, size_t size)
{
    uint64_t hash = mix(seeds[0] + size), word;
    for (;; key += 8, size -= 8) {
        memcpy(&word, key, 8);
        if (size < 8)
            return mix(hash ^ (word & ((1ull << 8 * size) - 1)));
        hash = mix(hash ^ word);
    }
}

static size_t item_size(const uint8_t *item)
{
    return (size_t)(value_end(item + 4 + (load32(item) & ~REPLACED)) - item);
}

/* A slot of the hash table holds where an item starts, counting from 1. True if it marked any. */
static bool mark_replaced(uint8_t *items, size_t size, uint32_t *slots, size_t slot_count)
{
    bool has_marked = false;
    for (size_t at = 0; at < size; at += item_size(items + at)) {
        uint32_t key_size = load32(items + at);
        const uint8_t *key = items + at + 4;
        size_t slot = hash_key(key, key_size) & (slot_count - 1);
        for (; slots[slot]; slot = (slot + 1) & (slot_count - 1)) {
            uint8_t *earlier = items + slots[slot] - 1;
            if (load32(earlier) == key_size && !memcmp(earlier + 4, key, key_size)) {
                store32(earlier, key_size | REPLACED);
                has_marked = true;
                break;
            }
        }
        slots[slot] = (uint32_t)at + 1;
    }
    return has_marked;
}

static size_t remove_replaced(uint8_t *items, size_t size)
{
    size_t kept = 0;
    for (size_t at = 0, step; at < size; at += step) {
        step = item_size(items + at);
        if (!(load32(items + at) & REPLACED)) {
            memmove(items + kept, items + at, step);
            kept += step;
        }
    }
    return kept;
}

uint8_t *map_keep_last(uint8_t *items, uint8_t *end)
{
    size_t count = 0;
    for (const uint8_t *item = items; item < end; item += item_size(item))
        count++;
    if (count < 2)
        return end;
    uint32_t on_stack[SLOTS_ON_STACK];
    size_t slot_count = 32;
    while (slot_count < 4 * count)
        slot_count *= 2;
    uint32_t *slots = slot_count <= SLOTS_ON_STACK
                          ? memset(on_stack, 0, slot_count * sizeof(*slots))
                          : calloc(slot_count, sizeof(*slots));
    if (!slots)
        return NULL;
    size_t size = (size_t)(end - items);
    if (mark_replaced(items, size, slots, slot_count))
        size = remove_replaced(items, size);
    if (slots != on_stack)
        free(slots);
    return items + size;
}

void end_map(struct buffer *out, size_t mark)
{
    if (out->status)
        return;
    uint8_t *end = map_keep_last(out->data + mark, out->data + out->size);
    if (end)
        out->size = (size_t)(end - out->data);
    else
        out->status = MANXFLOW_SYSTEM;
    end_sized(out, mark);
}
