/* The stages that parse, serialize and convert JSON, protobuf and HTTP. */
#include "stage.h"

/* A thread keeps its scratch, so one large message must not leave it large. */
#define KEPT_BYTES (1 << 20)

static bool read_format(struct options *options, size_t index, const char *choices,
                        unsigned *format, manxflow_error *error)
{
    return read_choice("the format", options->arguments[index], choices, format, error);
}

bool prepare_format(struct options *options, manxflow_error *error)
{
    if (options->argument_count != 1)
        return refuse(error, MANXFLOW_INVALID, "it needs one format: json, protobuf or http");
    if (!read_format(options, 0, "json, protobuf, http", &options->format, error))
        return false;
    return options->format == PROTOBUF || !options->type ||
           refuse(error, MANXFLOW_INVALID, "only protobuf has a schema");
}

bool prepare_convert(struct options *options, manxflow_error *error)
{
    unsigned target;
    if (options->argument_count != 2 || !strcmp(options->arguments[0], options->arguments[1]))
        return refuse(error, MANXFLOW_INVALID, "it needs `json protobuf` or `protobuf json`");
    return read_format(options, 0, "json, protobuf", &options->format, error) &&
           read_format(options, 1, "json, protobuf", &target, error);
}

static bool trimmed(struct buffer *buffer, bool is_done)
{
    if (buffer->capacity > KEPT_BYTES)
        buffer_free(buffer);
    return is_done;
}

static const struct pb_type *type_of(const struct work *work)
{
    return work->options->type ?: &pb_envelope;
}

static bool parse_json(struct work *work, struct buffer *out)
{
    struct scratch *scratch = work->scratch;
    if (!scratch->json && !(scratch->json = json_reader_new()))
        return no_memory(work->error);
    if (work->is_padded)
        return json_read(scratch->json, work->in, out, work->error);
    struct buffer *copy = buffer_reset(&scratch->padded, SIZE_MAX);
    buffer_add(copy, work->in.data, work->in.size);
    return trimmed(copy, buffer_check(copy, work->error) &&
                             json_read(scratch->json, buffer_span(copy), out, work->error));
}

static bool parse_protobuf(struct work *work, bool is_for_json, struct buffer *out)
{
    struct buffer *records = &work->scratch->records;
    return trimmed(records,
                   protobuf_read(type_of(work), work->in, is_for_json, records, out, work->error));
}

bool run_parse(struct work *work)
{
    if (work->options->format == JSON)
        return parse_json(work, work->out);
    if (work->options->format == PROTOBUF)
        return parse_protobuf(work, false, work->out);
    return http_read_response(work->in, work->out, work->error);
}

bool run_serialize(struct work *work)
{
    manxflow_value message = message_get(work->in.data, "");
    if (work->options->format == JSON)
        return json_write(message, work->out, work->error);
    if (work->options->format == PROTOBUF)
        return protobuf_write(type_of(work), message, false, work->out, work->error);
    return http_write_request(work->in.data, work->out, work->error);
}

bool run_convert(struct work *work)
{
    bool is_from_json = work->options->format == JSON;
    struct buffer *between = buffer_reset(&work->scratch->between, work->out->limit);
    if (!(is_from_json ? parse_json(work, between) : parse_protobuf(work, true, between)) ||
        !buffer_check(between, work->error))
        return trimmed(between, false);
    manxflow_value message = message_get(between->data, "");
    return trimmed(
        between, is_from_json ? protobuf_write(type_of(work), message, true, work->out, work->error)
                              : json_write(message, work->out, work->error));
}
