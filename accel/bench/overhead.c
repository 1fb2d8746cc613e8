/*
 * overhead SECONDS run|submit SETTING...
 *
 * Prints the nanoseconds that one more stage adds to a request, and those of a request of two
 * stages. Stages alternate between two engines, and their own work, on 8 bytes, is included.
 */
#include "../tests/support.h"
#include "base/base.h"

#define FEW 2
#define MANY 34
#define IN_FLIGHT 512

static manxflow *flow;
static double seconds;
static const char data[8] = "";

static const manxflow_trace *chain(const char *name, size_t length)
{
    const char *const *steps[MANY + 1] = {0};
    const char *const *pattern[] = {STEP("base64"), STEP("copy"), STEP("unbase64"), STEP("copy")};
    for (size_t i = 0; i < length; i++)
        steps[i] = pattern[i % COUNT(pattern)];
    return define(flow, name, steps);
}

static double request_ns(const manxflow_trace *trace, bool is_awaited)
{
    manxflow_request request = {.data = data, .size = sizeof(data)};
    uint64_t start = now_ns(), count = 0;
    for (; now_ns() - start < seconds * 1e9; count += IN_FLIGHT) {
        for (int i = 0; i < IN_FLIGHT && !is_awaited; i++)
            EXPECT(!manxflow_submit(flow, trace, &request, NULL), "refused");
        for (int i = 0; i < IN_FLIGHT; i++) {
            manxflow_result *result =
                is_awaited ? manxflow_run(flow, trace, &request, NULL) : manxflow_wait(flow, 0, -1);
            EXPECT(!result->status && result->size == 12, "%s", result->error);
            manxflow_release(result);
        }
    }
    return (double)(now_ns() - start) / (double)count;
}

int main(int count, const char **arguments)
{
    EXPECT(count >= 3, "see the top of its source");
    seconds = atof(arguments[1]) / 2;
    bool is_awaited = !strcmp(arguments[2], "run");
    flow = open_flow(arguments + 3);
    double few_ns = request_ns(chain("few", FEW), is_awaited);
    double many_ns = request_ns(chain("many", MANY), is_awaited);
    printf("%.1f %.1f\n", (many_ns - few_ns) / (MANY - FEW), few_ns);
    manxflow_close(flow);
    return 0;
}
