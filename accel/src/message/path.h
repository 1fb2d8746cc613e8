/*
 * A path names fields of a message: names with dots between them, as in `items.*.card`. A name is
 * a map's key, a list's index, or the wildcard `*` for every item of either. A backslash makes the
 * next character a plain part of a key.
 */
#pragma once

#include "message.h"

struct name {
    struct span text; /* As it is written, with its backslashes. */
    bool has_escapes;
    bool is_wildcard;
};

/* Refuses a path that is malformed, or that is written in another tool's syntax. */
bool path_check(const char *path, manxflow_error *error);
/* Takes the first name off a path that is not empty. */
struct name path_take(const char **path);
bool path_has_wildcard(const char *path);

/*
 * What is left of `path` after the names that `key` spells, or NULL. A key with dots spells
 * several, as where a logger has flattened {"user": {"id": 1}} to {"user.id": 1}.
 */
const char *path_after_key(const char *path, struct span key);

bool name_is(struct name name, struct span key);
bool name_is_index(struct name name, size_t *index);
/* Adds it as a map's key. */
void name_add(struct buffer *out, struct name name);
/*
 * Refuses a name that is not an index, where a step applies it to a list that has items. Whoever
 * wrote `items.card` meant each item's card, and must not be left to think that none has one.
 * Callers skip this for what a wildcard finds in a map (`is_any_kind`), as a map's values differ.
 */
bool name_fits(struct name name, const uint8_t *parent, manxflow_error *error);
/* Refuses the opposite mistake: `items.*.card`, where `items` is one item. `rest` follows `*`. */
bool wildcard_fits(const uint8_t *parent, const char *rest, manxflow_error *error);

/*
 * Where the value of that name starts in the list or map at `parent`, or NULL. If it is missing and
 * a key with dots spells the path from that name on, this sets `error`.
 */
const uint8_t *message_child(const uint8_t *parent, struct name name, manxflow_error *error);
/* A path with no wildcard. The value is absent if there is none, or if a name does not fit. */
bool message_find(const uint8_t *message, const char *path, manxflow_value *value,
                  manxflow_error *error);
manxflow_value message_get(const uint8_t *message, const char *path);

typedef bool field_test(manxflow_value value, const void *context);
/* Whether any of the fields that `path` names passes. A name that does not fit sets `error`. */
bool message_any(const uint8_t *message, const char *path, field_test *test, const void *context,
                 manxflow_error *error);

/* Copies a message without the fields that any of the paths name. */
bool message_drop(struct span message, const char *const *paths, size_t count, struct buffer *out,
                  manxflow_error *error);

/* Copies a message, and stops at each field that a path names so that it can get a new value. */
struct splice {
    const char *path;
    bool is_setting;  /* Under a wildcard, only this adds the field to an item that lacks it. */
    bool is_at_field; /* False once the copy is whole. */
    struct span old;  /* The field's value. It has no data if the field is new. */

    const uint8_t *copied, *end;
    size_t depth;
    /* The lists and maps around the field. */
    struct level {
        const uint8_t *next_item, *end; /* They differ while a wildcard has items left. */
        const char *rest;               /* Of the path, for those items. */
        uint32_t mark;                  /* For end_sized. */
        bool is_map;
    } levels[MAX_DEPTH];
};

/* `out` must be empty. While `is_at_field`, add exactly one value to it and call splice_next. */
bool splice_begin(struct splice *splice, struct span message, const char *path, bool is_setting,
                  struct buffer *out, manxflow_error *error);
bool splice_next(struct splice *splice, struct buffer *out, manxflow_error *error);
