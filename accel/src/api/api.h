/* What the public calls share. */
#pragma once

#include "run/run.h"

struct runtime *runtime_new(manxflow *flow, manxflow_error *error);
void runtime_free(struct runtime *runtime);
/* This process's runtime, which a child of fork() makes on its first call. NULL if it cannot. */
struct runtime *runtime_of(manxflow *flow, manxflow_error *error);

static inline bool runtime_is_ours(const struct runtime *runtime)
{
    return runtime->process == process_generation();
}

/* Sets the flow's hand_off_ns and inline_bytes. */
void calibrate(manxflow *flow);
