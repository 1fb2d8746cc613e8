/*
 * libmanxflow: describe a service's datacenter tax once, as a trace, submit buffers, and get one
 * completion at the end. flow.md is the manual.
 *
 * Every function may be called from any thread. A flow that is open across fork() works in the
 * child, without the parent's requests and connections. `error` may always be NULL.
 */
#ifndef MANXFLOW_H
#define MANXFLOW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define MANXFLOW_ABI 1
#define MANXFLOW_TENANTS 1024
#define MANXFLOW_EVERY_TENANT UINT32_MAX

typedef struct manxflow manxflow;
typedef struct manxflow_trace manxflow_trace;

typedef enum {
    MANXFLOW_OK,
    MANXFLOW_INVALID,   /* A setting, a trace or an argument is wrong. */
    MANXFLOW_BUSY,      /* The tenant is at its limit. */
    MANXFLOW_CORRUPT,   /* The data is truncated, malformed or forged. */
    MANXFLOW_TOO_LARGE, /* The data is past the limit of size or nesting. */
    MANXFLOW_TIMED_OUT,
    MANXFLOW_DISCONNECTED,
    MANXFLOW_FAILED, /* A `fail` step ran, or the other end answered with an error. */
    MANXFLOW_SYSTEM, /* Memory, a file or a kernel interface was refused. */
} manxflow_status;

typedef struct {
    manxflow_status status;
    char text[508];
} manxflow_error;

/* `settings` is NULL, or a list of "name=value" that ends with NULL. */
manxflow *manxflow_open(const char *const *settings, manxflow_error *error);
/* Finishes queued work and fails what awaits the network. Release every result first. */
void manxflow_close(manxflow *flow);
/* Takes a copy of an AES key of 16 or 32 bytes. A tenant's own key hides the common one. */
manxflow_status manxflow_set_key(manxflow *flow, uint32_t tenant, const char *name, const void *key,
                                 size_t size, manxflow_error *error);
/* How many of the tenant's requests may be under way, or finished and not yet collected. */
manxflow_status manxflow_set_limit(manxflow *flow, uint32_t tenant, uint32_t requests);
/* Back ends, thresholds and counts, as JSON. The caller frees it. */
char *manxflow_report(manxflow *flow);

/* Traces. Each is checked as it is stored, and lives as long as its flow. */

#define MANXFLOW_STEP(...) ((const char *const[]){__VA_ARGS__, NULL})

/* `steps` ends with NULL. Each step is the words of a line of a trace file. */
const manxflow_trace *manxflow_define(manxflow *flow, const char *name,
                                      const char *const *const *steps, manxflow_error *error);
/* Stores all of a file's traces or none, and returns the first. */
const manxflow_trace *manxflow_load(manxflow *flow, const char *path, manxflow_error *error);
/* A stored trace, or else a built-in one. */
const manxflow_trace *manxflow_find(manxflow *flow, const char *name, manxflow_error *error);
/* Stored traces and then built-in ones. NULL past the last. */
const char *manxflow_name_at(manxflow *flow, size_t index);
const char *manxflow_trace_name(const manxflow_trace *trace);
bool manxflow_trace_takes_message(const manxflow_trace *trace);
/* A step as a line of a trace file. NULL past the last. */
const char *manxflow_trace_step(const manxflow_trace *trace, size_t index);

/* Requests. */

/* Where a request came from. Passing it back makes `send` and `rpc-reply` answer that request. */
typedef struct {
    uint64_t connection;
    uint32_t tag;
    uint32_t call;
} manxflow_origin;

typedef struct {
    manxflow_status status;
    bool is_message;
    bool is_late;
    uint32_t tenant;
    const void *data;
    size_t size;
    const char *error;  /* Empty unless it failed. It names the stage. */
    const char *method; /* Empty unless it is an RPC. */
    void *context;
    manxflow_origin origin;
} manxflow_result;

/* Zero is the default of every field. */
typedef struct {
    const void *data; /* It must stay as it is until the result has been released. */
    size_t size;
    void *context;
    bool is_message;  /* The data came from a manxflow_builder or from a result that was one. */
    uint8_t priority; /* Higher goes first. */
    uint32_t tenant;
    uint32_t queue;       /* Where the result goes, unless a `balance` step chooses. */
    uint32_t deadline_us; /* From now. Within a priority, the earliest goes first. */
    size_t max_bytes;     /* Lowers the flow's limit. */
    const char *method;
    manxflow_origin origin;
    void *destination; /* Where a trace that ends with `copy` puts its result. */
    size_t destination_size;
    /* Gets the result in place of a queue, on any thread, perhaps before submit returns. */
    void (*done)(manxflow_result *result);
    uint64_t reserved[4];
} manxflow_request;

/* On MANXFLOW_OK there will be exactly one result. Small work is done before this returns. */
manxflow_status manxflow_submit(manxflow *flow, const manxflow_trace *trace,
                                const manxflow_request *request, manxflow_error *error);
/* Submits and waits, doing the CPU's part on this thread. NULL if it was not accepted. */
manxflow_result *manxflow_run(manxflow *flow, const manxflow_trace *trace,
                              const manxflow_request *request, manxflow_error *error);
/* The queue's oldest result, or NULL after the timeout. A negative one never comes. */
manxflow_result *manxflow_wait(manxflow *flow, uint32_t queue, int timeout_ms);
/* For poll(): readable while the queue has results. The flow owns it. -1 on failure. */
int manxflow_queue_fd(manxflow *flow, uint32_t queue);
void manxflow_release(manxflow_result *result);

/* The network. The flow takes over each socket, and closes it even if it refuses it. */

typedef enum {
    MANXFLOW_TAGGED, /* A length and a tag, 32 bits each. Replies come in any order. */
    MANXFLOW_LENGTH, /* A length of 32 bits. Replies come in order. */
    MANXFLOW_HTTP,   /* For a peer: HTTP/1.1, with nothing added. */
} manxflow_framing;

/* Runs `trace` on each frame from a connected socket, or from all that a listening one accepts. */
manxflow_status manxflow_serve(manxflow *flow, int socket, manxflow_framing framing,
                               const manxflow_trace *trace, uint32_t tenant, manxflow_error *error);
/* Makes a connected socket the peer of `send to=NAME`, in place of any that it had. */
manxflow_status manxflow_connect(manxflow *flow, const char *name, int socket,
                                 manxflow_framing framing, manxflow_error *error);
/* Runs `trace` on each packet from a DPDK port. */
manxflow_status manxflow_serve_port(manxflow *flow, uint16_t port, const manxflow_trace *trace,
                                    uint32_t tenant, manxflow_error *error);

/* Messages: what `parse` makes and `serialize` takes. Their bytes are not for storing or sending.
 */

typedef enum {
    MANXFLOW_ABSENT,
    MANXFLOW_NULL,
    MANXFLOW_BOOL,
    MANXFLOW_INT,
    MANXFLOW_UINT, /* Only above INT64_MAX. */
    MANXFLOW_REAL,
    MANXFLOW_TEXT, /* UTF-8, with no NUL after it. */
    MANXFLOW_BYTES,
    MANXFLOW_LIST,
    MANXFLOW_MAP,
} manxflow_kind;

typedef struct {
    manxflow_kind kind;
    union {
        int64_t integer; /* Also 0 or 1, for MANXFLOW_BOOL. */
        uint64_t natural;
        double real;
        size_t size;
    };
    const char *data; /* For text, bytes, lists and maps. */
} manxflow_value;

/*
 * The value at a path such as "user.emails.0". The empty path is the whole message. A backslash
 * makes the next character part of a key. There are no wildcards here.
 */
manxflow_value manxflow_get(const manxflow_result *result, const char *path);
/* Takes the first item off a list or a map. `key` may be NULL. False when none is left. */
bool manxflow_next(manxflow_value *items, manxflow_value *key, manxflow_value *item);

typedef struct manxflow_builder manxflow_builder;

manxflow_builder *manxflow_builder_new(void);
void manxflow_builder_free(manxflow_builder *builder);
/* Adds a value, with all that it holds. `key` is NULL except in a map. The last of a key stays. */
void manxflow_put(manxflow_builder *builder, const char *key, manxflow_value value);
/* Adds a list or a map, which takes what is put until manxflow_end. */
void manxflow_begin(manxflow_builder *builder, const char *key, manxflow_kind kind);
void manxflow_end(manxflow_builder *builder);
/* Points the request at the message, which the next put or begin replaces. False on misuse. */
bool manxflow_finish(manxflow_builder *builder, manxflow_request *request);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
