/*
 * A libFuzzer target for every parser. The first byte of an input chooses which. The variable
 * FUZZ_TRACES names a file of traces, each of which is a choice; the last three choices are the
 * readers of trace files, of schemas and of HTTP's framing.
 */
#include "jobs/state.h"
#include "support.h"

#define MAX_CHOICES 64
#define MAX_BYTES (1 << 18)

static manxflow *flow;
static const manxflow_trace *traces[MAX_CHOICES];
static size_t trace_count;

int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    (void)count, (void)arguments;
    manxflow_error error;
    flow = open_flow(STEP("devices=none", "inline_bytes=1G"));
    EXPECT(manxflow_load(flow, getenv("FUZZ_TRACES"), &error), "%s", error.text);
    for (; trace_count < flow->traces.count; trace_count++)
        traces[trace_count] = manxflow_find(flow, manxflow_name_at(flow, trace_count), NULL);
    return 0;
}

static void run(const manxflow_trace *trace, struct span input)
{
    manxflow_request request = {input.data, input.size, .max_bytes = MAX_BYTES};
    request.is_message = manxflow_trace_takes_message(trace);
    manxflow_result *result = manxflow_run(flow, trace, &request, NULL);
    if (result)
        EXPECT(result->status ? *result->error : result->size <= MAX_BYTES, "%s", trace->name);
    if (result && result->is_message)
        manxflow_get(result, "a.0.b");
    manxflow_release(result);
}

/* What passes the check must be safe to run. */
static void read_traces(struct span text)
{
    static const uint8_t message[] = {MANXFLOW_MAP, 7, 0, 0, 0, 1, 0, 0, 0, 'a', MANXFLOW_BOOL, 1};
    /* That option would open files. */
    if (memmem(text.data, text.size, "sch", 3) || memchr(text.data, '/', text.size))
        return;
    struct draft draft = {.file = "fuzz.flow"};
    manxflow_error error;
    if (draft_read_file(&draft, text, &error) && draft_check(&draft, &flow->traces, &error)) {
        draft.first->flow = flow;
        run(draft.first, draft.first->takes == MESSAGE ? (struct span){message, sizeof(message)}
                                                       : span_of("{\"a\": [1, {\"b\": \"c\"}]}"));
    }
    draft_free(&draft);
}

/* The input is also a message of each type that it describes. */
static void read_schema(struct span source)
{
    struct schema schema = {.source.limit = SIZE_MAX};
    struct buffer records = {0}, message = {.limit = MAX_BYTES}, wire = {.limit = MAX_BYTES};
    buffer_add(&schema.source, source.data, source.size);
    bool is_valid = schema_read(&schema, NULL);
    for (const struct pb_type *type = schema.types; is_valid && type; type = type->next) {
        message.size = wire.size = 0;
        if (!type->is_enum &&
            protobuf_read(type, source, source.size % 2, &records, &message, NULL) &&
            !message.status)
            protobuf_write(type, message_get(message.data, ""), source.size % 2, &wire, NULL);
    }
    buffer_free(&records);
    buffer_free(&message);
    buffer_free(&wire);
    schema_free(&schema);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!size)
        return 0;
    size_t choice = *data % (trace_count + 3), measured;
    struct span input = {data + 1, size - 1};
    if (choice < trace_count)
        run(traces[choice], input);
    else if (choice == trace_count)
        read_traces(input);
    else if (choice == trace_count + 1)
        read_schema(input);
    else if (http_measure_response(input, &measured, NULL))
        EXPECT(measured <= input.size, "it measured %zu bytes", measured);
    return 0;
}
