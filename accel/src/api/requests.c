/* The public calls that submit requests and collect their results. */
#include <sys/eventfd.h>

#include "api.h"

static bool check_request(const manxflow *flow, const manxflow_trace *trace,
                          const manxflow_request *request, size_t limit, manxflow_error *error)
{
    const uint64_t *reserved = request->reserved;
    if (!trace || trace->flow != flow)
        return refuse(error, MANXFLOW_INVALID, "the trace is not one of this flow's");
    if (reserved[0] | reserved[1] | reserved[2] | reserved[3] || (request->size && !request->data))
        return refuse(error, MANXFLOW_INVALID, "the request has no data, or was not zeroed first");
    if (request->queue >= flow->settings.workers)
        return refuse(error, MANXFLOW_INVALID, "there is no queue %u; see the setting `workers`",
                      request->queue);
    if (request->method && strlen(request->method) > MAX_NAME)
        return refuse(error, MANXFLOW_INVALID, "a method's name has at most %d bytes", MAX_NAME);
    if (!(trace->takes & (request->is_message ? MESSAGE : BYTES)))
        return refuse(error, MANXFLOW_INVALID, "trace %s takes %s", trace->name,
                      request->is_message ? "bytes, not a message" : "a message, not bytes");
    if (request->size > limit)
        return refuse(error, MANXFLOW_TOO_LARGE, "the input is over the limit of %zu bytes", limit);
    return !request->is_message || message_is_valid((struct span){request->data, request->size}) ||
           refuse(error, MANXFLOW_CORRUPT, "it is not a message, with text in UTF-8");
}

static void fill(struct job *job, const manxflow_request *request)
{
    job->data = (struct span){request->data ?: "", request->size};
    job->result.is_message = request->is_message;
    job->result.context = request->context;
    job->result.origin = request->origin;
    job->rpc.answered_call = request->origin.call;
    job->priority = request->priority;
    job->queue = request->queue;
    job->done = request->done;
    job->destination.data = request->destination;
    job->destination.capacity = job->destination.limit = request->destination_size;
    if (request->deadline_us)
        job->deadline_ns = now_ns() + 1000 * (uint64_t)request->deadline_us;
    if (request->method)
        strcpy(job->rpc.method, request->method);
    if (request->max_bytes)
        job->buffers[0].limit = job->buffers[1].limit =
            min(job->buffers[0].limit, request->max_bytes);
}

static struct job *admit(manxflow *flow, const manxflow_trace *trace,
                         const manxflow_request *request, manxflow_error *error)
{
    struct runtime *runtime = runtime_of(flow, error);
    if (!runtime || !check_request(flow, trace, request, flow->settings.max_bytes, error))
        return NULL;
    struct tenant *tenant = tenant_numbered(runtime, request->tenant, error);
    if (!tenant)
        return NULL;
    uint32_t limit = flow->limits[request->tenant];
    struct job *job = job_new(runtime, tenant, trace->steps);
    if (!job) {
        no_memory(error);
        return NULL;
    }
    /* The job is counted before is_closing is read, so a close waits for it or refuses it. */
    job->is_counted = true;
    if (tenant->active++ < limit && !runtime->is_closing) {
        fill(job, request);
        return job;
    }
    if (runtime->is_closing)
        refuse(error, MANXFLOW_INVALID, "the flow is closing");
    else
        refuse(error, MANXFLOW_BUSY, "tenant %u is at its limit of %u requests", tenant->number,
               limit);
    job_uncount(job);
    job_recycle(job);
    return NULL;
}

manxflow_status manxflow_submit(manxflow *flow, const manxflow_trace *trace,
                                const manxflow_request *request, manxflow_error *error)
{
    manxflow_error ignored;
    error = error ?: &ignored;
    struct job *job = admit(flow, trace, request, error);
    if (!job)
        return error->status;
    job_resume(job, NO_ENGINE);
    return MANXFLOW_OK;
}

manxflow_result *manxflow_run(manxflow *flow, const manxflow_trace *trace,
                              const manxflow_request *request, manxflow_error *error)
{
    struct job *job = admit(flow, trace, request, error);
    if (!job)
        return NULL;
    job->is_awaited = true;
    while (!job_advance(job, NO_ENGINE))
        semaphore_wait(&job->woken);
    if (!job_join(job))
        semaphore_wait(&job->woken);
    job_make_result(job);
    job_uncount(job);
    if (error && job->error.status)
        *error = job->error;
    return &job->result;
}

static struct result_queue *queue_numbered(manxflow *flow, uint32_t number)
{
    struct runtime *runtime = runtime_of(flow, NULL);
    return runtime && number < flow->settings.workers ? &runtime->results[number] : NULL;
}

manxflow_result *manxflow_wait(manxflow *flow, uint32_t number, int timeout_ms)
{
    struct result_queue *queue = queue_numbered(flow, number);
    return queue ? results_take(queue, timeout_ms) : NULL;
}

int manxflow_queue_fd(manxflow *flow, uint32_t number)
{
    struct result_queue *queue = queue_numbered(flow, number);
    if (!queue)
        return -1;
    pthread_mutex_lock(&queue->lock);
    if (queue->event < 0)
        queue->event = eventfd(queue->jobs.first != NULL, EFD_CLOEXEC | EFD_NONBLOCK);
    int event = queue->event;
    pthread_mutex_unlock(&queue->lock);
    return event;
}

void manxflow_release(manxflow_result *result)
{
    struct job *job = (struct job *)result;
    if (job && runtime_is_ours(job->runtime))
        result_release(job);
}
