/* Reading messages, and changing one field. */
#include "message.h"

const uint8_t *value_read(const uint8_t *at, manxflow_value *value)
{
    *value = (manxflow_value){.kind = *at++};
    switch (value->kind) {
    case MANXFLOW_NULL:
        return at;
    case MANXFLOW_BOOL:
        value->integer = *at;
        return at + 1;
    case MANXFLOW_INT:
    case MANXFLOW_UINT:
    case MANXFLOW_REAL:
        memcpy(&value->natural, at, 8);
        return at + 8;
    default:
        value->size = load32(at);
        value->data = (const char *)at + 4;
        return at + 4 + value->size;
    }
}

/* Returns where the item's value starts. */
static const uint8_t *take_item(manxflow_value *items, manxflow_value *key, manxflow_value *item)
{
    if (items->kind < MANXFLOW_LIST || !items->size)
        return NULL;
    const uint8_t *at = (const uint8_t *)items->data;
    *key = (manxflow_value){0};
    if (items->kind == MANXFLOW_MAP) {
        *key = (manxflow_value){MANXFLOW_TEXT, .size = load32(at), .data = items->data + 4};
        at += 4 + key->size;
    }
    const char *end = (const char *)value_read(at, item);
    items->size -= (size_t)(end - items->data);
    items->data = end;
    return at;
}

bool manxflow_next(manxflow_value *items, manxflow_value *key, manxflow_value *item)
{
    manxflow_value unwanted;
    return take_item(items, key ? key : &unwanted, item);
}

static const uint8_t *child(const uint8_t *parent, struct span name)
{
    manxflow_value items, key, item, index = {0};
    value_read(parent, &items);
    if (items.kind == MANXFLOW_LIST && !(number_read(name, &index) && index.kind == MANXFLOW_INT))
        return NULL;
    const uint8_t *found = NULL;
    for (const uint8_t *at; (at = take_item(&items, &key, &item));) {
        if (index.kind && index.natural-- == 0)
            return at;
        if (key.kind && key.size == name.size && !memcmp(key.data, name.data, name.size))
            found = at;
    }
    return found;
}

static struct span take_name(const char **path)
{
    struct span name = {(const uint8_t *)*path, strcspn(*path, ".")};
    *path += name.size + ((*path)[name.size] == '.');
    return name;
}

const uint8_t *message_find(const uint8_t *message, const char *path)
{
    while (message && *path)
        message = child(message, take_name(&path));
    return message;
}

manxflow_value message_get(const uint8_t *message, const char *path)
{
    manxflow_value value = {0};
    const uint8_t *at = message_find(message, path);
    if (at)
        value_read(at, &value);
    return value;
}

manxflow_value manxflow_get(const manxflow_result *result, const char *path)
{
    return message_get(result->is_message ? result->data : NULL, path);
}

static bool take_sized(struct span *rest, struct span *content)
{
    if (rest->size < 4 || load32(rest->data) > rest->size - 4)
        return false;
    *content = (struct span){rest->data + 4, load32(rest->data)};
    *rest = span_after(*rest, 4 + content->size);
    return true;
}

static bool take_valid(struct span *rest, unsigned depth)
{
    if (!rest->size || *rest->data == MANXFLOW_ABSENT || *rest->data > MANXFLOW_MAP)
        return false;
    manxflow_kind kind = *rest->data;
    *rest = span_after(*rest, 1);
    if (kind < MANXFLOW_TEXT) {
        size_t size = kind == MANXFLOW_NULL ? 0 : kind == MANXFLOW_BOOL ? 1 : 8;
        if (size > rest->size)
            return false;
        *rest = span_after(*rest, size);
        return true;
    }
    struct span content, key;
    if (!take_sized(rest, &content) || (kind >= MANXFLOW_LIST && depth == MAX_DEPTH))
        return false;
    while (kind >= MANXFLOW_LIST && content.size) {
        if (kind == MANXFLOW_MAP && !(take_sized(&content, &key) && is_utf8(key)))
            return false;
        if (!take_valid(&content, depth + 1))
            return false;
    }
    return kind != MANXFLOW_TEXT || is_utf8(content);
}

bool message_is_valid(struct span message)
{
    return take_valid(&message, 0) && !message.size;
}

bool value_is_true(manxflow_value value)
{
    return value.kind == MANXFLOW_REAL ? value.real != 0 : value.natural != 0;
}

const char *kind_name(manxflow_kind kind)
{
    static const char *const names[] = {
        "absent",        "null", "a boolean", "a whole number", "a whole number",
        "a real number", "text", "bytes",     "a list",         "a map",
    };
    return names[kind];
}

void value_add(struct buffer *out, manxflow_value value)
{
    if (value.kind >= MANXFLOW_TEXT)
        add_sized(out, value.kind, value_span(value));
    else if (value.kind == MANXFLOW_UINT)
        add_uint(out, value.natural);
    else if (value.kind >= MANXFLOW_INT)
        add_number(out, value.kind, &value.natural);
    else if (value.kind == MANXFLOW_BOOL)
        add_bool(out, value.integer);
    else
        buffer_add_byte(out, MANXFLOW_NULL);
}

bool splice_begin(struct splice *splice, struct span message, const char *path, bool is_removal,
                  struct buffer *out, manxflow_error *error)
{
    const uint8_t *parent = NULL, *at = message.data;
    struct span name = {0};
    splice->message = message;
    splice->depth = 0;
    for (const char *rest = path; *rest; at = child(parent, name)) {
        if (!at || *at < MANXFLOW_LIST || splice->depth == MAX_DEPTH)
            return refuse(error, MANXFLOW_CORRUPT, "the message has no place for `%s`", path);
        parent = at;
        splice->parents[splice->depth++] = (uint32_t)(parent - message.data);
        name = take_name(&rest);
    }
    if (!at && *parent != MANXFLOW_MAP)
        return refuse(error, MANXFLOW_CORRUPT, "the list has no `%s`", path);
    manxflow_value value;
    splice->old = at;
    splice->resume = (size_t)(value_read(at ? at : parent, &value) - message.data);
    size_t kept = at ? (size_t)(at - message.data) : splice->resume;
    if (at && is_removal && *parent == MANXFLOW_MAP)
        kept -= 4 + name.size;
    buffer_add(out, message.data, kept);
    if (!at && !is_removal)
        add_key(out, name);
    return true;
}

void splice_end(const struct splice *splice, struct buffer *out)
{
    struct span rest = span_after(splice->message, splice->resume);
    buffer_add(out, rest.data, rest.size);
    uint32_t growth = (uint32_t)(out->size - splice->message.size);
    for (size_t i = 0; i < splice->depth && !out->trouble; i++) {
        uint8_t *size = out->data + splice->parents[i] + 1;
        store32(size, load32(size) + growth);
    }
}
