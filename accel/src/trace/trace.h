/* Reading, checking and storing traces. A trace is a named list of steps. */
#pragma once

#include "stages/stage.h"

#define MAX_WORDS 64
#define MAX_LINE_BYTES 4096
#define MAX_STEPS 1024
#define MAX_NESTING 32
#define MAX_FORKS 64
#define MAX_LINKS 64
#define MAX_TRACES 4096
#define MAX_FILE_BYTES (1 << 20)

enum op { STAGE, IF, JUMP, FORK, LINK, DISPATCH, FAIL, SEND, RECEIVE, BALANCE, END };

struct clause {
    const char *path;
    unsigned test;
    bool is_negated, starts_alternative;
    struct span text;
    manxflow_value number; /* Absent unless the text is one, or is true or false. */
};

struct route {
    const char *value, *name; /* The value is NULL for a link, and for `*`. */
    manxflow_trace *trace;
};

/* A trace has one step for each line, and an END after the last. */
struct step {
    enum op op;
    uint32_t skip; /* How far a JUMP, a FORK's parent, and an IF that is false, go ahead. */
    bool is_detached;
    const struct stage *stage;
    struct options options;
    size_t count; /* Of clauses or of routes. */
    struct clause *clauses;
    struct route *routes;
    char *line;
    char *location; /* Its file and line, or trace and number, for errors. */
    char **words;
};

struct manxflow_trace {
    const manxflow *flow;
    char *name;
    struct step *steps;
    size_t step_count;
    enum shape takes;
    enum { UNCHECKED, BEING_CHECKED, CHECKED } progress;
    unsigned forks, links; /* Upper bounds, which include the traces that it leads to. */
    manxflow_trace *next;
};

struct schema_file {
    char *path;
    struct schema schema;
    struct schema_file *next;
};

/* Traces that are being read. They are stored all together or not at all. */
struct draft {
    const char *file; /* NULL for a trace that a program defines. */
    manxflow_trace *first, *last;
    size_t trace_count;
    struct schema_file *schemas;
    size_t depth, open[MAX_NESTING];
};

struct trace_store {
    const manxflow *flow;
    manxflow_trace *stored, *built_in;
    size_t count;
    struct schema_file *schemas;
};

/* Splits `line` in place. `words` has MAX_WORDS + 1 places, and ends with NULL. */
bool words_split(char *line, const char **words, manxflow_error *error);
/* A line that splits into these words. The caller frees it. */
char *words_join(const char *const *words);
/* The list and its words, in one allocation. */
char **words_copy(const char *const *words);

bool draft_read_file(struct draft *draft, struct span text, manxflow_error *error);
bool draft_begin_trace(struct draft *draft, const char *name, manxflow_error *error);
/* `line` counts from 1, in the file or else in the trace. */
bool draft_add_step(struct draft *draft, const char *const *words, size_t line,
                    manxflow_error *error);
bool draft_end_trace(struct draft *draft, manxflow_error *error);
/* Resolves the draft's links, to its own traces or else to stored ones, and checks each trace. */
bool draft_check(struct draft *draft, const struct trace_store *store, manxflow_error *error);
void draft_free(struct draft *draft);
manxflow_trace *trace_named(manxflow_trace *list, const char *name);

/* Reads the words after the step's name. `allowed` is as a stage's `options`. */
bool options_read(struct step *step, const char *allowed, struct draft *draft,
                  manxflow_error *error);
bool condition_read(struct step *step, manxflow_error *error);
bool condition_needs_message(const struct step *step);
/* If a path does not fit the message, it sets `error`, and its answer means nothing. */
bool condition_holds(const struct step *step, struct span data, const char *method,
                     manxflow_error *error);
/* Checks the syntax of a step's paths. */
bool step_check_paths(const struct step *step, manxflow_error *error);
/* Checks a trace's paths against the type of what it has parsed as protobuf or HTTP. */
bool trace_check_fields(const manxflow_trace *trace, manxflow_error *error);
/* The step that waits for the reply to this `send`, or NULL. */
const struct step *receive_after(const struct step *send);

/*
 * Checks and stores all of a draft's traces, and returns the first. If they fail the check, or
 * reading them had failed (`is_read` is false), it frees the draft and returns NULL.
 */
manxflow_trace *store_add(struct trace_store *store, struct draft *draft, bool is_read,
                          manxflow_error *error);
bool store_add_built_ins(struct trace_store *store, manxflow_error *error);
void store_free(struct trace_store *store);

/* A stored trace hides a built-in one of the same name. The caller holds definitions_lock. */
static inline manxflow_trace *store_find(const struct trace_store *store, const char *name)
{
    return trace_named(store->stored, name) ?: trace_named(store->built_in, name);
}
