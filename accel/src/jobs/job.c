/* Making and reusing jobs, and the two buffers that a job's stages alternate between. */
#include "jobs.h"

#define MAX_POOLED_BYTES (64 << 20)

static void job_free(struct job *job)
{
    buffer_free(&job->buffers[0]);
    buffer_free(&job->buffers[1]);
    sem_destroy(&job->woken);
    free_wiped(job, sizeof(*job));
}

void tenant_free(struct tenant *tenant)
{
    for (struct job *job; tenant && (job = tenant->pool); job_free(job))
        tenant->pool = job->next;
    free(tenant);
}

static size_t pooled_size(const struct job *job)
{
    return sizeof(*job) + job->buffers[0].capacity + job->buffers[1].capacity;
}

struct job *job_new(struct runtime *runtime, struct tenant *tenant, const struct step *step)
{
    pthread_mutex_lock(&tenant->lock);
    struct job *job = tenant->pool;
    if (job)
        tenant->pool = job->next;
    pthread_mutex_unlock(&tenant->lock);
    if (job) {
        atomic_fetch_sub_explicit(&runtime->pooled_bytes, pooled_size(job), memory_order_relaxed);
        memset(job, 0, offsetof(struct job, runtime));
    } else if ((job = calloc(1, sizeof(*job)))) {
        job->runtime = runtime;
        sem_init(&job->woken, 0, 0);
    } else {
        return NULL;
    }
    job->tenant = tenant;
    job->result.tenant = tenant->number;
    job->step = step;
    job->deadline_ns = UINT64_MAX;
    atomic_init(&job->forks, 1);
    /* Always start with the same buffer, so that each grows only to the size of its own steps. */
    job->spare = 0;
    job->buffers[0].limit = job->buffers[1].limit = runtime->flow->settings.max_bytes;
    job->rpc.answered_call = job->rpc.awaited_call = 0;
    job->rpc.method[0] = job->error.text[0] = '\0';
    job->error.status = MANXFLOW_OK;
    return job;
}

struct job *job_new_inbound(struct runtime *runtime, struct tenant *tenant,
                            const manxflow_trace *trace, struct span data)
{
    struct job *job = job_new(runtime, tenant, trace->steps);
    if (job) {
        job_count(job);
        tenant->inbound_bytes += job->inbound_bytes = data.size;
        job_copy_in(job, data);
    }
    return job;
}

void job_recycle(struct job *job)
{
    struct tenant *tenant = job->tenant;
    _Atomic size_t *pooled = &job->runtime->pooled_bytes;
    size_t size = pooled_size(job);
    if (atomic_fetch_add_explicit(pooled, size, memory_order_relaxed) + size > MAX_POOLED_BYTES) {
        atomic_fetch_sub_explicit(pooled, size, memory_order_relaxed);
        job_free(job);
        return;
    }
    pthread_mutex_lock(&tenant->lock);
    job->next = tenant->pool;
    tenant->pool = job;
    pthread_mutex_unlock(&tenant->lock);
}

struct buffer *job_spare(struct job *job)
{
    struct buffer *spare = &job->buffers[job->spare];
    return buffer_reset(spare, spare->limit);
}

void job_swap(struct job *job)
{
    job->data = buffer_span(&job->buffers[job->spare]);
    job->is_padded = true;
    job->spare ^= 1;
}

bool job_copy_in(struct job *job, struct span data)
{
    struct buffer *spare = job_spare(job);
    buffer_add(spare, data.data, data.size);
    job_swap(job);
    return buffer_check(spare, &job->error);
}

void job_prefix_error(struct job *job)
{
    prefix_error(&job->error, "%s", job->step->location);
}
