/* Reads a trace file into a draft. */
#include "trace.h"

#define FILE_VERSION "1"

static struct span take_line(struct span *rest)
{
    struct span line = {rest->data, 0};
    while (line.size < rest->size && line.data[line.size] != '\n' && line.data[line.size] != '\r')
        line.size++;
    *rest = span_after(*rest, line.size);
    bool is_crlf = rest->size >= 2 && !memcmp(rest->data, "\r\n", 2);
    *rest = span_after(*rest, min(rest->size, 1 + is_crlf));
    return line;
}

static bool split(struct span line, char *copy, const char **words, manxflow_error *error)
{
    /* Files that were joined have a byte-order mark each. */
    if (line.size >= 3 && !memcmp(line.data, "\xef\xbb\xbf", 3))
        line = span_after(line, 3);
    if (line.size > MAX_LINE_BYTES)
        return refuse(error, MANXFLOW_INVALID, "a line has at most %d bytes", MAX_LINE_BYTES);
    if (memchr(line.data, 0, line.size))
        return refuse(error, MANXFLOW_INVALID, "it is not UTF-8 text; save it as UTF-8");
    *(char *)mempcpy(copy, line.data, line.size) = '\0';
    return words_split(copy, words, error);
}

static bool begin_unnamed(struct draft *draft, manxflow_error *error)
{
    const char *base = strrchr(draft->file, '/');
    base = base ? base + 1 : draft->file;
    size_t size = strcspn(base + 1, ".") + 1;
    return draft_begin_trace(draft, strndupa(base, min(size, MAX_NAME)), error);
}

/* This adds the line's number to its own errors. Those of draft_add_step already have it. */
static bool read_line(struct draft *draft, struct span line, size_t number, manxflow_error *error)
{
    char copy[MAX_LINE_BYTES + 1];
    const char *words[MAX_WORDS + 1];
    if (split(line, copy, words, error)) {
        if (!*words)
            return true;
        bool is_version = !strcmp(*words, "version"), is_trace = !strcmp(*words, "trace");
        if (!is_version && !is_trace)
            return (draft->last || begin_unnamed(draft, error)) &&
                   draft_add_step(draft, words, number, error);
        if (is_trace && draft->last && !draft_end_trace(draft, error))
            return false;
        if (!words[1] || words[2])
            refuse(error, MANXFLOW_INVALID, "`%s` takes one word", *words);
        else if (is_version && strcmp(words[1], FILE_VERSION))
            refuse(error, MANXFLOW_INVALID,
                   "this release reads version " FILE_VERSION " of trace files, not %s", words[1]);
        else if (is_version || draft_begin_trace(draft, words[1], error))
            return true;
    }
    return prefix_error(error, "%s:%zu", draft->file, number);
}

bool draft_read_file(struct draft *draft, struct span text, manxflow_error *error)
{
    for (size_t number = 1; text.size; number++)
        if (!read_line(draft, take_line(&text), number, error))
            return false;
    if (!draft->last)
        return refuse(error, MANXFLOW_INVALID, "%s has no steps", draft->file);
    return draft_end_trace(draft, error);
}
