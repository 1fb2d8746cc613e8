/* Messages to protobuf. */
#include <float.h>
#include <math.h>

#include "protobuf.h"

struct writer {
    bool is_from_json;
    struct buffer *out;
    manxflow_error *error;
};

static size_t encode_varint(uint8_t bytes[10], uint64_t bits)
{
    size_t size = 0;
    for (; bits >= 0x80; bits >>= 7)
        bytes[size++] = (uint8_t)(bits | 0x80);
    bytes[size] = (uint8_t)bits;
    return size + 1;
}

static void add_bits(struct buffer *out, enum wire wire, uint64_t bits)
{
    uint8_t bytes[10];
    if (wire == WIRE_VARINT)
        buffer_add(out, bytes, encode_varint(bytes, bits));
    else
        buffer_add(out, &bits, wire == WIRE_64 ? 8 : 4);
}

static void add_tag(struct buffer *out, const struct pb_field *field, enum wire wire)
{
    add_bits(out, WIRE_VARINT, (uint64_t)field->number << 3 | wire);
}

/* Leaves one byte for the length, which is enough for most. */
static size_t begin_record(struct buffer *out, const struct pb_field *field)
{
    add_tag(out, field, WIRE_SIZED);
    buffer_add_byte(out, 0);
    return out->size;
}

static void end_record(struct buffer *out, size_t mark)
{
    uint8_t length[10];
    size_t size = out->size - mark, width = encode_varint(length, size);
    if (out->status || !buffer_extend(out, width - 1))
        return;
    if (width > 1)
        memmove(out->data + mark + width - 1, out->data + mark, size);
    memcpy(out->data + mark - 1, length, width);
}

static const struct pb_field *field_named(const struct pb_type *type, struct span name, size_t from)
{
    for (size_t i = 0; i < type->field_count; i++) {
        const struct pb_field *field = &type->fields[(from + i) % type->field_count];
        if (name.size && (spans_equal(field->name, name) || spans_equal(field->json_name, name)))
            return field;
    }
    return NULL;
}

static bool real_bits(enum pb_kind kind, manxflow_value value, uint64_t *bits)
{
    double real = value.kind == MANXFLOW_REAL  ? value.real
                  : value.kind == MANXFLOW_INT ? (double)value.integer
                                               : (double)value.natural;
    /* The shortest digits of FLT_MAX are a little above it. */
    if (kind == PB_FLOAT && isfinite(real) && fabs(real) > FLT_MAX * (1 + FLT_EPSILON / 4.0))
        return false;
    float narrow = (float)real;
    *bits = 0;
    if (kind == PB_FLOAT)
        memcpy(bits, &narrow, sizeof(narrow));
    else
        memcpy(bits, &real, sizeof(real));
    return true;
}

static bool integer_bits(enum pb_kind kind, manxflow_value value, uint64_t *bits)
{
    if (value.kind == MANXFLOW_REAL) {
        if (!(fabs(value.real) <= 0x1p53) || value.real != trunc(value.real))
            return false;
        value = (manxflow_value){MANXFLOW_INT, .integer = (int64_t)value.real};
    }
    bool is_negative = value.kind == MANXFLOW_INT && value.integer < 0;
    bool is_signed = value.kind == MANXFLOW_INT;
    *bits = value.natural;
    if (kind == PB_SINT32 || kind == PB_SINT64)
        *bits = value.natural << 1 ^ -(uint64_t)is_negative;
    switch (kind) {
    case PB_UINT64:
    case PB_FIXED64:
        return !is_negative;
    case PB_UINT32:
    case PB_FIXED32:
        return value.natural <= UINT32_MAX;
    case PB_INT64:
    case PB_SINT64:
    case PB_SFIXED64:
        return is_signed;
    default:
        return is_signed && value.integer >= INT32_MIN && value.integer <= INT32_MAX;
    }
}

static bool scalar_bits(const struct pb_field *field, manxflow_value value, uint64_t *bits)
{
    struct span text = value_span(value);
    bool is_text = value.kind == MANXFLOW_TEXT;
    if (field->kind == PB_BOOL) {
        *bits = is_text ? span_is(text, "true") : value.natural;
        return value.kind == MANXFLOW_BOOL || (is_text && (*bits || span_is(text, "false")));
    }
    const struct pb_field *enum_value =
        is_text && field->kind == PB_ENUM ? field_named(field->type, text, 0) : NULL;
    if (enum_value)
        value = (manxflow_value){MANXFLOW_INT, .integer = enum_value->number};
    else if (is_text)
        number_read(text, &value);
    if (value.kind < MANXFLOW_INT || value.kind > MANXFLOW_REAL)
        return false;
    return (field->kind <= PB_FLOAT ? real_bits : integer_bits)(field->kind, value, bits);
}

static bool type_mismatch(struct writer *writer, const struct pb_field *field, manxflow_value value)
{
    return refuse(writer->error, MANXFLOW_CORRUPT, "`%.*s` cannot hold its value, which is %s",
                  (int)field->name.size, field->name.data, kind_name(value.kind));
}

static bool add_fields(struct writer *writer, const struct pb_type *type, manxflow_value message,
                       unsigned depth);

static bool add_single(struct writer *writer, const struct pb_field *field, manxflow_value value,
                       bool is_required, unsigned depth)
{
    struct buffer *out = writer->out;
    enum wire wire = wire_of(field->kind);
    if (wire != WIRE_SIZED) {
        uint64_t bits;
        if (field->kind == PB_GROUP || !scalar_bits(field, value, &bits))
            return type_mismatch(writer, field, value);
        if (bits || is_required) {
            add_tag(out, field, wire);
            add_bits(out, wire, bits);
        }
        return true;
    }
    bool is_string = value.kind == MANXFLOW_TEXT || value.kind == MANXFLOW_BYTES;
    if (field->kind == PB_MESSAGE ? value.kind != MANXFLOW_MAP : !is_string)
        return type_mismatch(writer, field, value);
    if (field->kind == PB_STRING && value.kind == MANXFLOW_BYTES && !is_utf8(value_span(value)))
        return type_mismatch(writer, field, value);
    if (!value.size && !is_required)
        return true;
    if (field->kind == PB_STRING || (field->kind == PB_BYTES && !writer->is_from_json)) {
        add_tag(out, field, wire);
        add_bits(out, WIRE_VARINT, value.size);
        buffer_add(out, value.data, value.size);
        return true;
    }
    size_t mark = begin_record(out, field);
    if (field->kind == PB_BYTES && !base64_read(value_span(value), out, writer->error))
        return prefix_error(writer->error, "`%.*s`", (int)field->name.size, field->name.data);
    if (field->kind == PB_MESSAGE && !add_fields(writer, field->type, value, depth + 1))
        return false;
    end_record(out, mark);
    return true;
}

static bool add_repeated(struct writer *writer, const struct pb_field *field, manxflow_value items,
                         unsigned depth)
{
    bool is_map = pb_is_map(field);
    if (items.kind != (is_map ? MANXFLOW_MAP : MANXFLOW_LIST))
        return type_mismatch(writer, field, items);
    size_t packed = field->is_packed && items.size ? begin_record(writer->out, field) : 0;
    for (manxflow_value key, item; !writer->out->status && manxflow_next(&items, &key, &item);) {
        uint64_t bits;
        if (is_map) {
            size_t mark = begin_record(writer->out, field);
            if (!add_single(writer, &field->type->fields[0], key, true, depth) ||
                !add_single(writer, &field->type->fields[1], item, true, depth))
                return false;
            end_record(writer->out, mark);
        } else if (!field->is_packed) {
            if (!add_single(writer, field, item, true, depth))
                return false;
        } else if (scalar_bits(field, item, &bits)) {
            add_bits(writer->out, wire_of(field->kind), bits);
        } else {
            return type_mismatch(writer, field, item);
        }
    }
    if (packed)
        end_record(writer->out, packed);
    return true;
}

static bool has_key(manxflow_value map, struct span wanted)
{
    for (manxflow_value key, value; manxflow_next(&map, &key, &value);)
        if (spans_equal(value_span(key), wanted))
            return true;
    return false;
}

/*
 * Only JSON's mapping lets a field go by its JSON name, and then not by both. Otherwise a value
 * could pass a step under one name, and reach the wire as the field that the step meant.
 */
static bool accepts_json_name(struct writer *writer, const struct pb_field *field,
                              manxflow_value message)
{
    if (writer->is_from_json && !has_key(message, field->name))
        return true;
    return refuse(writer->error, MANXFLOW_CORRUPT,
                  writer->is_from_json ? "`%.*s` and `%.*s` are one field, which is given twice"
                                       : "`%.*s` must be `%.*s`; only `convert` takes JSON's names",
                  (int)field->json_name.size, field->json_name.data, (int)field->name.size,
                  field->name.data);
}

static bool add_fields(struct writer *writer, const struct pb_type *type, manxflow_value message,
                       unsigned depth)
{
    if (depth == MAX_DEPTH)
        return refuse(writer->error, MANXFLOW_TOO_LARGE, "it nests over %d deep", MAX_DEPTH);
    size_t likely = 0;
    for (manxflow_value rest = message, key, value; manxflow_next(&rest, &key, &value);) {
        const struct pb_field *field = field_named(type, value_span(key), likely);
        if (!field && value.kind == MANXFLOW_BYTES && span_is(value_span(key), UNKNOWN_FIELDS)) {
            buffer_add(writer->out, value.data, value.size);
            continue;
        }
        if (!field)
            return refuse(writer->error, MANXFLOW_CORRUPT, "%s has no field `%.*s`", type->name,
                          (int)min(key.size, MAX_NAME), key.data);
        if (!spans_equal(value_span(key), field->name) &&
            !accepts_json_name(writer, field, message))
            return false;
        likely = (size_t)(field - type->fields) + 1;
        if (value.kind != MANXFLOW_NULL &&
            !(field->is_repeated ? add_repeated(writer, field, value, depth)
                                 : add_single(writer, field, value, field->has_presence, depth)))
            return false;
    }
    return true;
}

bool protobuf_write(const struct pb_type *type, manxflow_value message, bool is_from_json,
                    struct buffer *out, manxflow_error *error)
{
    struct writer writer = {is_from_json, out, error};
    if (message.kind != MANXFLOW_MAP)
        return refuse(error, MANXFLOW_CORRUPT, "%s needs a map, not %s", type->name,
                      kind_name(message.kind));
    return add_fields(&writer, type, message, 0);
}
