/* Synthetic input for a stage, used to time the CPU and to check a device's results. */
#pragma once

#include "stage.h"

struct sample {
    enum kind kind;
    struct buffer plain, in, out; /* `in` is `plain`, encoded first if the stage is a decoder. */
    struct key key;
    struct keyring keys;
};

struct sample *sample_new(enum kind kind, size_t size);
void sample_free(struct sample *sample);
/* The CPU's best time for the stage, of a few runs. */
uint64_t sample_cpu_ns(struct sample *sample);
/* Whether `result` is a correct output of the stage for this sample. */
bool sample_is_result(struct sample *sample, struct span result);
const char *kind_stage_name(enum kind kind);
