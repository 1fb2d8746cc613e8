/* Protobuf, by descriptors that are read at run time. */
#pragma once

#include "path.h"

/* Where a message keeps the fields that its schema does not have. */
#define UNKNOWN_FIELDS "@unknown"

enum wire { WIRE_VARINT, WIRE_64, WIRE_SIZED, WIRE_32 = 5 };

/* The numbers of FieldDescriptorProto.Type. */
enum pb_kind {
    PB_DOUBLE = 1,
    PB_FLOAT,
    PB_INT64,
    PB_UINT64,
    PB_INT32,
    PB_FIXED64,
    PB_FIXED32,
    PB_BOOL,
    PB_STRING,
    PB_GROUP,
    PB_MESSAGE,
    PB_BYTES,
    PB_UINT32,
    PB_ENUM,
    PB_SFIXED32,
    PB_SFIXED64,
    PB_SINT32,
    PB_SINT64,
};

/* A message's field, or an enum's value. */
struct pb_field {
    struct span name, json_name, type_name;
    int32_t number;
    enum pb_kind kind;
    uint32_t oneof; /* From 1. */
    bool is_repeated, is_packed, has_presence;
    const struct pb_type *type;
};

/* A message or an enum. Its fields are in the order of their numbers. */
struct pb_type {
    char *name;
    struct pb_field *fields;
    size_t field_count;
    bool is_map_entry, is_enum;
    struct pb_type *next;
};

#define PB_NAME(text)                                                                              \
    {                                                                                              \
        (const uint8_t *)text, sizeof(text) - 1                                                    \
    }

static inline bool pb_is_map(const struct pb_field *field)
{
    return field->is_repeated && field->kind == PB_MESSAGE && field->type->is_map_entry;
}

struct schema {
    struct buffer source;
    struct pb_type *types;
};

/* `source` is what `protoc --include_imports -o` writes. The schema keeps it. */
bool schema_read(struct schema *schema, manxflow_error *error);
void schema_free(struct schema *schema);
const struct pb_type *schema_find(const struct schema *schema, struct span name);
const struct pb_field *pb_field_numbered(const struct pb_type *type, int32_t number);
/* manx.flow.Envelope, of envelope.proto. */
extern const struct pb_type pb_envelope;

/* With `is_for_json`, values take the forms of protobuf's JSON mapping. `work` is scratch. */
bool protobuf_read(const struct pb_type *type, struct span wire, bool is_for_json,
                   struct buffer *work, struct buffer *out, manxflow_error *error);
bool protobuf_write(const struct pb_type *type, manxflow_value message, bool is_from_json,
                    struct buffer *out, manxflow_error *error);

/* One field, as it is on the wire. */
struct record {
    int32_t number;
    enum wire wire;
    uint64_t bits;
    struct span content;
};

static inline enum wire wire_of(enum pb_kind kind)
{
    switch (kind) {
    case PB_DOUBLE:
    case PB_FIXED64:
    case PB_SFIXED64:
        return WIRE_64;
    case PB_FLOAT:
    case PB_FIXED32:
    case PB_SFIXED32:
        return WIRE_32;
    case PB_STRING:
    case PB_MESSAGE:
    case PB_BYTES:
        return WIRE_SIZED;
    default:
        return WIRE_VARINT;
    }
}

/* For every wire type but WIRE_SIZED. */
static inline bool take_bits(struct span *rest, enum wire wire, uint64_t *bits)
{
    *bits = 0;
    if (wire != WIRE_VARINT) {
        size_t size = wire == WIRE_64 ? 8 : 4;
        if ((wire != WIRE_64 && wire != WIRE_32) || rest->size < size)
            return false;
        memcpy(bits, rest->data, size);
        *rest = span_after(*rest, size);
        return true;
    }
    for (size_t i = 0; i < min(rest->size, 10); i++) {
        *bits |= (uint64_t)(rest->data[i] & 0x7f) << (7 * i);
        if (rest->data[i] < 0x80) {
            *rest = span_after(*rest, i + 1);
            return true;
        }
    }
    return false;
}

static inline bool take_record(struct span *rest, struct record *record)
{
    uint64_t tag;
    if (!take_bits(rest, WIRE_VARINT, &tag) || tag < 8 || tag > UINT32_MAX)
        return false;
    *record = (struct record){.number = (int32_t)(tag >> 3), .wire = (enum wire)(tag & 7)};
    if (record->wire != WIRE_SIZED)
        return take_bits(rest, record->wire, &record->bits);
    if (!take_bits(rest, WIRE_VARINT, &record->bits) || record->bits > rest->size)
        return false;
    record->content = (struct span){rest->data, record->bits};
    *rest = span_after(*rest, record->bits);
    return true;
}
