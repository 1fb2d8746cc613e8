/* Errors, buffers and small conversions, which every part uses. */
#pragma once

#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "manxflow.h"

__BEGIN_DECLS

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define PRINTS(format_at) __attribute__((format(printf, format_at, format_at + 1)))
#define MAX_NAME 127
/* AES-GCM's nonce and authentication tag. */
#define NONCE_BYTES 12
#define TAG_BYTES 16
/* Readable bytes after a buffer's capacity, for vector code that looks past the end. */
#define BUFFER_PADDING 64

/* Records an error, and returns false so that a caller can return it. */
PRINTS(3) bool refuse(manxflow_error *error, manxflow_status status, const char *format, ...);
/* Puts "PREFIX: " in front of an error's text, to say where it happened. Returns false. */
PRINTS(2) bool prefix_error(manxflow_error *error, const char *format, ...);
bool no_memory(manxflow_error *error);

struct span {
    const uint8_t *data;
    size_t size;
};

/* A growing array of bytes. Its contents are wiped before its memory is freed. */
struct buffer {
    uint8_t *data;
    size_t size, capacity;
    size_t limit;
    /* Set when an addition fails, so that a writer can check once at the end. */
    manxflow_status status;
};

/* Makes room for `more` bytes, even past the limit, as a codec needs its worst case. */
bool buffer_reserve(struct buffer *buffer, size_t more);
uint8_t *buffer_extend_slowly(struct buffer *buffer, size_t more);
void buffer_free(struct buffer *buffer);
PRINTS(2) void buffer_print(struct buffer *buffer, const char *format, ...);
bool buffer_read_file(struct buffer *buffer, const char *path, manxflow_error *error);
/* False, with the error, if an addition has failed or the buffer is over its limit. */
bool buffer_check(const struct buffer *buffer, manxflow_error *error);

static inline size_t min(size_t one, size_t other)
{
    return one < other ? one : other;
}

/* For memory that has held a tenant's data or keys. It may be NULL. */
static inline void free_wiped(void *memory, size_t size)
{
    if (memory)
        explicit_bzero(memory, size);
    free(memory);
}

/* Empties it for reuse, and keeps its memory. */
static inline struct buffer *buffer_reset(struct buffer *buffer, size_t limit)
{
    buffer->size = 0;
    buffer->status = MANXFLOW_OK;
    buffer->limit = limit;
    return buffer;
}

/* Adds `more` bytes for the caller to fill. Returns them, or NULL and sets the status. */
static inline uint8_t *buffer_extend(struct buffer *buffer, size_t more)
{
    if (buffer->size + more >= min(buffer->capacity, buffer->limit))
        return buffer_extend_slowly(buffer, more);
    buffer->size += more;
    return buffer->data + buffer->size - more;
}

static inline void buffer_add(struct buffer *buffer, const void *data, size_t size)
{
    uint8_t *room = buffer_extend(buffer, size);
    if (room && size)
        memcpy(room, data, size);
}

static inline void buffer_add_byte(struct buffer *buffer, uint8_t byte)
{
    buffer_add(buffer, &byte, 1);
}

static inline void buffer_add_text(struct buffer *buffer, const char *text)
{
    buffer_add(buffer, text, strlen(text));
}

static inline struct span buffer_span(const struct buffer *buffer)
{
    return (struct span){buffer->data, buffer->size};
}

static inline struct span span_of(const char *text)
{
    return (struct span){(const uint8_t *)text, strlen(text)};
}

static inline struct span span_after(struct span span, size_t skipped)
{
    return (struct span){span.data + skipped, span.size - skipped};
}

static inline bool spans_equal(struct span one, struct span other)
{
    return one.size == other.size && (!one.size || !memcmp(one.data, other.data, one.size));
}

static inline bool span_is(struct span span, const char *text)
{
    return spans_equal(span, span_of(text));
}

static inline uint32_t load32(const void *from)
{
    uint32_t value;
    memcpy(&value, from, sizeof(value));
    return value;
}

static inline void store32(void *to, uint32_t value)
{
    memcpy(to, &value, sizeof(value));
}

static inline uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* The part of `word` after "name=", or NULL. */
const char *value_of(const char *word, const char *name);
/* Reads a whole number, which may end in K, M or G for powers of 1024. */
bool read_count(const char *name, const char *text, uint64_t low, uint64_t high, uint64_t *count,
                manxflow_error *error);
/* Finds the index of `text` in a list of choices such as "json, protobuf". */
bool read_choice(const char *name, const char *text, const char *choices, unsigned *index,
                 manxflow_error *error);

__END_DECLS
