/* What the test programs share. */
#ifndef FLOW_TEST_SUPPORT_H
#define FLOW_TEST_SUPPORT_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "manxflow.h"

#ifndef COUNT
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#endif
#define STEPS(...) ((const char *const *const[]){__VA_ARGS__, NULL})
#define STEP MANXFLOW_STEP

#define EXPECT(truth, ...)                                                                         \
    do {                                                                                           \
        if (!(truth)) {                                                                            \
            fprintf(stderr, "%s:%d: not %s: ", __FILE__, __LINE__, #truth);                        \
            fprintf(stderr, __VA_ARGS__);                                                          \
            fputc('\n', stderr);                                                                   \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

static inline uint32_t below(uint64_t *state, uint64_t bound)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((*state >> 33) % bound);
}

/* Runs of noise and of repeats from near and far, in a mix that differs each time. */
static inline void fill(uint64_t *state, uint8_t *data, size_t size)
{
    uint32_t noise_percent = below(state, 4) * 33;
    for (size_t at = 0; at < size;) {
        bool is_noise = !at || below(state, 100) < noise_percent;
        size_t back = is_noise ? 0 : 1 + below(state, at < 40000 ? at : 40000);
        for (size_t left = 1 + below(state, 60); left-- && at < size; at++)
            data[at] = is_noise ? (uint8_t)below(state, 256) : data[at - back];
    }
}

static inline manxflow *open_flow(const char *const *settings)
{
    manxflow_error error;
    manxflow *flow = manxflow_open(settings, &error);
    EXPECT(flow, "%s", error.text);
    manxflow_set_key(flow, MANXFLOW_EVERY_TENANT, NULL, "0123456789abcdef0123456789abcdef", 32,
                     NULL);
    manxflow_set_key(flow, MANXFLOW_EVERY_TENANT, "short", "0123456789abcdef", 16, NULL);
    return flow;
}

static inline const manxflow_trace *define(manxflow *flow, const char *name,
                                           const char *const *const *steps)
{
    manxflow_error error;
    const manxflow_trace *trace = manxflow_define(flow, name, steps, &error);
    EXPECT(trace, "%s", error.text);
    return trace;
}

static inline bool holds(const manxflow_result *result, const void *data, size_t size)
{
    return !result->status && result->size == size && !memcmp(result->data, data, size);
}

#endif
