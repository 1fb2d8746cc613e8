/* An engine runs one class of stages. It is a bounded priority queue with a pool of threads. */
#include <stdio.h>

#include "jobs.h"

/* Threads take small jobs in batches, as one job takes less time than a lock and a wake-up. */
#define BATCH_JOBS 64
#define BATCH_BYTES 8192

struct batch {
    size_t count;
    struct job *jobs[BATCH_JOBS];
};

static _Thread_local struct batch *outboxes; /* Jobs for each engine, sent on after a batch. */
static _Thread_local struct runtime *outboxes_runtime;

static void push(struct engine_queue *engine, struct job *job)
{
    priority_queue_push(&engine->jobs,
                        (struct queue_entry){job->deadline_ns, engine->queued++, job,
                                             (uint32_t)job->work.in.size, job->priority});
    atomic_store_explicit(&engine->size, engine->size + 1, memory_order_relaxed);
}

static void pop_batch(struct engine_queue *engine, struct batch *batch)
{
    size_t bytes = batch->count = 0, most = min(engine->size, BATCH_JOBS);
    while (batch->count < most &&
           ((bytes += priority_queue_peek(&engine->jobs)->bytes) <= BATCH_BYTES || !batch->count))
        batch->jobs[batch->count++] = priority_queue_pop(&engine->jobs);
    atomic_store_explicit(&engine->size, engine->size - batch->count, memory_order_relaxed);
}

static void *engine_thread(void *argument);

static void add_thread(struct engine_queue *engine)
{
    static const char *const names[] = {ENGINE_NAMES};
    char name[16];
    snprintf(name, sizeof(name), "flow-%s", names[engine - engine->runtime->engines]);
    engine->threads +=
        thread_start(&engine->thread_ids[engine->threads], name, engine_thread, engine);
}

/*
 * Returns how many jobs fitted. Only jobs from another engine may use the overflow space. A new job
 * that does not fit is run by its submitter, which slows the submitter down.
 */
static size_t enqueue_jobs(struct engine_queue *engine, struct job **jobs, size_t count,
                           bool may_overflow)
{
    const struct settings *settings = &engine->runtime->flow->settings;
    pthread_mutex_lock(&engine->lock);
    size_t taken = 0;
    if (engine->size >= engine->idle && engine->threads < settings->threads)
        add_thread(engine);
    size_t room = engine->threads ? settings->queue + may_overflow * settings->overflow : 0;
    for (; taken < count && engine->size < room; taken++) {
        engine->overflowed += engine->size >= settings->queue;
        push(engine, jobs[taken]);
    }
    engine->refused += count - taken;
    bool wakes_one = taken && engine->idle > engine->woken;
    engine->woken += wakes_one;
    pthread_mutex_unlock(&engine->lock);
    if (wakes_one)
        pthread_cond_signal(&engine->has_work);
    return taken;
}

bool engine_try_enqueue(struct engine_queue *engine, struct job *job, bool may_overflow)
{
    struct batch *outbox = outboxes ? &outboxes[engine - engine->runtime->engines] : NULL;
    if (!outbox || outbox->count == BATCH_JOBS || job->runtime != outboxes_runtime)
        return enqueue_jobs(engine, &job, 1, may_overflow);
    outbox->jobs[outbox->count++] = job;
    return true;
}

/* Prefetches the next job's buffers, and the job after it, which another core wrote last. */
__attribute__((target("prfchw"))) static void prefetch(struct job *const *jobs, size_t count)
{
    for (size_t at = 0; count > 1 && at <= offsetof(struct job, error); at += 64)
        __builtin_prefetch((char *)jobs[1] + at, 1);
    if (count) {
        __builtin_prefetch(jobs[0]->work.in.data, 1);
        __builtin_prefetch(jobs[0]->work.out->data, 1);
    }
}

/* Jobs that the batch passes to the same engine are queued together, under one lock. */
static void run_batch(struct engine_queue *engine, const struct batch *batch)
{
    struct engine_queue *engines = engine->runtime->engines;
    enum engine current = (enum engine)(engine - engines);
    struct batch onward[ENGINES];
    for (size_t i = 0; i < ENGINES; i++)
        onward[i].count = 0;
    if (batch->count > 1) {
        outboxes = onward;
        outboxes_runtime = engine->runtime;
        results_defer_wakes();
    }
    for (size_t i = 0; i < batch->count; i++) {
        prefetch(batch->jobs + i + 1, batch->count - i - 1);
        engine->run(batch->jobs[i], current);
    }
    outboxes = NULL;
    results_flush_wakes();
    for (struct batch *each = onward; each < onward + ENGINES; each++) {
        if (!each->count)
            continue;
        size_t taken = enqueue_jobs(&engines[each - onward], each->jobs, each->count, true);
        for (size_t i = taken; i < each->count; i++) {
            each->jobs[i]->was_refused = true;
            engine->run(each->jobs[i], current);
        }
    }
}

static void *engine_thread(void *argument)
{
    struct engine_queue *engine = argument;
    pthread_mutex_lock(&engine->lock);
    while (engine->size || !engine->is_stopping) {
        if (!engine->size) {
            engine->idle++;
            pthread_cond_wait(&engine->has_work, &engine->lock);
            engine->idle--;
            engine->woken -= engine->woken > 0;
            continue;
        }
        struct batch batch;
        pop_batch(engine, &batch);
        bool wakes_another = engine->size && engine->idle > engine->woken;
        engine->woken += wakes_another;
        pthread_mutex_unlock(&engine->lock);
        if (wakes_another)
            pthread_cond_signal(&engine->has_work);
        run_batch(engine, &batch);
        pthread_mutex_lock(&engine->lock);
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

bool engine_init(struct engine_queue *engine, struct runtime *runtime, job_runner *run)
{
    const struct settings *settings = &runtime->flow->settings;
    engine->runtime = runtime;
    engine->run = run;
    engine->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    pthread_cond_init(&engine->has_work, NULL);
    engine->thread_ids = calloc(settings->threads, sizeof(*engine->thread_ids));
    return priority_queue_init(&engine->jobs, settings->queue + settings->overflow) &&
           engine->thread_ids;
}

void engine_stop(struct engine_queue *engine)
{
    pthread_mutex_lock(&engine->lock);
    engine->is_stopping = true;
    pthread_cond_broadcast(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
    for (unsigned i = 0; i < engine->threads; i++)
        pthread_join(engine->thread_ids[i], NULL);
}

void engine_free(struct engine_queue *engine)
{
    priority_queue_free(&engine->jobs);
    free(engine->thread_ids);
}
