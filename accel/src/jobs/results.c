/* The end of a job: joining its forks, and getting its result to the program. */
#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "jobs.h"

/* A callback that submits small work would otherwise recurse without end. */
#define MAX_NESTED_CALLBACKS 8
#define MAX_DEFERRED_WAKES 16
#define MAX_DEFERRAL_NS 200000

static _Thread_local struct {
    unsigned callback_depth;
    struct job_list callbacks; /* Finished jobs whose `done` has yet to be called. */
    bool defers_wakes;
    unsigned to_wake_count;
    uint64_t deferred_since_ns;
    struct result_queue *to_wake[MAX_DEFERRED_WAKES];
} this_thread;

void results_init(struct result_queue *queue)
{
    *queue = (struct result_queue){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, .event = -1};
    pthread_cond_init(&queue->has_result, NULL);
}

void results_free(struct result_queue *queue)
{
    if (queue->event >= 0)
        close(queue->event);
}

void results_defer_wakes(void)
{
    this_thread.defers_wakes = true;
}

static void wake_deferred(void)
{
    while (this_thread.to_wake_count)
        pthread_cond_broadcast(&this_thread.to_wake[--this_thread.to_wake_count]->has_result);
}

void results_flush_wakes(void)
{
    wake_deferred();
    this_thread.defers_wakes = false;
}

static bool defer_wake(struct result_queue *queue)
{
    if (!this_thread.defers_wakes)
        return false;
    uint64_t now = now_ns();
    if (this_thread.to_wake_count == MAX_DEFERRED_WAKES ||
        now - this_thread.deferred_since_ns > MAX_DEFERRAL_NS)
        wake_deferred();
    if (!this_thread.to_wake_count)
        this_thread.deferred_since_ns = now;
    for (unsigned i = 0; i < this_thread.to_wake_count; i++)
        if (this_thread.to_wake[i] == queue)
            return true;
    this_thread.to_wake[this_thread.to_wake_count++] = queue;
    return true;
}

static void enqueue(struct job *job)
{
    struct result_queue *queue = &job->runtime->results[job->queue];
    job->is_queued = true;
    atomic_fetch_add_explicit(&queue->load, 1, memory_order_relaxed);
    pthread_mutex_lock(&queue->lock);
    if (!queue->jobs.first && queue->event >= 0)
        eventfd_write(queue->event, 1);
    job_list_append(&queue->jobs, job);
    pthread_mutex_unlock(&queue->lock);
    if (!defer_wake(queue))
        pthread_cond_signal(&queue->has_result);
}

static void call_back(struct job *job)
{
    job_list_append(&this_thread.callbacks, job);
    if (this_thread.callback_depth == MAX_NESTED_CALLBACKS)
        return;
    this_thread.callback_depth++;
    while ((job = this_thread.callbacks.first)) {
        this_thread.callbacks.first = job->next;
        job_uncount(job);
        job->done(&job->result);
    }
    this_thread.callback_depth--;
}

bool job_join(struct job *job)
{
    return atomic_load_explicit(&job->forks, memory_order_acquire) == 1 || --job->forks == 0;
}

void job_make_result(struct job *job)
{
    struct job *failed = job->failed_fork;
    if (failed) {
        if (!job->error.status)
            job->error = failed->error;
        atomic_init(&job->failed_fork, NULL);
        job_recycle(failed);
    }
    manxflow_result *result = &job->result;
    result->status = job->error.status;
    result->data = result->status ? "" : (const void *)job->data.data;
    result->size = result->status ? 0 : job->data.size;
    result->is_message &= !result->status;
    result->is_late = job->deadline_ns != UINT64_MAX && now_ns() > job->deadline_ns;
    result->error = job->error.text;
    result->method = job->rpc.method;
    result->origin.call = job->rpc.answered_call;
}

static void deliver(struct job *job)
{
    job_make_result(job);
    if (job->is_fork) {
        job->runtime->failed_forks += job->error.status != MANXFLOW_OK;
        job_uncount(job);
        job_recycle(job);
    } else if (job->owes_reply && job->error.status) {
        /* The network's thread sends the client a refusal, and then finishes the job again. */
        atomic_init(&job->forks, 1);
        outbound_push(job->runtime->outbound, job);
    } else if (job->done) {
        call_back(job);
    } else {
        enqueue(job);
    }
}

void job_finish(struct job *job)
{
    struct job *root = job->parent ?: job, *none = NULL;
    if (job != root &&
        !(job->error.status && atomic_compare_exchange_strong(&root->failed_fork, &none, job)))
        job_recycle(job);
    if (!job_join(root))
        return;
    if (root->is_awaited)
        sem_post(&root->woken);
    else
        deliver(root);
}

uint32_t results_choose(struct runtime *runtime, const manxflow_value *by)
{
    enum { MAX_COMPARED = 8 };
    uint32_t count = (uint32_t)runtime->flow->settings.workers;
    if (count == 1)
        return 0;
    if (by) {
        struct span bytes = {(const uint8_t *)&by->natural, sizeof(by->natural)};
        uint64_t hash = crc_of(by->data ? value_span(*by) : bytes, false) * 0x9e3779b1u;
        return (uint32_t)(hash * count >> 32);
    }
    uint32_t round_robin =
        atomic_fetch_add_explicit(&runtime->round_robin, 1, memory_order_relaxed);
    uint32_t best = round_robin % count;
    for (uint32_t i = 1; i < min(count, MAX_COMPARED) && runtime->results[best].load; i++)
        if (runtime->results[(round_robin + i) % count].load < runtime->results[best].load)
            best = (round_robin + i) % count;
    return best;
}

static void await_result(struct result_queue *queue, int timeout_ms)
{
    uint64_t end_ns = now_ns() + (uint64_t)timeout_ms * 1000000;
    struct timespec end = {(time_t)(end_ns / 1000000000), (long)(end_ns % 1000000000)};
    for (int code = 0; !queue->jobs.first && code != ETIMEDOUT;)
        code = timeout_ms < 0 ? pthread_cond_wait(&queue->has_result, &queue->lock)
                              : pthread_cond_clockwait(&queue->has_result, &queue->lock,
                                                       CLOCK_MONOTONIC, &end);
}

manxflow_result *results_take(struct result_queue *queue, int timeout_ms)
{
    pthread_mutex_lock(&queue->lock);
    if (!queue->jobs.first && timeout_ms)
        await_result(queue, timeout_ms);
    struct job *job = queue->jobs.first;
    if (job && !(queue->jobs.first = job->next) && queue->event >= 0)
        eventfd_read(queue->event, &(eventfd_t){0});
    pthread_mutex_unlock(&queue->lock);
    if (!job)
        return NULL;
    job_uncount(job);
    return &job->result;
}

void result_release(struct job *job)
{
    if (job->is_queued)
        atomic_fetch_sub_explicit(&job->runtime->results[job->queue].load, 1, memory_order_relaxed);
    job_recycle(job);
}
