/*
 * Protobuf to messages. The wire may scatter and repeat a field, and a message has each once, so
 * a level's records are listed on a stack, ordered by field, and then added.
 */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "protobuf.h"

#define UNKNOWN UINT32_MAX

/* A record, by its place in the input. */
struct entry {
    uint32_t field; /* An index, or UNKNOWN. */
    uint32_t start;
};

struct reader {
    struct span wire;
    bool is_for_json;
    struct buffer *stack, *out;
    manxflow_error *error;
};

/* Entries from `first` up to `end`. The stack moves as it grows, so they are not pointers. */
struct run {
    size_t first, end;
};

static struct entry *entry_at(const struct reader *reader, size_t index)
{
    return (struct entry *)reader->stack->data + index;
}

static size_t stack_height(const struct reader *reader)
{
    return reader->stack->size / sizeof(struct entry);
}

static struct record record_at(const struct reader *reader, size_t index, struct span *whole)
{
    struct span from = span_after(reader->wire, entry_at(reader, index)->start), rest = from;
    struct record record = {0};
    take_record(&rest, &record);
    if (whole)
        *whole = (struct span){from.data, from.size - rest.size};
    return record;
}

static bool list_records(struct reader *reader, const struct pb_type *type, struct span rest)
{
    for (struct record record; rest.size;) {
        struct entry entry = {UNKNOWN, (uint32_t)(rest.data - reader->wire.data)};
        if (!take_record(&rest, &record))
            return refuse(reader->error, MANXFLOW_CORRUPT,
                          "it is not a whole %s: byte %u starts a truncated field, a group or "
                          "no field",
                          type->name, entry.start);
        const struct pb_field *field = pb_field_numbered(type, record.number);
        if (field && (record.wire == wire_of(field->kind) ||
                      (field->is_repeated && record.wire == WIRE_SIZED)))
            entry.field = (uint32_t)(field - type->fields);
        buffer_add(reader->stack, &entry, sizeof(entry));
    }
    return buffer_check(reader->stack, reader->error);
}

static int by_field(const void *one, const void *other)
{
    const struct entry *first = one, *second = other;
    if (first->field != second->field)
        return first->field < second->field ? -1 : 1;
    return first->start < second->start ? -1 : 1;
}

/* Lists a message's records by field. A nested message is the merger of the records in `parts`. */
static bool gather(struct reader *reader, const struct pb_type *type, const struct run *parts,
                   struct run *all)
{
    all->first = stack_height(reader);
    if (!parts && !list_records(reader, type, reader->wire))
        return false;
    for (size_t i = parts ? parts->first : 0; parts && i < parts->end; i++)
        if (!list_records(reader, type, record_at(reader, i, NULL).content))
            return false;
    all->end = stack_height(reader);
    for (size_t i = all->first + 1; i < all->end; i++) {
        if (entry_at(reader, i)->field < entry_at(reader, i - 1)->field) {
            qsort(entry_at(reader, all->first), all->end - all->first, sizeof(struct entry),
                  by_field);
            break;
        }
    }
    return true;
}

static struct run take_field(const struct reader *reader, struct run *rest, uint32_t field)
{
    struct run run = {rest->first, rest->first};
    while (run.end < rest->end && entry_at(reader, run.end)->field == field)
        run.end++;
    rest->first = run.end;
    return run;
}

static manxflow_value scalar(enum pb_kind kind, uint64_t bits)
{
    manxflow_value value = {MANXFLOW_INT, .natural = bits};
    float narrow;
    switch (kind) {
    case PB_DOUBLE:
        return (manxflow_value){MANXFLOW_REAL, .natural = bits};
    case PB_FLOAT:
        memcpy(&narrow, &bits, sizeof(narrow));
        return (manxflow_value){MANXFLOW_REAL, .real = narrow};
    case PB_BOOL:
        return (manxflow_value){MANXFLOW_BOOL, .integer = bits != 0};
    case PB_UINT64:
    case PB_FIXED64:
        return (manxflow_value){MANXFLOW_UINT, .natural = bits};
    case PB_UINT32:
    case PB_FIXED32:
        value.natural = (uint32_t)bits;
        return value;
    case PB_INT32:
    case PB_SFIXED32:
    case PB_ENUM:
        value.integer = (int32_t)bits;
        return value;
    case PB_SINT32:
        bits = (uint32_t)bits;
        __attribute__((fallthrough));
    case PB_SINT64:
        value.natural = bits >> 1 ^ -(bits & 1);
        return value;
    default:
        return value;
    }
}

static struct span format_integer(manxflow_value value, char digits[32])
{
    if (value.kind == MANXFLOW_BOOL)
        return span_of(value.integer ? "true" : "false");
    snprintf(digits, 32, value.kind == MANXFLOW_INT ? "%" PRId64 : "%" PRIu64, value.natural);
    return span_of(digits);
}

static void add_scalar(struct reader *reader, const struct pb_field *field, uint64_t bits)
{
    manxflow_value value = scalar(field->kind, bits);
    enum pb_kind kind = field->kind;
    bool is_wide = kind == PB_INT64 || kind == PB_UINT64 || kind == PB_SINT64 ||
                   kind == PB_FIXED64 || kind == PB_SFIXED64;
    const struct pb_field *enum_value =
        kind == PB_ENUM ? pb_field_numbered(field->type, (int32_t)bits) : NULL;
    struct span text = enum_value ? enum_value->name : (struct span){0};
    char digits[32];
    if (reader->is_for_json && is_wide) {
        text = format_integer(value, digits);
    } else if (reader->is_for_json && value.kind == MANXFLOW_REAL && !isfinite(value.real)) {
        text = span_of(isnan(value.real) ? "NaN" : value.real > 0 ? "Infinity" : "-Infinity");
    } else if (reader->is_for_json && kind == PB_FLOAT && value.real != trunc(value.real)) {
        number_read((struct span){(uint8_t *)digits, format_real(value.real, true, digits)},
                    &value);
    }
    if (text.data)
        add_sized(reader->out, MANXFLOW_TEXT, text);
    else
        value_add(reader->out, value);
}

static bool add_message(struct reader *reader, const struct pb_type *type, const struct run *parts,
                        unsigned depth);

/* A field with one value: the last, or the default if there are no records. */
static bool add_single(struct reader *reader, const struct pb_field *field, struct run run,
                       unsigned depth)
{
    if (field->kind == PB_MESSAGE)
        return add_message(reader, field->type, &run, depth);
    struct record record = {0};
    if (run.first < run.end)
        record = record_at(reader, run.end - 1, NULL);
    if (field->kind == PB_STRING && !is_utf8(record.content))
        return refuse(reader->error, MANXFLOW_CORRUPT, "`%.*s` is not UTF-8", (int)field->name.size,
                      field->name.data);
    if (wire_of(field->kind) == WIRE_SIZED)
        add_sized(reader->out, field->kind == PB_STRING ? MANXFLOW_TEXT : MANXFLOW_BYTES,
                  record.content);
    else
        add_scalar(reader, field, record.bits);
    return true;
}

static bool add_map_entry(struct reader *reader, const struct pb_type *type, struct run part,
                          unsigned depth)
{
    struct run rest;
    if (!gather(reader, type, &part, &rest))
        return false;
    size_t height = rest.first;
    struct run keys = take_field(reader, &rest, 0), values = take_field(reader, &rest, 1);
    struct record key = {0};
    if (keys.first < keys.end)
        key = record_at(reader, keys.end - 1, NULL);
    char digits[32];
    if (type->fields[0].kind != PB_STRING)
        key.content = format_integer(scalar(type->fields[0].kind, key.bits), digits);
    if (!is_utf8(key.content))
        return refuse(reader->error, MANXFLOW_CORRUPT, "a key of %s is not UTF-8", type->name);
    add_key(reader->out, key.content);
    bool is_added = add_single(reader, &type->fields[1], values, depth);
    reader->stack->size = height * sizeof(struct entry);
    return is_added;
}

static bool add_repeated(struct reader *reader, const struct pb_field *field, struct run run,
                         unsigned depth)
{
    bool is_map = pb_is_map(field);
    size_t mark = begin_sized(reader->out, is_map ? MANXFLOW_MAP : MANXFLOW_LIST);
    enum wire wire = wire_of(field->kind);
    for (size_t i = run.first; i < run.end && !reader->out->status; i++) {
        struct record record = record_at(reader, i, NULL);
        struct run one = {i, i + 1};
        if (record.wire == wire && !(is_map ? add_map_entry(reader, field->type, one, depth + 1)
                                            : add_single(reader, field, one, depth + 1)))
            return false;
        for (uint64_t bits; record.wire != wire && record.content.size;) {
            if (!take_bits(&record.content, wire, &bits))
                return refuse(reader->error, MANXFLOW_CORRUPT, "`%.*s` is truncated",
                              (int)field->name.size, field->name.data);
            add_scalar(reader, field, bits);
        }
    }
    (is_map ? end_map : end_sized)(reader->out, mark);
    return true;
}

/* Setting a member of a oneof clears the others, so only records after all of theirs count. */
static void drop_cleared(const struct reader *reader, const struct pb_type *type, struct run all,
                         struct run *run)
{
    uint32_t own = entry_at(reader, run->first)->field;
    for (size_t i = all.first; i < all.end; i++) {
        const struct entry *other = entry_at(reader, i);
        if (other->field == own || other->field == UNKNOWN ||
            type->fields[other->field].oneof != type->fields[own].oneof)
            continue;
        while (run->first < run->end && entry_at(reader, run->first)->start < other->start)
            run->first++;
    }
}

static void add_unknown(struct reader *reader, struct run run)
{
    add_key(reader->out, span_of(UNKNOWN_FIELDS));
    size_t mark = begin_sized(reader->out, MANXFLOW_BYTES);
    for (struct span whole; run.first < run.end; run.first++) {
        record_at(reader, run.first, &whole);
        buffer_add(reader->out, whole.data, whole.size);
    }
    end_sized(reader->out, mark);
}

static bool add_message(struct reader *reader, const struct pb_type *type, const struct run *parts,
                        unsigned depth)
{
    /* One level is kept in reserve, for this message's repeated fields. */
    if (depth >= MAX_DEPTH - 1)
        return refuse(reader->error, MANXFLOW_TOO_LARGE, "it nests over %d deep", MAX_DEPTH - 1);
    struct run all;
    if (!gather(reader, type, parts, &all))
        return false;
    size_t mark = begin_sized(reader->out, MANXFLOW_MAP);
    for (struct run rest = all; rest.first < rest.end && !reader->out->status;) {
        uint32_t index = entry_at(reader, rest.first)->field;
        struct run run = take_field(reader, &rest, index);
        if (index == UNKNOWN) {
            if (!reader->is_for_json)
                add_unknown(reader, run);
            break;
        }
        const struct pb_field *field = &type->fields[index];
        if (field->oneof)
            drop_cleared(reader, type, all, &run);
        if (run.first == run.end)
            continue;
        add_key(reader->out, reader->is_for_json ? field->json_name : field->name);
        if (!(field->is_repeated ? add_repeated : add_single)(reader, field, run, depth + 1))
            return false;
    }
    end_sized(reader->out, mark);
    reader->stack->size = all.first * sizeof(struct entry);
    return true;
}

bool protobuf_read(const struct pb_type *type, struct span wire, bool is_for_json,
                   struct buffer *work, struct buffer *out, manxflow_error *error)
{
    /* A record has two bytes at the least. */
    buffer_reset(work, wire.size / 2 * sizeof(struct entry));
    struct reader reader = {wire, is_for_json, work, out, error};
    return add_message(&reader, type, NULL, 0);
}
