/* A flow: what its user has told it, which a child process inherits, and what runs it. */
#ifndef FLOW_FLOW_H
#define FLOW_FLOW_H

#include "process.h"
#include "settings.h"
#include "trace/trace.h"

struct manxflow {
    struct settings settings;
    /* How long another thread takes to start on a job and answer, or 0 if it was not measured. */
    uint64_t hand_off_ns;
    /* Less than this is done on the spot. */
    size_t inline_bytes[ENGINES];
    struct runtime *_Atomic runtime;
    struct trace_store traces;
    _Atomic uint32_t limits[MANXFLOW_TENANTS];
    struct keyring keys;
};

/* This process's. NULL if a child could not make its own. */
struct runtime *runtime_of(manxflow *flow, manxflow_error *error);
/* Sets hand_off_ns and inline_bytes. */
void calibrate(manxflow *flow);

#endif
