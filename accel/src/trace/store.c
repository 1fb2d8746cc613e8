/* A flow's stored traces. */
#include "base/process.h"
#include "trace.h"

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

/* As store_add, to either of the store's lists. */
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

manxflow_trace *store_add(struct trace_store *store, struct draft *draft, bool is_read,
                          manxflow_error *error)
{
    return commit(store, &store->stored, draft, is_read, error);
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
