/* HTTP/1.1 requests from messages, and messages from responses (RFC 9112). */
#include <strings.h>

#include "path.h"

#define MAX_HEAD_BYTES 65536
#define MAX_BODY_BYTES INT32_MAX

static bool is_named(struct span name, const char *wanted)
{
    return name.size == strlen(wanted) && !strncasecmp((const char *)name.data, wanted, name.size);
}

/* Adds text, or `fallback` if it is absent. Refuses control characters and those in `forbidden`. */
static bool add_part(struct buffer *out, const char *what, manxflow_value part,
                     const char *fallback, const char *forbidden, manxflow_error *error)
{
    if (!part.kind && fallback)
        part = (manxflow_value){MANXFLOW_TEXT, .size = strlen(fallback), .data = fallback};
    if (part.kind != MANXFLOW_TEXT)
        return refuse(error, MANXFLOW_CORRUPT, "%s must be text, and is %s", what,
                      kind_name(part.kind));
    bool is_plain = part.size || !*forbidden;
    for (size_t i = 0; i < part.size; i++)
        is_plain &= (uint8_t)part.data[i] >= ' ' && !strchr(forbidden, part.data[i]);
    buffer_add(out, part.data, part.size);
    return is_plain || refuse(error, MANXFLOW_CORRUPT, "HTTP cannot carry %s as it is", what);
}

static uint8_t lower(uint8_t byte)
{
    return byte >= 'A' && byte <= 'Z' ? byte | 0x20 : byte;
}

static void add_lower_key(struct buffer *out, struct span name)
{
    add_key(out, name);
    for (size_t i = out->size - name.size; !out->status && i < out->size; i++)
        out->data[i] = lower(out->data[i]);
}

/* Refuses names that differ only in case: a server would merge them, though a step saw only one. */
static bool differ_beyond_case(manxflow_value headers, manxflow_error *error)
{
    if (!headers.size)
        return true;
    struct buffer names = {.limit = SIZE_MAX};
    size_t mark = begin_sized(&names, MANXFLOW_MAP);
    for (manxflow_value name, value; manxflow_next(&headers, &name, &value);) {
        add_lower_key(&names, value_span(name));
        buffer_add_byte(&names, MANXFLOW_NULL);
    }
    size_t size = names.size;
    end_map(&names, mark);
    bool differ = buffer_check(&names, error) &&
                  (names.size == size ||
                   refuse(error, MANXFLOW_CORRUPT, "`headers` has names that differ only in case"));
    buffer_free(&names);
    return differ;
}

static bool add_headers(struct buffer *out, manxflow_value headers, manxflow_error *error)
{
    if (headers.kind && headers.kind != MANXFLOW_MAP)
        return refuse(error, MANXFLOW_CORRUPT, "`headers` must be a map");
    if (!differ_beyond_case(headers, error))
        return false;
    for (manxflow_value name, value; manxflow_next(&headers, &name, &value);) {
        if (is_named(value_span(name), "content-length") ||
            is_named(value_span(name), "transfer-encoding") || is_named(value_span(name), "host"))
            return refuse(error, MANXFLOW_CORRUPT, "`headers` cannot set the length or the host");
        buffer_add_text(out, "\r\n");
        if (!add_part(out, "a header's name", name, NULL, " :", error))
            return false;
        buffer_add_text(out, ": ");
        if (!add_part(out, "a header's value", value, NULL, "", error))
            return false;
    }
    return true;
}

bool http_write_request(const uint8_t *message, struct buffer *out, manxflow_error *error)
{
    manxflow_value body = message_get(message, "body"), method = message_get(message, "method");
    if (body.kind && body.kind != MANXFLOW_TEXT && body.kind != MANXFLOW_BYTES)
        return refuse(error, MANXFLOW_CORRUPT, "`body` is %s, not bytes", kind_name(body.kind));
    if (method.kind == MANXFLOW_TEXT && span_is(value_span(method), "HEAD"))
        return refuse(error, MANXFLOW_CORRUPT, "the end of a reply to HEAD could not be found");
    if (!add_part(out, "`method`", method, body.kind ? "POST" : "GET", " ", error))
        return false;
    buffer_add_byte(out, ' ');
    if (!add_part(out, "`path`", message_get(message, "path"), "/", " ", error))
        return false;
    buffer_add_text(out, " HTTP/1.1\r\nHost: ");
    if (!add_part(out, "`host`", message_get(message, "host"), "localhost", " ", error) ||
        !add_headers(out, message_get(message, "headers"), error))
        return false;
    if (value_is_true(message_get(message, "compressed")))
        buffer_add_text(out, "\r\nContent-Encoding: gzip");
    buffer_print(out, "\r\nAccept-Encoding: gzip\r\nContent-Length: %zu\r\n\r\n", body.size);
    buffer_add(out, body.data, body.size);
    return true;
}

enum progress { COMPLETE, PARTIAL, MALFORMED };

struct head {
    unsigned status;
    struct span headers;
    bool is_chunked, has_length, is_gzip;
    uint64_t length;
};

static enum progress take_line(struct span *rest, struct span *line)
{
    size_t reach = min(rest->size, MAX_HEAD_BYTES);
    const uint8_t *end = reach ? memchr(rest->data, '\n', reach) : NULL;
    if (!end)
        return reach == MAX_HEAD_BYTES ? MALFORMED : PARTIAL;
    *line = (struct span){rest->data, (size_t)(end - rest->data)};
    *rest = span_after(*rest, line->size + 1);
    line->size -= line->size && end[-1] == '\r';
    return COMPLETE;
}

static bool split_header(struct span line, struct span *name, struct span *value)
{
    const uint8_t *colon = memchr(line.data, ':', line.size);
    if (!colon)
        return false;
    *name = (struct span){line.data, (size_t)(colon - line.data)};
    *value = span_after(line, name->size + 1);
    while (value->size && (*value->data == ' ' || *value->data == '\t'))
        *value = span_after(*value, 1);
    while (value->size && value->data[value->size - 1] <= ' ')
        value->size--;
    /* A name with a blank would escape a step that tests for it, yet a later reader may trim it. */
    return name->size && is_utf8(*name) && !memchr(name->data, ' ', name->size) &&
           !memchr(name->data, '\t', name->size);
}

/* Returns how many digits it read, or 0. */
static size_t read_digits(struct span text, unsigned base, uint64_t *number)
{
    static const char digits[] = "0123456789abcdef";
    size_t count = 0;
    for (*number = 0; count < text.size && text.data[count] >= '0'; count++) {
        const char *digit = memchr(digits, text.data[count] | 0x20, base);
        if (!digit)
            break;
        if ((*number = *number * base + (uint64_t)(digit - digits)) > MAX_BODY_BYTES)
            return 0;
    }
    return count;
}

static bool note_header(struct head *head, struct span line)
{
    struct span name, value;
    if (!split_header(line, &name, &value))
        return false;
    if (is_named(name, "content-encoding"))
        head->is_gzip = is_named(value, "gzip") || is_named(value, "x-gzip");
    if (is_named(name, "transfer-encoding"))
        return head->is_chunked = is_named(value, "chunked");
    if (!is_named(name, "content-length"))
        return true;
    uint64_t length = 0;
    bool is_valid = value.size && read_digits(value, 10, &length) == value.size &&
                    (!head->has_length || head->length == length);
    head->has_length = true;
    head->length = length;
    return is_valid;
}

/* Interim responses are passed over. */
static enum progress take_head(struct span *rest, struct head *head)
{
    const uint8_t *start = rest->data;
    do {
        struct span line;
        uint64_t status;
        enum progress progress = take_line(rest, &line);
        if (progress)
            return progress;
        if (line.size < 12 || memcmp(line.data, "HTTP/1.", 7) ||
            read_digits(span_after(line, 9), 10, &status) != 3)
            return MALFORMED;
        *head = (struct head){.status = (unsigned)status, .headers = *rest};
        while (!(progress = take_line(rest, &line)) && rest->data - start <= MAX_HEAD_BYTES) {
            if (!line.size)
                break;
            if (!note_header(head, line))
                return MALFORMED;
        }
        if (progress || rest->data - start > MAX_HEAD_BYTES)
            return progress ? progress : MALFORMED;
    } while (head->status < 200);
    return COMPLETE;
}

static enum progress take_bytes(struct span *rest, size_t size, struct buffer *out)
{
    if (size > rest->size)
        return PARTIAL;
    if (out)
        buffer_add(out, rest->data, size);
    *rest = span_after(*rest, size);
    return COMPLETE;
}

static enum progress take_body(struct span *rest, const struct head *head, struct buffer *out)
{
    if (head->status == 204 || head->status == 304)
        return COMPLETE;
    if (!head->is_chunked)
        return head->has_length ? take_bytes(rest, head->length, out) : MALFORMED;
    struct span line;
    enum progress progress;
    uint64_t size;
    while (!(progress = take_line(rest, &line))) {
        if (!read_digits(line, 16, &size))
            return MALFORMED;
        if (!size)
            break;
        if ((progress = take_bytes(rest, size, out)) || (progress = take_line(rest, &line)))
            return progress;
        if (line.size)
            return MALFORMED;
    }
    /* The trailers. */
    while (!progress && line.size)
        progress = take_line(rest, &line);
    return progress;
}

static bool malformed(manxflow_error *error)
{
    return refuse(error, MANXFLOW_CORRUPT,
                  "it is not an HTTP/1.1 response with a Content-Length or with chunks");
}

bool http_measure_response(struct span stream, size_t *size, manxflow_error *error)
{
    struct head head;
    struct span rest = stream;
    enum progress progress = take_head(&rest, &head);
    if (!progress)
        progress = take_body(&rest, &head, NULL);
    *size = progress ? 0 : stream.size - rest.size;
    return progress != MALFORMED || malformed(error);
}

struct header {
    struct span name, value;
};

static int compare_names(struct span one, struct span other)
{
    for (size_t i = 0; i < min(one.size, other.size); i++)
        if (lower(one.data[i]) != lower(other.data[i]))
            return lower(one.data[i]) - lower(other.data[i]);
    return (one.size > other.size) - (one.size < other.size);
}

static int by_name_and_place(const void *one, const void *other)
{
    const struct header *first = one, *second = other;
    return compare_names(first->name, second->name)
               ?: (first->name.data > second->name.data) - (first->name.data < second->name.data);
}

/*
 * Adds the first header, with the values of all that have its name, and returns how many those are.
 * RFC 9110 joins them with commas, except for cookies, whose dates have commas.
 */
static size_t add_joined(struct buffer *out, const struct header *headers, size_t count)
{
    const char *separator = is_named(headers->name, "set-cookie") ? "\n" : ", ";
    add_lower_key(out, headers->name);
    size_t mark = begin_sized(out, MANXFLOW_TEXT), joined = 0;
    for (; joined < count && !compare_names(headers[joined].name, headers->name); joined++) {
        buffer_add_text(out, joined ? separator : "");
        buffer_add(out, headers[joined].value.data, headers[joined].value.size);
    }
    if (!out->status && !is_utf8(span_after(buffer_span(out), mark)))
        out->data[mark - SIZED_HEAD] = MANXFLOW_BYTES;
    end_sized(out, mark);
    return joined;
}

static void add_header_map(struct buffer *out, struct span lines)
{
    struct buffer list = {.limit = SIZE_MAX};
    struct header header;
    for (struct span line;
         !take_line(&lines, &line) && split_header(line, &header.name, &header.value);)
        buffer_add(&list, &header, sizeof(header));
    struct header *headers = (struct header *)list.data;
    size_t count = list.size / sizeof(header);
    if (count)
        qsort(headers, count, sizeof(header), by_name_and_place);
    size_t map = begin_sized(out, MANXFLOW_MAP);
    for (size_t i = 0; i < count;)
        i += add_joined(out, headers + i, count - i);
    end_sized(out, map);
    out->status = out->status ?: list.status;
    buffer_free(&list);
}

bool http_read_response(struct span response, struct buffer *out, manxflow_error *error)
{
    struct head head;
    enum progress progress = take_head(&response, &head);
    if (!progress) {
        size_t map = begin_sized(out, MANXFLOW_MAP);
        add_key(out, span_of("status"));
        add_int(out, head.status);
        add_key(out, span_of("headers"));
        add_header_map(out, head.headers);
        add_key(out, span_of("body"));
        size_t body = begin_sized(out, MANXFLOW_BYTES);
        progress = take_body(&response, &head, out);
        end_sized(out, body);
        bool is_compressed = head.is_gzip && out->size > body;
        add_key(out, span_of("compressed"));
        add_bool(out, is_compressed);
        end_sized(out, map);
    }
    if (progress == PARTIAL)
        return refuse(error, MANXFLOW_CORRUPT, "the HTTP response is truncated");
    return (!progress && !response.size) || malformed(error);
}
