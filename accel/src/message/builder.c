/* Messages that a program makes. */
#include "message.h"

struct manxflow_builder {
    struct buffer out;
    size_t depth;
    size_t marks[MAX_DEPTH];
    bool is_misused, is_finished;
};

manxflow_builder *manxflow_builder_new(void)
{
    manxflow_builder *builder = calloc(1, sizeof(*builder));
    if (builder)
        builder->out.limit = INT32_MAX;
    return builder;
}

void manxflow_builder_free(manxflow_builder *builder)
{
    if (builder)
        buffer_free(&builder->out);
    free(builder);
}

static bool make_place(manxflow_builder *builder, const char *key)
{
    struct buffer *out = &builder->out;
    if (builder->is_finished) {
        buffer_reset(out, out->limit);
        builder->depth = 0;
        builder->is_misused = builder->is_finished = false;
    }
    if (builder->is_misused || out->status)
        return false;
    size_t depth = builder->depth;
    bool is_in_map = depth && out->data[builder->marks[depth - 1] - SIZED_HEAD] == MANXFLOW_MAP;
    builder->is_misused = is_in_map != (key != NULL) || (!depth && out->size);
    if (key)
        add_key(out, span_of(key));
    return !builder->is_misused;
}

void manxflow_put(manxflow_builder *builder, const char *key, manxflow_value value)
{
    if (make_place(builder, key))
        value_add(&builder->out, value);
}

void manxflow_begin(manxflow_builder *builder, const char *key, manxflow_kind kind)
{
    if (make_place(builder, key) && builder->depth < MAX_DEPTH &&
        (kind == MANXFLOW_LIST || kind == MANXFLOW_MAP))
        builder->marks[builder->depth++] = begin_sized(&builder->out, kind);
    else
        builder->is_misused = true;
}

void manxflow_end(manxflow_builder *builder)
{
    if (!builder->depth) {
        builder->is_misused = true;
        return;
    }
    struct buffer *out = &builder->out;
    size_t mark = builder->marks[--builder->depth];
    /* After a misuse, the items may not be whole. */
    if (!builder->is_misused && !out->status)
        (out->data[mark - SIZED_HEAD] == MANXFLOW_MAP ? end_map : end_sized)(out, mark);
}

bool manxflow_finish(manxflow_builder *builder, manxflow_request *request)
{
    builder->is_finished = true;
    if (builder->is_misused || builder->depth || builder->out.status || !builder->out.size)
        return false;
    request->data = builder->out.data;
    request->size = builder->out.size;
    request->is_message = true;
    return true;
}
