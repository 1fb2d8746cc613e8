/*
 * Running traces. A job carries its place in its trace, and whoever finishes one step starts the
 * next: there is no manager. One thread owns a job at a time, and must not touch it once it has
 * passed it on.
 */
#ifndef FLOW_RUN_H
#define FLOW_RUN_H

#include <semaphore.h>
#include <stdatomic.h>

#include "../flow.h"
#include "priority_queue.h"

#define CACHE_ALIGNED __attribute__((aligned(64)))
/* Where a job is, when that is not an engine. */
#define NO_ENGINE ENGINES

struct job {
    manxflow_result result;
    struct tenant *tenant;
    const struct step *step;
    struct span data;
    bool is_padded;
    bool is_prepared;    /* `work` is set up for the step, and only the CPU is left to do it. */
    bool is_awaited;     /* Its submitter waits on `woken`, and does the CPU's part. */
    bool is_counted;     /* Towards its tenant's limit. */
    bool was_refused;    /* By the engine of this step. */
    bool has_next_field; /* Its step has done some of the fields that a wildcard names. */
    bool is_fork, is_queued;
    bool owes_reply; /* It came from a connection, which has had no answer. */
    uint8_t priority;
    uint32_t queue;
    uint64_t deadline_ns;
    size_t backlog; /* The bytes that waited behind it when it arrived, until it is handed off. */
    size_t inbound_bytes; /* Its share of its tenant's inbound_bytes. */
    void (*done)(manxflow_result *result);
    struct buffer destination;
    struct job *next;
    struct job *parent;     /* The job that waits for this fork. */
    _Atomic unsigned forks; /* Those it waits for, and one for itself. */
    struct job *_Atomic failed_fork;
    uint32_t tag; /* Of the reply that it waits for. */
    uint64_t expires_ns;

    /* What follows is not cleared for each request. */
    struct runtime *runtime;
    struct buffer buffers[2];
    unsigned spare; /* The buffer that the data is not in. */
    struct work work;
    size_t field_mark;
    manxflow_error error;
    sem_t woken;
    struct rpc rpc;
    struct splice splice;
};

/* Jobs and their buffers stay with one tenant, so no tenant gets memory that held another's. */
struct tenant {
    uint32_t number;
    uint64_t unique_id;
    _Atomic uint32_t active;
    _Atomic size_t inbound_bytes;
    _Atomic bool is_throttled;
    pthread_mutex_t lock;
    struct job *pool;
};

struct engine_queue {
    struct runtime *runtime;
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    struct priority_queue jobs;
    _Atomic size_t size;
    unsigned threads, idle, woken; /* Those that are woken still count as idle. */
    pthread_t *thread_ids;
    bool is_stopping;
    uint64_t queued, overflowed, refused;
} CACHE_ALIGNED;

struct result_queue {
    pthread_mutex_t lock;
    pthread_cond_t has_result;
    struct job *first, *last;
    int event;             /* -1 until it is asked for. */
    _Atomic uint32_t load; /* Results that it has had, and that have not been released. */
} CACHE_ALIGNED;

/* All that a child process must make anew. */
struct runtime {
    struct engine_queue engines[ENGINES];
    manxflow *flow;
    uint64_t process;
    struct result_queue *results;
    struct devices *devices;
    unsigned offloaded_kinds; /* A bit for each that some device does. */
    _Atomic bool is_closing;
    pthread_mutex_t lock; /* For making what follows. */
    struct net *_Atomic net;
    struct port *ports;
    struct tenant *_Atomic tenants[MANXFLOW_TENANTS];
    _Atomic size_t pooled_bytes CACHE_ALIGNED;
    _Atomic uint32_t round_robin;
    _Atomic uint64_t failed_forks, dropped_packets;
};

struct runtime *runtime_new(manxflow *flow, manxflow_error *error);
void runtime_free(struct runtime *runtime);

static inline bool runtime_is_ours(const struct runtime *runtime)
{
    return runtime->process == process_generation();
}

/* jobs.c */
struct tenant *tenant_numbered(struct runtime *runtime, uint32_t number, manxflow_error *error);
/* As that, once it has checked that the trace can run on what arrives. */
struct tenant *tenant_for_inbound(struct runtime *runtime, const manxflow_trace *trace,
                                  uint32_t number, manxflow_error *error);
void tenant_free(struct tenant *tenant);
/* False if it must wait, in which case the network's thread is woken when there is room. */
bool tenant_admits_inbound(struct runtime *runtime, struct tenant *tenant);
/* Not yet counted. */
struct job *job_new(struct runtime *runtime, struct tenant *tenant, const struct step *step);
/* A counted job with its own copy of the data. */
struct job *job_new_inbound(struct runtime *runtime, struct tenant *tenant,
                            const manxflow_trace *trace, struct span data);
void job_count(struct job *job);
void job_uncount(struct job *job);
void job_uncount_bytes(struct job *job);
void job_recycle(struct job *job);
/* Empties the buffer that the data is not in. */
struct buffer *job_spare(struct job *job);
/* Makes the spare buffer the data. */
void job_swap(struct job *job);
bool job_copy_in(struct job *job, struct span data);

/* advance.c. True if the job has come to its end, and false if it has been passed on. */
bool job_advance(struct job *job, enum engine current);
/* Goes on with a job that was passed to this thread. */
void job_resume(struct job *job, enum engine current);
/* Puts the result of the stage in `work` in place, and goes to the next step. */
void job_end_stage(struct job *job);
/* Names the step in the error that the job already has. */
void job_prefix_error(struct job *job);

/* engine.c */
bool engine_init(struct engine_queue *engine, struct runtime *runtime);
bool engine_try_enqueue(struct engine_queue *engine, struct job *job, bool may_overflow);
void engine_stop(struct engine_queue *engine);
void engine_free(struct engine_queue *engine);

/* results.c */
void results_init(struct result_queue *queue);
void results_free(struct result_queue *queue);
/* For a job that has come to its end. */
void job_finish(struct job *job);
/* True for the last of a job and its forks to end. */
bool job_join(struct job *job);
void job_make_result(struct job *job);
uint32_t results_choose(struct runtime *runtime, const manxflow_value *by);
/* Until results_flush_wakes, this thread's wake-ups are put off briefly, so that a worker gets a
 * batch. */
void results_defer_wakes(void);
void results_flush_wakes(void);

/* sample.c: made-up work, for measuring. */
struct sample {
    enum kind kind;
    struct buffer plain, in, out;
    struct key key;
    struct keyring keys;
};

struct sample *sample_new(enum kind kind, size_t size);
void sample_free(struct sample *sample);
uint64_t sample_cpu_ns(struct sample *sample);
/* Whether the stage could have made this of the sample. */
bool sample_is_result(struct sample *sample, struct span result);
const char *kind_stage_name(enum kind kind);

#endif
