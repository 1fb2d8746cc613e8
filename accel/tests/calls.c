/* What only the C interface offers: destinations, callbacks, builders and zeroed requests. */
#include "support.h"

#define RESUBMISSIONS 200000

static manxflow *flow;
static const manxflow_trace *copy;
static int callbacks;

static void a_last_copy_goes_to_the_destination(void)
{
    char place[8] = "-------";
    const manxflow_trace *trace = define(flow, "delivered", STEPS(STEP("unbase64"), STEP("copy")));
    manxflow_request request = {"aGVsbG8=", 8, .destination = place, .destination_size = 5};
    manxflow_result *result = manxflow_run(flow, trace, &request, NULL);
    EXPECT(result->data == place && !strcmp(place, "hello--"), "%s", place);
    manxflow_release(result);
    request.destination_size = 4;
    result = manxflow_run(flow, trace, &request, NULL);
    EXPECT(result->status == MANXFLOW_TOO_LARGE, "%s", result->error);
    manxflow_release(result);
}

static void submit_again(manxflow_result *result)
{
    manxflow_release(result);
    if (++callbacks < RESUBMISSIONS)
        manxflow_submit(flow, copy, &(manxflow_request){.done = submit_again}, NULL);
}

static void callbacks_that_submit_do_not_overflow_the_stack(void)
{
    manxflow_submit(flow, copy, &(manxflow_request){.done = submit_again}, NULL);
    EXPECT(callbacks == RESUBMISSIONS, "%d", callbacks);
}

static void a_misused_builder_gives_no_message(void)
{
    manxflow_builder *builder = manxflow_builder_new();
    manxflow_request request = {0};
    manxflow_begin(builder, NULL, MANXFLOW_MAP);
    manxflow_put(builder, NULL, (manxflow_value){.kind = MANXFLOW_NULL});
    manxflow_end(builder);
    EXPECT(!manxflow_finish(builder, &request), "an item of a map had no key");
    manxflow_begin(builder, NULL, MANXFLOW_LIST);
    EXPECT(!manxflow_finish(builder, &request), "a list had no end");
    manxflow_put(builder, NULL, (manxflow_value){MANXFLOW_TEXT, .size = 1, .data = "\xff"});
    EXPECT(manxflow_finish(builder, &request), "it did not recover");
    EXPECT(manxflow_submit(flow, copy, &request, NULL) == MANXFLOW_CORRUPT, "it is not UTF-8");
    manxflow_builder_free(builder);
}

static void requests_that_make_no_sense_are_refused(void)
{
    manxflow *other = open_flow(NULL);
    const manxflow_request wrong[] = {
        {.reserved = {0, 1}}, {.size = 1}, {.queue = 1}, {.tenant = 1024}};
    for (size_t i = 0; i < COUNT(wrong); i++)
        EXPECT(manxflow_submit(flow, copy, &wrong[i], NULL) == MANXFLOW_INVALID, "%zu", i);
    EXPECT(manxflow_submit(other, copy, &(manxflow_request){0}, NULL) == MANXFLOW_INVALID,
           "another's");
    EXPECT(manxflow_submit(flow, NULL, &(manxflow_request){0}, NULL) == MANXFLOW_INVALID, "none");
    manxflow_close(other);
}

/* Another tenant's memory would be the same buffer, as pools are last in, first out. */
static void tenants_never_share_a_buffer(void)
{
    const void *places[3];
    for (uint32_t i = 0; i < COUNT(places); i++) {
        manxflow_result *result =
            manxflow_run(flow, copy, &(manxflow_request){"a", 1, .tenant = i % 2}, NULL);
        places[i] = result->data;
        manxflow_release(result);
    }
    EXPECT(places[0] == places[2] && places[0] != places[1], "they do");
}

int main(void)
{
    flow = open_flow(STEP("devices=none"));
    copy = manxflow_find(flow, "copy", NULL);
    a_last_copy_goes_to_the_destination();
    callbacks_that_submit_do_not_overflow_the_stack();
    a_misused_builder_gives_no_message();
    requests_that_make_no_sense_are_refused();
    tenants_never_share_a_buffer();
    manxflow_close(flow);
    return 0;
}
