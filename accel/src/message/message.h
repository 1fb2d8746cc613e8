/*
 * A message is one value, packed without alignment: a byte for its kind, and then
 *   null: nothing;  bool: a byte;  a number: 8 bytes;
 *   text, bytes, a list or a map: a size of 32 bits, and that many bytes.
 * A map's item is a key (a size and its bytes) and a value. Sizes let a search skip what it does
 * not want, and a whole message moves between engines as one buffer. No map has a key twice.
 */
#pragma once

#include "base/text.h"

__BEGIN_DECLS

#define MAX_DEPTH 64
#define SIZED_HEAD 5

/* Reads the value that starts at `at` in a valid message, and returns where it ends. */
const uint8_t *value_read(const uint8_t *at, manxflow_value *value);
bool message_is_valid(struct span message);
bool value_is_true(manxflow_value value);
const char *kind_name(manxflow_kind kind);
void value_add(struct buffer *out, manxflow_value value);

static inline struct span value_span(manxflow_value value)
{
    return (struct span){(const uint8_t *)value.data, value.size};
}

/* A long double's 64 bits of mantissa hold every kind of number exactly. */
static inline long double value_exactly(manxflow_value number)
{
    if (number.kind == MANXFLOW_REAL)
        return number.real;
    return number.kind == MANXFLOW_UINT ? (long double)number.natural : (long double)number.integer;
}

static inline const uint8_t *value_end(const uint8_t *at)
{
    if (*at >= MANXFLOW_TEXT)
        return at + SIZED_HEAD + load32(at + 1);
    return at + (*at == MANXFLOW_NULL ? 1 : *at == MANXFLOW_BOOL ? 2 : 9);
}

/* The key of a map's item. */
static inline struct span item_key(const uint8_t *item)
{
    return (struct span){item + 4, load32(item)};
}

static inline const uint8_t *item_value(const uint8_t *item, bool is_in_map)
{
    return is_in_map ? item + 4 + load32(item) : item;
}

static inline void add_number(struct buffer *out, manxflow_kind kind, const void *number)
{
    uint8_t *room = buffer_extend(out, 9);
    if (room) {
        *room = kind;
        memcpy(room + 1, number, 8);
    }
}

static inline void add_int(struct buffer *out, int64_t number)
{
    add_number(out, MANXFLOW_INT, &number);
}

static inline void add_uint(struct buffer *out, uint64_t number)
{
    add_number(out, number > INT64_MAX ? MANXFLOW_UINT : MANXFLOW_INT, &number);
}

static inline void add_bool(struct buffer *out, bool truth)
{
    uint8_t value[] = {MANXFLOW_BOOL, truth};
    buffer_add(out, value, sizeof(value));
}

static inline void add_key(struct buffer *out, struct span key)
{
    uint8_t *room = buffer_extend(out, 4 + key.size);
    if (room)
        store32(room, (uint32_t)key.size);
    if (room && key.size)
        memcpy(room + 4, key.data, key.size);
}

static inline void add_sized(struct buffer *out, manxflow_kind kind, struct span content)
{
    buffer_add_byte(out, kind);
    add_key(out, content);
}

/* Begins a sized value whose content is still to come. Returns a mark for end_sized. */
static inline size_t begin_sized(struct buffer *out, manxflow_kind kind)
{
    uint8_t *room = buffer_extend(out, SIZED_HEAD);
    if (room)
        *room = kind;
    return out->size;
}

static inline void end_sized(struct buffer *out, size_t mark)
{
    if (!out->status)
        store32(out->data + mark - 4, (uint32_t)(out->size - mark));
}

/* As end_sized, for a map whose keys may repeat. Of equal keys it keeps the last. */
void end_map(struct buffer *out, size_t mark);
/* Removes repeated keys from a map's items in place. Returns their end, or NULL for no memory. */
uint8_t *map_keep_last(uint8_t *items, uint8_t *end);

/* JSON. */
struct json_reader;
struct json_reader *json_reader_new(void);
/* Wipes what it has read, and frees it. */
void json_reader_free(struct json_reader *reader);
/* `text` must be followed by BUFFER_PADDING readable bytes. */
bool json_read(struct json_reader *reader, struct span text, struct buffer *out,
               manxflow_error *error);
bool json_write(manxflow_value value, struct buffer *out, manxflow_error *error);
void json_add_string(struct buffer *out, struct span text);

void base64_add(struct buffer *out, struct span data);
bool base64_read(struct span text, struct buffer *out, manxflow_error *error);

/* HTTP/1.1, as a client speaks it. */
bool http_write_request(const uint8_t *message, struct buffer *out, manxflow_error *error);
bool http_read_response(struct span response, struct buffer *out, manxflow_error *error);
/* The size of the response that `stream` starts with, or 0 if more must come. */
bool http_measure_response(struct span stream, size_t *size, manxflow_error *error);

__END_DECLS
