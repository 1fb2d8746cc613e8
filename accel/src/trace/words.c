/* A line's words. Quotes and comments are as in a shell. */
#include "trace.h"

/* Editors and web pages leave no-break spaces behind. */
static size_t blank_size(const char *at)
{
    return *at == ' ' || *at == '\t' || *at == '\f' ? 1 : !strncmp(at, "\xc2\xa0", 2) ? 2 : 0;
}

static char *after_blanks(char *at)
{
    while (blank_size(at))
        at += blank_size(at);
    return at;
}

/* Before `.` and `*` a backslash stays, or a path that names one key would name other fields. */
static bool is_escape(const char *at)
{
    return *at == '\\' && at[1] && at[1] != '.' && at[1] != '*';
}

bool words_split(char *line, const char **words, manxflow_error *error)
{
    size_t count = 0;
    for (char *from = after_blanks(line); *from && *from != '#';) {
        if (count == MAX_WORDS)
            return refuse(error, MANXFLOW_INVALID, "a line has at most %d words", MAX_WORDS);
        char *to = from, quote = 0;
        words[count++] = to;
        for (; *from && (quote || !blank_size(from)); from++) {
            if (*from == quote || (!quote && (*from == '"' || *from == '\'')))
                quote = quote ? 0 : *from;
            else
                *to++ = quote != '\'' && is_escape(from) ? *++from : *from;
        }
        if (quote)
            return refuse(error, MANXFLOW_INVALID, "a quote is not closed");
        from = after_blanks(from);
        *to = '\0';
    }
    words[count] = NULL;
    return true;
}

char *words_join(const char *const *words)
{
    struct buffer line = {.limit = SIZE_MAX};
    for (; *words; words++) {
        bool is_quoted = !**words || strpbrk(*words, " \t\f\"'\\#\xc2");
        buffer_add(&line, "\"", is_quoted);
        for (const char *at = *words; *at; at++) {
            buffer_add(&line, "\\", *at == '"' || *at == '\\');
            buffer_add(&line, at, 1);
        }
        buffer_add(&line, "\"", is_quoted);
        buffer_add(&line, " ", words[1] != NULL);
    }
    char *text = line.status ? NULL : strndup((char *)line.data, line.size);
    buffer_free(&line);
    return text;
}

char **words_copy(const char *const *words)
{
    size_t count = 0, bytes = 0;
    for (; words[count]; count++)
        bytes += strlen(words[count]) + 1;
    char **copy = calloc(1, (count + 1) * sizeof(*copy) + bytes);
    char *text = copy ? (char *)(copy + count + 1) : NULL;
    for (size_t i = 0; copy && i < count; i++)
        text = stpcpy(copy[i] = text, words[i]) + 1;
    return copy;
}
