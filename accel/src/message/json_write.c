/* Messages to JSON. */
#include <math.h>

#include "message.h"

void json_add_string(struct buffer *out, struct span text)
{
    buffer_add_byte(out, '"');
    size_t start = 0;
    for (size_t i = 0; i < text.size; i++) {
        uint8_t byte = text.data[i];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        buffer_add(out, text.data + start, i - start);
        start = i + 1;
        char escape[] = {'\\', byte == '\n' ? 'n' : byte == '\t' ? 't' : (char)byte};
        if (escape[1] >= ' ')
            buffer_add(out, escape, sizeof(escape));
        else
            buffer_print(out, "\\u%04x", byte);
    }
    if (start < text.size)
        buffer_add(out, text.data + start, text.size - start);
    buffer_add_byte(out, '"');
}

static void add_digits(struct buffer *out, uint64_t magnitude, bool is_negative)
{
    char digits[21], *first = digits + sizeof(digits);
    do
        *--first = (char)('0' + magnitude % 10);
    while (magnitude /= 10);
    if (is_negative)
        *--first = '-';
    buffer_add(out, first, (size_t)(digits + sizeof(digits) - first));
}

static bool add_real(struct buffer *out, double real, manxflow_error *error)
{
    if (!isfinite(real))
        return refuse(error, MANXFLOW_CORRUPT, "JSON has no way to write %g", real);
    char digits[33] = "";
    buffer_add(out, digits, format_real(real, false, digits));
    /* Without a point it would be read back as an integer, or refused as too large for one. */
    if (!strpbrk(digits, ".e"))
        buffer_add_text(out, ".0");
    return true;
}

static bool add_value(struct buffer *out, manxflow_value value, unsigned depth,
                      manxflow_error *error)
{
    switch (value.kind) {
    case MANXFLOW_ABSENT:
    case MANXFLOW_NULL:
        buffer_add_text(out, "null");
        return true;
    case MANXFLOW_BOOL:
        buffer_add_text(out, value.integer ? "true" : "false");
        return true;
    case MANXFLOW_INT:
        add_digits(out, value.integer < 0 ? -value.natural : value.natural, value.integer < 0);
        return true;
    case MANXFLOW_UINT:
        add_digits(out, value.natural, false);
        return true;
    case MANXFLOW_REAL:
        return add_real(out, value.real, error);
    case MANXFLOW_TEXT:
        json_add_string(out, value_span(value));
        return true;
    case MANXFLOW_BYTES:
        buffer_add_byte(out, '"');
        base64_add(out, value_span(value));
        buffer_add_byte(out, '"');
        return true;
    default:
        break;
    }
    if (depth == MAX_DEPTH)
        return refuse(error, MANXFLOW_TOO_LARGE, "the message nests over %d deep", MAX_DEPTH);
    bool is_map = value.kind == MANXFLOW_MAP;
    buffer_add_byte(out, is_map ? '{' : '[');
    for (manxflow_value key, item; !out->status && manxflow_next(&value, &key, &item);) {
        if (is_map) {
            json_add_string(out, value_span(key));
            buffer_add_byte(out, ':');
        }
        if (!add_value(out, item, depth + 1, error))
            return false;
        if (value.size)
            buffer_add_byte(out, ',');
    }
    buffer_add_byte(out, is_map ? '}' : ']');
    return true;
}

bool json_write(manxflow_value value, struct buffer *out, manxflow_error *error)
{
    return add_value(out, value, 0, error);
}
