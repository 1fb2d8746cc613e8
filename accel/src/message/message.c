/* Reading and checking a message's values. */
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

bool manxflow_next(manxflow_value *items, manxflow_value *key, manxflow_value *item)
{
    if (items->kind < MANXFLOW_LIST || !items->size)
        return false;
    const uint8_t *at = (const uint8_t *)items->data;
    bool is_map = items->kind == MANXFLOW_MAP;
    if (key)
        *key = is_map ? (manxflow_value){MANXFLOW_TEXT, .size = load32(at), .data = items->data + 4}
                      : (manxflow_value){0};
    const char *end = (const char *)value_read(item_value(at, is_map), item);
    items->size -= (size_t)(end - items->data);
    items->data = end;
    return true;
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
