/* Reads a FileDescriptorSet. The numbers here are those of descriptor.proto. */
#include <stdio.h>

#include "protobuf.h"

enum { SET_FILE = 1 };
enum { FILE_PACKAGE = 2, FILE_MESSAGE = 4, FILE_ENUM = 5, FILE_SYNTAX = 12 };
enum { TYPE_NAME = 1, TYPE_FIELD, TYPE_MESSAGE, TYPE_ENUM, TYPE_OPTIONS = 7 };
enum { FIELD_NAME = 1, FIELD_NUMBER = 3, FIELD_LABEL, FIELD_KIND, FIELD_TYPE_NAME };
enum { FIELD_OPTIONS = 8, FIELD_ONEOF, FIELD_JSON_NAME };
enum { VALUE_NUMBER = 2, OPTION_PACKED = 2, OPTION_MAP_ENTRY = 7, LABEL_REPEATED = 3 };

#define MAX_TYPES 10000
#define MAX_TYPE_NAME 1024
#define ENVELOPE_FIELD(at, text, pb_kind)                                                          \
    {                                                                                              \
        .name = PB_NAME(text), .json_name = PB_NAME(text), .number = at, .kind = pb_kind           \
    }

static struct pb_field envelope_fields[] = {
    ENVELOPE_FIELD(1, "body", PB_BYTES), ENVELOPE_FIELD(2, "compressed", PB_BOOL),
    ENVELOPE_FIELD(3, "op", PB_STRING),  ENVELOPE_FIELD(4, "key", PB_STRING),
    ENVELOPE_FIELD(5, "found", PB_BOOL), ENVELOPE_FIELD(6, "error", PB_STRING),
};

const struct pb_type pb_envelope = {
    .name = "manx.flow.Envelope", .fields = envelope_fields, .field_count = COUNT(envelope_fields)};

struct reading {
    struct schema *schema;
    bool is_proto3;
    size_t types;
};

/* The message's last field with this number, or a record numbered 0 if there is none. */
static struct record last(struct span message, int32_t number)
{
    struct record found = {.content = span_of("")};
    for (struct record record; take_record(&message, &record);)
        if (record.number == number)
            found = record;
    if (!found.content.data)
        found.content = span_of("");
    return found;
}

static bool read_field(struct pb_field *field, struct span source, bool is_proto3)
{
    struct record oneof = last(source, FIELD_ONEOF), json_name = last(source, FIELD_JSON_NAME);
    struct record packed = last(last(source, FIELD_OPTIONS).content, OPTION_PACKED);
    uint64_t kind = last(source, FIELD_KIND).bits, number = last(source, FIELD_NUMBER).bits;
    if (kind < PB_DOUBLE || kind > PB_SINT64 || !number || number >= 1 << 29)
        return false;
    field->kind = (enum pb_kind)kind;
    field->number = (int32_t)number;
    field->json_name = json_name.number ? json_name.content : field->name;
    field->type_name = last(source, FIELD_TYPE_NAME).content;
    field->oneof = oneof.number ? (uint32_t)oneof.bits + 1 : 0;
    field->is_repeated = last(source, FIELD_LABEL).bits == LABEL_REPEATED;
    field->is_packed = field->is_repeated && wire_of(field->kind) != WIRE_SIZED &&
                       (packed.number ? packed.bits != 0 : is_proto3);
    field->has_presence = !is_proto3 || oneof.number || kind == PB_MESSAGE;
    return is_utf8(field->json_name);
}

static int by_number(const void *one, const void *other)
{
    int32_t first = ((const struct pb_field *)one)->number;
    int32_t second = ((const struct pb_field *)other)->number;
    return (first > second) - (first < second);
}

static bool read_type(struct reading *reading, struct span source, struct span scope, bool is_enum,
                      unsigned depth)
{
    struct pb_type *type = calloc(1, sizeof(*type));
    if (!type)
        return false;
    type->next = reading->schema->types;
    reading->schema->types = type;
    struct span name = last(source, TYPE_NAME).content, rest = source;
    size_t fields = 1;
    for (struct record record; take_record(&rest, &record);)
        fields += record.number == TYPE_FIELD;
    if (rest.size || depth > MAX_DEPTH || ++reading->types > MAX_TYPES ||
        scope.size + name.size > MAX_TYPE_NAME)
        return false;
    type->fields = calloc(fields, sizeof(*type->fields));
    type->name = malloc(scope.size + name.size + 2);
    if (!type->fields || !type->name)
        return false;
    sprintf(type->name, "%.*s%s%.*s", (int)scope.size, scope.data, scope.size ? "." : "",
            (int)name.size, name.data);
    type->is_enum = is_enum;
    type->is_map_entry =
        !is_enum && last(last(source, TYPE_OPTIONS).content, OPTION_MAP_ENTRY).bits;

    for (struct record record; take_record(&source, &record);) {
        if (record.number == TYPE_FIELD) {
            struct pb_field *field = &type->fields[type->field_count++];
            field->name = last(record.content, FIELD_NAME).content;
            field->number = (int32_t)last(record.content, VALUE_NUMBER).bits;
            if (!is_utf8(field->name) ||
                !(is_enum || read_field(field, record.content, reading->is_proto3)))
                return false;
        } else if (!is_enum && (record.number == TYPE_MESSAGE || record.number == TYPE_ENUM) &&
                   !read_type(reading, record.content, span_of(type->name),
                              record.number == TYPE_ENUM, depth + 1)) {
            return false;
        }
    }
    qsort(type->fields, type->field_count, sizeof(*type->fields), by_number);
    return true;
}

static bool read_file(struct reading *reading, struct span file)
{
    struct span package = last(file, FILE_PACKAGE).content;
    reading->is_proto3 = span_is(last(file, FILE_SYNTAX).content, "proto3");
    for (struct record record; take_record(&file, &record);)
        if ((record.number == FILE_MESSAGE || record.number == FILE_ENUM) &&
            !read_type(reading, record.content, package, record.number == FILE_ENUM, 0))
            return false;
    return !file.size;
}

static bool is_valid_map_entry(const struct pb_type *entry)
{
    const struct pb_field *key = &entry->fields[0], *value = &entry->fields[1];
    return entry->field_count == 2 && key->number == 1 && value->number == 2 && !key->is_repeated &&
           !value->is_repeated && key->kind > PB_FLOAT && key->kind != PB_MESSAGE &&
           key->kind != PB_BYTES && key->kind != PB_ENUM;
}

static bool link_type(const struct schema *schema, struct pb_type *type, manxflow_error *error)
{
    if (type->is_map_entry && !is_valid_map_entry(type))
        return refuse(error, MANXFLOW_INVALID, "%s is not a map's entry", type->name);
    for (size_t i = 0; !type->is_enum && i < type->field_count; i++) {
        struct pb_field *field = &type->fields[i];
        if (field->kind != PB_MESSAGE && field->kind != PB_ENUM)
            continue;
        field->type = schema_find(schema, field->type_name);
        if (!field->type || field->type->is_enum != (field->kind == PB_ENUM))
            return refuse(error, MANXFLOW_INVALID, "it lacks %.*s; give protoc --include_imports",
                          (int)field->type_name.size, field->type_name.data);
    }
    return true;
}

bool schema_read(struct schema *schema, manxflow_error *error)
{
    struct reading reading = {.schema = schema};
    struct span rest = buffer_span(&schema->source);
    bool is_valid = true;
    for (struct record record; is_valid && rest.size;)
        is_valid = take_record(&rest, &record) && record.number == SET_FILE &&
                   read_file(&reading, record.content);
    if (!is_valid || !schema->types)
        return refuse(error, MANXFLOW_INVALID,
                      "it is not a descriptor set of up to %d types, as from "
                      "`protoc --include_imports -o FILE`",
                      MAX_TYPES);
    for (struct pb_type *type = schema->types; type; type = type->next)
        if (!link_type(schema, type, error))
            return false;
    return true;
}

void schema_free(struct schema *schema)
{
    for (struct pb_type *type; (type = schema->types); free(type)) {
        schema->types = type->next;
        free(type->name);
        free(type->fields);
    }
    buffer_free(&schema->source);
}

const struct pb_type *schema_find(const struct schema *schema, struct span name)
{
    if (name.size && *name.data == '.')
        name = span_after(name, 1);
    const struct pb_type *type = schema->types;
    while (type && !span_is(name, type->name))
        type = type->next;
    return type;
}

const struct pb_field *pb_field_numbered(const struct pb_type *type, int32_t number)
{
    /* Fields are mostly numbered from 1 with no gaps. */
    size_t guess = (size_t)number - 1;
    if (guess < type->field_count && type->fields[guess].number == number)
        return &type->fields[guess];
    struct pb_field wanted = {.number = number};
    return bsearch(&wanted, type->fields, type->field_count, sizeof(wanted), by_number);
}
