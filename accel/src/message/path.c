/* Reading paths, and finding the fields that they name. */
#include "path.h"

#define ESCAPE_ADVICE "put \\ before it and the path in single quotes"

struct name path_take(const char **path)
{
    struct name name = {.text.data = (const uint8_t *)*path};
    const char *end = *path;
    for (; *end && *end != '.'; end++) {
        if (*end == '\\' && end[1]) {
            name.has_escapes = true;
            end++;
        }
    }
    name.text.size = (size_t)(end - *path);
    name.is_wildcard = name.text.size == 1 && **path == '*';
    *path = end + (*end == '.');
    return name;
}

bool path_has_wildcard(const char *path)
{
    while (*path)
        if (path_take(&path).is_wildcard)
            return true;
    return false;
}

static bool check_name(struct name name, const char *path, manxflow_error *error)
{
    const char *text = (const char *)name.text.data;
    if (!name.text.size || (text[name.text.size] == '.' && !text[name.text.size + 1]))
        return refuse(error, MANXFLOW_INVALID, "`%s` has a dot with no name beside it", path);
    for (size_t i = 0; i < name.text.size && !name.is_wildcard; i++) {
        const char *advice = text[i] == '*'          ? "the wildcard is a whole name, as in `a.*.b`"
                             : strchr("[]", text[i]) ? "items are written `a.0` or `a.*`"
                             : text[i] == ','        ? "a space goes between two paths"
                             : text[i] == ';'        ? "each step has a line of its own"
                             : text[i] == '='        ? "this step has no such option"
                                                     : NULL;
        if (advice)
            return refuse(error, MANXFLOW_INVALID,
                          "`%s` is not a path: %s. If a key has `%c`, " ESCAPE_ADVICE, path, advice,
                          text[i]);
        if (text[i] == '\\' && ++i == name.text.size)
            return refuse(error, MANXFLOW_INVALID, "`%s` ends with a backslash", path);
    }
    return true;
}

bool path_check(const char *path, manxflow_error *error)
{
    if (!*path)
        return refuse(error, MANXFLOW_INVALID, "it needs a field's name");
    if (*path == '/' || !strncmp(path, "$.", 2))
        return refuse(error, MANXFLOW_INVALID,
                      "`%s` is not a path: write names with dots between them, as in `user.name`. "
                      "If a key starts with `%c`, " ESCAPE_ADVICE,
                      path, *path);
    size_t depth = 0;
    for (const char *rest = path; *rest; depth++)
        if (!check_name(path_take(&rest), path, error))
            return false;
    return depth <= MAX_DEPTH ||
           refuse(error, MANXFLOW_INVALID, "a path has at most %d names", MAX_DEPTH);
}

bool name_is(struct name name, struct span key)
{
    if (!name.has_escapes)
        return spans_equal(name.text, key);
    size_t matched = 0;
    for (size_t i = 0; i < name.text.size; i++) {
        i += name.text.data[i] == '\\' && i + 1 < name.text.size;
        if (matched == key.size || key.data[matched++] != name.text.data[i])
            return false;
    }
    return matched == key.size;
}

const char *path_after_key(const char *path, struct span key)
{
    for (size_t i = 0; i < key.size; i++, path++) {
        if (*path == '*') {
            while (i + 1 < key.size && key.data[i + 1] != '.')
                i++;
            continue;
        }
        path += *path == '\\';
        if (!*path || (uint8_t)*path != key.data[i])
            return NULL;
    }
    return *path == '.' ? path + 1 : *path ? NULL : path;
}

bool name_is_index(struct name name, size_t *index)
{
    manxflow_value number;
    bool is_index =
        number_read(name.text, &number) && number.kind == MANXFLOW_INT && number.integer >= 0;
    *index = number.natural;
    return is_index;
}

void name_add(struct buffer *out, struct name name)
{
    add_key(out, (struct span){0});
    size_t mark = out->size;
    for (size_t i = 0; i < name.text.size; i++) {
        i += name.text.data[i] == '\\';
        buffer_add_byte(out, name.text.data[i]);
    }
    end_sized(out, mark);
}

bool name_fits(struct name name, const uint8_t *parent, manxflow_error *error)
{
    size_t index;
    if (*parent != MANXFLOW_LIST || !load32(parent + 1) || name.is_wildcard ||
        name_is_index(name, &index))
        return true;
    int size = (int)min(name.text.size, MAX_NAME);
    return refuse(error, MANXFLOW_CORRUPT,
                  "`%.*s` is looked for in a list; write `*.%.*s` for that of each item", size,
                  name.text.data, size, name.text.data);
}

/* Sets an error if a missing `user.id` is in the map as one key with a dot in it. */
static void refuse_dotted_key(const uint8_t *map, struct name name, manxflow_error *error)
{
    const char *path = (const char *)name.text.data;
    const uint8_t *end = value_end(map);
    for (const uint8_t *item = map + SIZED_HEAD; item < end;
         item = value_end(item_value(item, true))) {
        struct span key = item_key(item);
        if (path_after_key(path, key)) {
            refuse(error, MANXFLOW_CORRUPT,
                   "`%.*s` is one key here; write `\\.` for each of its dots",
                   (int)min(key.size, MAX_NAME), key.data);
            return;
        }
    }
}

const uint8_t *message_child(const uint8_t *parent, struct name name, manxflow_error *error)
{
    size_t index = 0;
    bool is_map = *parent == MANXFLOW_MAP;
    if (!is_map && !(*parent == MANXFLOW_LIST && name_is_index(name, &index)))
        return NULL;
    const uint8_t *end = value_end(parent);
    for (const uint8_t *item = parent + SIZED_HEAD; item < end;) {
        const uint8_t *value = item_value(item, is_map);
        if (is_map ? name_is(name, item_key(item)) : !index--)
            return value;
        item = value_end(value);
    }
    if (error && is_map && name.text.data[name.text.size])
        refuse_dotted_key(parent, name, error);
    return NULL;
}

bool wildcard_fits(const uint8_t *parent, const char *rest, manxflow_error *error)
{
    struct name name = path_take(&rest);
    if (*parent != MANXFLOW_MAP || !name.text.size || name.is_wildcard ||
        !message_child(parent, name, NULL))
        return true;
    for (const uint8_t *item = parent + SIZED_HEAD; item < value_end(parent);) {
        const uint8_t *value = item_value(item, true);
        if (message_child(value, name, NULL))
            return true;
        item = value_end(value);
    }
    return refuse(error, MANXFLOW_CORRUPT,
                  "`%.*s` is in the map itself, and in none of its items; leave out the `*`",
                  (int)min(name.text.size, MAX_NAME), name.text.data);
}

bool message_find(const uint8_t *at, const char *path, manxflow_value *value, manxflow_error *error)
{
    *value = (manxflow_value){0};
    while (at && *path) {
        struct name name = path_take(&path);
        if (!name_fits(name, at, error))
            return false;
        at = message_child(at, name, error);
    }
    if (at)
        value_read(at, value);
    return !error || !error->status;
}

manxflow_value message_get(const uint8_t *message, const char *path)
{
    manxflow_value value;
    message_find(message, path, &value, NULL);
    return value;
}

manxflow_value manxflow_get(const manxflow_result *result, const char *path)
{
    return message_get(result->is_message ? result->data : NULL, path);
}

struct search {
    field_test *test;
    const void *context;
    manxflow_error *error;
};

static bool any_below(const struct search *search, const uint8_t *at, const char *path,
                      bool is_any_kind)
{
    if (!at || !*path) {
        manxflow_value value = message_get(at, "");
        return !path_has_wildcard(path) && search->test(value, search->context);
    }
    struct name name = path_take(&path);
    if (!name.is_wildcard)
        return (is_any_kind || name_fits(name, at, search->error)) &&
               any_below(search, message_child(at, name, search->error), path, false);
    if (*at < MANXFLOW_LIST || !wildcard_fits(at, path, search->error))
        return false;
    for (const uint8_t *item = at + SIZED_HEAD; item < value_end(at) && !search->error->status;) {
        const uint8_t *value = item_value(item, *at == MANXFLOW_MAP);
        if (any_below(search, value, path, *at == MANXFLOW_MAP))
            return true;
        item = value_end(value);
    }
    return false;
}

bool message_any(const uint8_t *message, const char *path, field_test *test, const void *context,
                 manxflow_error *error)
{
    return any_below(&(struct search){test, context, error}, message, path, false);
}
