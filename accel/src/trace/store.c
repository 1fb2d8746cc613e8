/* A flow's stored traces. */
#include "../flow.h"

__asm__(".pushsection .rodata\n"
        "built_in_text: .incbin \"built-in.flow\"\n"
        ".byte 0\n"
        ".popsection");
extern const char built_in_text[] __attribute__((visibility("hidden")));

static bool has_room(const struct trace_store *store, const struct draft *draft,
                     manxflow_error *error)
{
    if (store->count + draft->trace_count > MAX_TRACES)
        return refuse(error, MANXFLOW_INVALID, "a flow has at most %d traces", MAX_TRACES);
    for (const manxflow_trace *trace = draft->first; trace; trace = trace->next)
        if (trace_named(store->stored, trace->name))
            return refuse(error, MANXFLOW_INVALID, "there is already a trace named %s",
                          trace->name);
    return true;
}

/* Takes what the draft has, whether or not it was read to its end. */
static manxflow_trace *commit(struct trace_store *store, manxflow_trace **list, struct draft *draft,
                              bool is_read, manxflow_error *error)
{
    pthread_mutex_lock(&definitions_lock);
    bool is_valid = is_read && has_room(store, draft, error) && draft_check(draft, store, error);
    if (is_valid) {
        for (manxflow_trace *trace = draft->first; trace; trace = trace->next)
            trace->flow = store->flow;
        store->count += list == &store->stored ? draft->trace_count : 0;
        while (*list)
            list = &(*list)->next;
        *list = draft->first;
        struct schema_file **schemas = &store->schemas;
        while (*schemas)
            schemas = &(*schemas)->next;
        *schemas = draft->schemas;
    }
    pthread_mutex_unlock(&definitions_lock);
    if (!is_valid)
        draft_free(draft);
    return draft->first;
}

bool store_add_built_ins(struct trace_store *store, manxflow_error *error)
{
    struct draft draft = {.file = ""};
    bool is_read = draft_read_file(&draft, span_of(built_in_text), error);
    return commit(store, &store->built_in, &draft, is_read, error);
}

void store_free(struct trace_store *store)
{
    draft_free(&(struct draft){.first = store->stored, .schemas = store->schemas});
    draft_free(&(struct draft){.first = store->built_in});
}

const manxflow_trace *manxflow_define(manxflow *flow, const char *name,
                                      const char *const *const *steps, manxflow_error *error)
{
    struct draft draft = {0};
    bool is_read = draft_begin_trace(&draft, name, error);
    for (size_t i = 0; is_read && steps[i]; i++)
        is_read = draft_add_step(&draft, steps[i], i + 1, error);
    is_read = is_read && draft_end_trace(&draft, error);
    return commit(&flow->traces, &flow->traces.stored, &draft, is_read, error);
}

const manxflow_trace *manxflow_load(manxflow *flow, const char *path, manxflow_error *error)
{
    struct draft draft = {.file = path};
    struct buffer text = {.limit = MAX_FILE_BYTES};
    bool is_read =
        buffer_read_file(&text, path, error) && draft_read_file(&draft, buffer_span(&text), error);
    buffer_free(&text);
    return commit(&flow->traces, &flow->traces.stored, &draft, is_read, error);
}

const manxflow_trace *manxflow_find(manxflow *flow, const char *name, manxflow_error *error)
{
    pthread_mutex_lock(&definitions_lock);
    const manxflow_trace *trace =
        trace_named(flow->traces.stored, name) ?: trace_named(flow->traces.built_in, name);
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
