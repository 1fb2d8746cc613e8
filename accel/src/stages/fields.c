/* Stages that change a message's fields. */
#include "stage.h"

bool field_bytes(manxflow_value value, const char *path, struct span *bytes, manxflow_error *error)
{
    /* A stage may read the padding after its input, so even empty input has some. */
    static const uint8_t nothing[BUFFER_PADDING];
    *bytes = value.kind ? value_span(value) : (struct span){nothing, 0};
    return !value.kind || value.kind == MANXFLOW_TEXT || value.kind == MANXFLOW_BYTES ||
           refuse(error, MANXFLOW_CORRUPT, "`%s` is %s, not text or bytes", path,
                  kind_name(value.kind));
}

bool field_set(struct span message, const char *path, struct span value, struct buffer *out,
               manxflow_error *error)
{
    struct splice splice;
    bool is_valid = splice_begin(&splice, message, path, true, out, error);
    while (is_valid && splice.is_at_field) {
        buffer_add(out, value.data, value.size);
        is_valid = splice_next(&splice, out, error);
    }
    return is_valid;
}

bool prepare_paths(struct options *options, manxflow_error *error)
{
    return options->argument_count || refuse(error, MANXFLOW_INVALID, "it needs a field's name");
}

bool prepare_path(struct options *options, manxflow_error *error)
{
    return options->argument_count > 1 ? refuse(error, MANXFLOW_INVALID, "it takes only one field")
                                       : prepare_paths(options, error);
}

static bool add_literal(struct buffer *values, const char *json, manxflow_error *error)
{
    struct buffer padded = {.limit = SIZE_MAX};
    buffer_add_text(&padded, json);
    struct json_reader *reader = json_reader_new();
    bool is_read = reader && !padded.status ? json_read(reader, buffer_span(&padded), values, error)
                                            : no_memory(error);
    json_reader_free(reader);
    buffer_free(&padded);
    if (!is_read && error)
        error->status = MANXFLOW_INVALID;
    return is_read;
}

/* Moves each FIELD=VALUE's value to `values`, and cuts the argument in place down to its path. */
bool prepare_set(struct options *options, manxflow_error *error)
{
    options->values.limit = SIZE_MAX;
    for (size_t i = 0; i < options->argument_count; i++) {
        char *path = (char *)options->arguments[i], *sign = strchr(path, '=');
        if (!sign)
            return refuse(error, MANXFLOW_INVALID, "`%s` is not FIELD=TEXT or FIELD:=JSON", path);
        bool is_json = sign > path && sign[-1] == ':';
        sign[-is_json] = '\0';
        if (!is_json)
            add_sized(&options->values, MANXFLOW_TEXT, span_of(sign + 1));
        else if (!add_literal(&options->values, sign + 1, error))
            return false;
    }
    return prepare_paths(options, error) && buffer_check(&options->values, error);
}

/* Copies the message once for each field, alternating buffers so that the last copy is `out`. */
bool run_set(struct work *work)
{
    struct span message = work->in;
    const uint8_t *values = work->options->values.data;
    size_t count = work->options->argument_count;
    for (size_t i = 0; i < count; i++) {
        struct buffer *out = (count - i) % 2 ? work->out : &work->scratch->between;
        buffer_reset(out, work->out->limit);
        struct span value = {values, (size_t)(value_end(values) - values)};
        if (!field_set(message, work->options->arguments[i], value, out, work->error))
            return false;
        values += value.size;
        message = buffer_span(out);
    }
    return true;
}

bool run_drop(struct work *work)
{
    return message_drop(work->in, work->options->arguments, work->options->argument_count,
                        work->out, work->error);
}

bool run_take(struct work *work)
{
    const char *path = work->options->arguments[0];
    manxflow_value value;
    work->is_narrowed = true;
    return message_find(work->in.data, path, &value, work->error) &&
           field_bytes(value, path, &work->in, work->error);
}

bool run_wrap(struct work *work)
{
    size_t marks[MAX_DEPTH], depth = 0;
    for (const char *path = work->options->arguments[0]; *path;) {
        marks[depth++] = begin_sized(work->out, MANXFLOW_MAP);
        name_add(work->out, path_take(&path));
    }
    add_sized(work->out, MANXFLOW_BYTES, work->in);
    while (depth)
        end_sized(work->out, marks[--depth]);
    return true;
}
