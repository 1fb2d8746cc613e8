/*
 * The state of a flow and of the requests that it is running. A job is one request. It carries its
 * own position in its trace, and whichever thread finishes one step starts the next, so there is no
 * scheduler thread. One thread owns a job at a time, and must not touch it after passing it on.
 */
#pragma once

#include <stdatomic.h>

#include "base/process.h"
#include "base/settings.h"
#include "priority_queue.h"
#include "trace/trace.h"

#define CACHE_ALIGNED __attribute__((aligned(64)))
/* Stands for the current engine on a thread that belongs to none. */
#define NO_ENGINE ENGINES

struct job {
    manxflow_result result; /* First, so that manxflow_release can find the job from it. */
    struct tenant *tenant;
    const struct step *step;
    struct span data;
    bool is_padded;      /* BUFFER_PADDING bytes after `data` may be read. */
    bool is_prepared;    /* `work` is set up and no device took it, so the CPU runs the stage. */
    bool is_awaited;     /* manxflow_run waits on `woken`, and runs the CPU's stages itself. */
    bool is_counted;     /* It counts towards its tenant's limit of requests. */
    bool was_refused;    /* This step's engine was full, so the current thread runs the stage. */
    bool has_next_field; /* The step has done some, but not all, of a wildcard's fields. */
    bool is_fork, is_queued;
    bool owes_reply; /* It came from a client, which has had neither a reply nor a refusal. */
    uint8_t priority;
    uint32_t queue;
    uint64_t deadline_ns;
    size_t backlog;       /* Unread bytes behind it on its connection, which favour a hand-off. */
    size_t inbound_bytes; /* Its part of its tenant's inbound_bytes. */
    void (*done)(manxflow_result *result);
    struct buffer destination;
    struct job *next;
    struct job *parent;     /* The job that waits for this fork. */
    _Atomic unsigned forks; /* The forks that it waits for, plus one for itself. */
    struct job *_Atomic failed_fork;
    uint32_t tag; /* The tag of the frame that it waits for. */
    uint64_t expires_ns;

    /* job_new clears the fields above when it reuses a job, and keeps those below. */
    struct runtime *runtime;
    struct buffer buffers[2];
    unsigned spare; /* The index of the buffer that does not hold the data. */
    struct work work;
    size_t field_mark;
    manxflow_error error;
    sem_t woken;
    struct rpc rpc;
    struct splice splice;
};

/* First in, first out, linked by `next`. */
struct job_list {
    struct job *first, *last;
};

/* Each tenant has its own pool of jobs, so that none reuses a buffer that held another's data. */
struct tenant {
    uint32_t number;
    uint64_t unique_id;           /* Differs from that of every tenant of every flow. */
    _Atomic uint32_t active;      /* Jobs that count towards its limit. */
    _Atomic size_t inbound_bytes; /* Received from the network, and still being processed. */
    _Atomic bool is_throttled;    /* A frame is waiting for one of those two to fall. */
    pthread_mutex_t lock;
    struct job *pool;
};

/* Continues a job on the calling thread, which belongs to the engine `current`. */
typedef void job_runner(struct job *job, enum engine current);

struct engine_queue {
    struct runtime *runtime;
    job_runner *run;
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    struct priority_queue jobs;
    _Atomic size_t size;
    unsigned threads, idle, woken; /* A signalled thread counts as idle until it runs. */
    pthread_t *thread_ids;
    bool is_stopping;
    uint64_t queued, overflowed, refused;
} CACHE_ALIGNED;

struct result_queue {
    pthread_mutex_t lock;
    pthread_cond_t has_result;
    struct job_list jobs;
    int event;             /* An eventfd, or -1 until manxflow_queue_fd asks for it. */
    _Atomic uint32_t load; /* Results that were put here and have not been released. */
} CACHE_ALIGNED;

/* Jobs that other threads have passed to the network's thread. */
struct outbound_queue {
    struct job *_Atomic newest; /* A lock-free stack, which the network's thread takes whole. */
    int event;                  /* An eventfd that wakes that thread. */
};

/* A flow's threads, queues and devices. A child of fork() cannot use them, and makes its own. */
struct runtime {
    struct engine_queue engines[ENGINES];
    manxflow *flow;
    uint64_t process; /* The process_generation of the process that made it. */
    struct result_queue *results;
    struct device *devices;   /* By back end. Those before ON_DSA are unused. */
    unsigned offloaded_kinds; /* A bit for each kind of stage that some device can run. */
    _Atomic bool is_closing;
    pthread_mutex_t lock; /* Held while any of the next four is made, on its first use. */
    struct net *_Atomic net;
    struct outbound_queue *_Atomic outbound;
    struct port *ports;
    struct tenant *_Atomic tenants[MANXFLOW_TENANTS];
    _Atomic size_t pooled_bytes CACHE_ALIGNED;
    _Atomic uint32_t round_robin;
    _Atomic uint64_t failed_forks, dropped_packets;
};

/* All of this but the runtime is configuration, which a child of fork() inherits. */
struct manxflow {
    struct settings settings;
    /* The time to wake another thread and be woken by it, or 0 if that was not measured. */
    uint64_t hand_off_ns;
    /* By engine: a stage with less input than this runs on the thread that reaches it. */
    size_t inline_bytes[ENGINES];
    struct runtime *_Atomic runtime;
    struct trace_store traces;
    _Atomic uint32_t limits[MANXFLOW_TENANTS];
    struct keyring keys;
};
