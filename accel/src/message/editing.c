/* Copying a message with some of its fields left out or replaced. */
#include "path.h"

/* The part of a path to drop that is still to be matched, inside some list or map. */
struct pattern {
    const char *path;
    bool is_any_kind;
    size_t index; /* In a list, its first name as an index, or SIZE_MAX. */
};

static bool find_index(struct pattern *pattern, const uint8_t *list, manxflow_error *error)
{
    struct name name = path_take(&(const char *){pattern->path});
    if (!name_is_index(name, &pattern->index))
        pattern->index = SIZE_MAX;
    return pattern->is_any_kind || name_fits(name, list, error);
}

/* The rest of the pattern's path inside an item, or NULL if the pattern does not name the item. */
static const char *follow(const struct pattern *pattern, const uint8_t *item, size_t index,
                          bool is_in_map)
{
    const char *rest = pattern->path;
    if (*rest != '*' && is_in_map)
        return path_after_key(rest, item_key(item));
    if (*rest != '*' && pattern->index != index)
        return NULL;
    path_take(&rest);
    return rest;
}

/* As `follow`, where a wildcard stands for only the first part of a key with dots. */
static const char *follow_dotted(const struct pattern *pattern, struct span key)
{
    bool applies = *pattern->path == '*' && memchr(key.data, '.', key.size);
    return applies ? path_after_key(pattern->path, key) : NULL;
}

static bool has_path(const struct pattern *patterns, size_t count, const char *path)
{
    while (count && patterns[count - 1].path != path)
        count--;
    return count;
}

/* All paths are matched in one walk, so that dropping one item does not renumber the next. */
static bool copy_without(const uint8_t *at, struct pattern *patterns, size_t count,
                         struct buffer *out, manxflow_error *error)
{
    bool is_map = *at == MANXFLOW_MAP;
    for (size_t i = 0; i < count && !is_map; i++)
        if (!find_index(&patterns[i], at, error))
            return false;
    struct pattern below[2 * count];
    size_t mark = begin_sized(out, *at);
    /* Items that stay as they are, from `kept` on, are copied together. */
    const uint8_t *end = value_end(at), *item = at + SIZED_HEAD, *kept = item;
    for (size_t index = 0; item < end; index++) {
        size_t count_below = 0;
        bool is_dropped = false;
        const char *after_wildcard = NULL; /* Of a path that would name this item but for `*`. */
        for (const struct pattern *each = patterns; each < patterns + count; each++) {
            const char *rest = follow(each, item, index, is_map);
            if (rest && *rest)
                below[count_below++] = (struct pattern){rest, is_map && *each->path == '*', 0};
            is_dropped |= rest && !*rest;
            const char *other = is_map ? follow_dotted(each, item_key(item)) : NULL;
            if (other && *other && !has_path(below, count_below, other))
                below[count_below++] = (struct pattern){other, true, 0};
            is_dropped |= other && !*other;
            if (is_map && *each->path == '*' &&
                name_is(path_take(&(const char *){rest}), item_key(item)))
                after_wildcard = rest;
        }
        if (after_wildcard && !is_dropped && !wildcard_fits(at, after_wildcard, error))
            return false;
        const uint8_t *value = item_value(item, is_map), *next = value_end(value);
        if (is_dropped || (count_below && *value >= MANXFLOW_LIST)) {
            buffer_add(out, kept, (size_t)((is_dropped ? item : value) - kept));
            if (!is_dropped && !copy_without(value, below, count_below, out, error))
                return false;
            kept = next;
        }
        item = next;
    }
    buffer_add(out, kept, (size_t)(end - kept));
    end_sized(out, mark);
    return true;
}

bool message_drop(struct span message, const char *const *paths, size_t count, struct buffer *out,
                  manxflow_error *error)
{
    if (*message.data < MANXFLOW_LIST) {
        buffer_add(out, message.data, message.size);
        return true;
    }
    struct pattern patterns[count];
    for (size_t i = 0; i < count; i++)
        patterns[i] = (struct pattern){.path = paths[i]};
    return copy_without(message.data, patterns, count, out, error);
}

static void copy_up_to(struct splice *splice, const uint8_t *place, struct buffer *out)
{
    buffer_add(out, splice->copied, (size_t)(place - splice->copied));
    splice->copied = place;
}

static void enter(struct splice *splice, const uint8_t *at, struct name name, const char *rest,
                  struct buffer *out)
{
    const uint8_t *end = value_end(at);
    copy_up_to(splice, at + SIZED_HEAD, out);
    splice->levels[splice->depth++] = (struct level){
        .next_item = name.is_wildcard ? at + SIZED_HEAD : end,
        .end = end,
        .rest = rest,
        .mark = (uint32_t)out->size,
        .is_map = *at == MANXFLOW_MAP,
    };
}

/* Follows `rest` from the value at `at`, as far as the field or a wildcard. */
static bool descend(struct splice *splice, const uint8_t *at, const char *rest, bool is_any_kind,
                    struct buffer *out, manxflow_error *error)
{
    /* Only a wildcard's items are entered with a level already open. */
    bool is_optional = splice->depth && !splice->is_setting;
    for (; *rest; is_any_kind = false) {
        /* A wildcard over a missing field matches nothing, as protobuf leaves out an empty list. */
        bool may_be_absent = is_optional || path_has_wildcard(rest);
        struct name name = path_take(&rest);
        if (!is_any_kind && !name_fits(name, at, error))
            return false;
        if (*at >= MANXFLOW_LIST)
            enter(splice, at, name, rest, out);
        if (name.is_wildcard)
            return wildcard_fits(at, rest, error);
        const uint8_t *parent = at;
        if ((at = message_child(parent, name, error)))
            continue;
        if (error->status)
            return false;
        if (may_be_absent)
            return true;
        if (*rest || *parent != MANXFLOW_MAP)
            return refuse(error, MANXFLOW_CORRUPT, "the message has no place for `%s`",
                          splice->path);
        copy_up_to(splice, value_end(parent), out);
        name_add(out, name);
        splice->old = (struct span){0};
        return splice->is_at_field = true;
    }
    copy_up_to(splice, at, out);
    splice->copied = value_end(at);
    splice->old = (struct span){at, (size_t)(splice->copied - at)};
    return splice->is_at_field = true;
}

/* Refuses a key such as `user.card`, which a wildcard and then `rest` would pass over. */
static bool key_fits(struct span key, const char *rest, manxflow_error *error)
{
    const uint8_t *dot = memchr(key.data, '.', key.size);
    if (!dot)
        return true;
    rest = path_after_key(rest, (struct span){dot + 1, key.size - (size_t)(dot + 1 - key.data)});
    return !rest || *rest ||
           refuse(error, MANXFLOW_CORRUPT,
                  "`%.*s` is one key here; write `\\.` for each of its dots",
                  (int)min(key.size, MAX_NAME), key.data);
}

bool splice_next(struct splice *splice, struct buffer *out, manxflow_error *error)
{
    splice->is_at_field = false;
    while (splice->depth && !splice->is_at_field) {
        struct level *level = &splice->levels[splice->depth - 1];
        if (level->next_item == level->end) {
            copy_up_to(splice, level->end, out);
            end_sized(out, level->mark);
            splice->depth--;
            continue;
        }
        const uint8_t *value = item_value(level->next_item, level->is_map);
        if (level->is_map && *level->rest && *value < MANXFLOW_LIST &&
            !key_fits(item_key(level->next_item), level->rest, error))
            return false;
        level->next_item = value_end(value);
        if (!descend(splice, value, level->rest, level->is_map, out, error))
            return false;
    }
    if (!splice->is_at_field)
        copy_up_to(splice, splice->end, out);
    return buffer_check(out, error);
}

bool splice_begin(struct splice *splice, struct span message, const char *path, bool is_setting,
                  struct buffer *out, manxflow_error *error)
{
    splice->path = path;
    splice->is_setting = is_setting;
    splice->is_at_field = false;
    splice->copied = message.data;
    splice->end = message.data + message.size;
    splice->depth = 0;
    return descend(splice, message.data, path, false, out, error) &&
           (splice->is_at_field || splice_next(splice, out, error));
}
