/* The public calls that define, load and describe traces. */
#include "api.h"

const manxflow_trace *manxflow_define(manxflow *flow, const char *name,
                                      const char *const *const *steps, manxflow_error *error)
{
    struct draft draft = {0};
    bool is_read = draft_begin_trace(&draft, name, error);
    for (size_t i = 0; is_read && steps[i]; i++)
        is_read = draft_add_step(&draft, steps[i], i + 1, error);
    is_read = is_read && draft_end_trace(&draft, error);
    return store_add(&flow->traces, &draft, is_read, error);
}

const manxflow_trace *manxflow_load(manxflow *flow, const char *path, manxflow_error *error)
{
    struct draft draft = {.file = path};
    struct buffer text = {.limit = MAX_FILE_BYTES};
    bool is_read =
        buffer_read_file(&text, path, error) && draft_read_file(&draft, buffer_span(&text), error);
    buffer_free(&text);
    return store_add(&flow->traces, &draft, is_read, error);
}

const manxflow_trace *manxflow_find(manxflow *flow, const char *name, manxflow_error *error)
{
    pthread_mutex_lock(&definitions_lock);
    const manxflow_trace *trace = store_find(&flow->traces, name);
    pthread_mutex_unlock(&definitions_lock);
    if (!trace)
        refuse(error, MANXFLOW_INVALID, "there is no trace named %s", name);
    return trace;
}

const char *manxflow_name_at(manxflow *flow, size_t index)
{
    pthread_mutex_lock(&definitions_lock);
    bool is_stored = index < flow->traces.count;
    const manxflow_trace *trace = is_stored ? flow->traces.stored : flow->traces.built_in;
    for (index -= is_stored ? 0 : flow->traces.count; trace && index; index--)
        trace = trace->next;
    pthread_mutex_unlock(&definitions_lock);
    return trace ? trace->name : NULL;
}

const char *manxflow_trace_name(const manxflow_trace *trace)
{
    return trace->name;
}

bool manxflow_trace_takes_message(const manxflow_trace *trace)
{
    return trace->takes == MESSAGE;
}

const char *manxflow_trace_step(const manxflow_trace *trace, size_t index)
{
    return index < trace->step_count ? trace->steps[index].line : NULL;
}
