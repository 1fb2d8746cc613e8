/* Makes and frees a flow's runtime: its threads, queues and devices in this process. */
#include <unistd.h>

#include "api.h"
#include "devices/devices.h"
#include "net/net.h"

struct runtime *runtime_new(manxflow *flow, manxflow_error *error)
{
    size_t workers = flow->settings.workers;
    struct runtime *runtime = aligned_alloc(_Alignof(struct runtime), sizeof(*runtime));
    struct result_queue *results =
        aligned_alloc(_Alignof(struct result_queue), workers * sizeof(*results));
    if (!runtime || !results) {
        free(runtime);
        free(results);
        no_memory(error);
        return NULL;
    }
    memset(runtime, 0, sizeof(*runtime));
    runtime->flow = flow;
    runtime->process = process_generation();
    runtime->results = results;
    pthread_mutex_init(&runtime->lock, NULL);
    for (size_t i = 0; i < workers; i++)
        results_init(&results[i]);
    bool is_made = true;
    for (size_t i = 0; i < ENGINES; i++)
        is_made &= engine_init(&runtime->engines[i], runtime, job_resume);
    if (is_made && devices_open(runtime, job_resume_offloaded))
        return runtime;
    runtime_free(runtime);
    no_memory(error);
    return NULL;
}

static bool is_busy(const struct runtime *runtime)
{
    for (size_t i = 0; i < MANXFLOW_TENANTS; i++)
        if (runtime->tenants[i] && runtime->tenants[i]->active)
            return true;
    return false;
}

static void drop_results(struct runtime *runtime)
{
    for (uint32_t queue = 0; queue < runtime->flow->settings.workers; queue++)
        for (manxflow_result *result; (result = results_take(&runtime->results[queue], 0));)
            result_release((struct job *)result);
}

/* Every thread is joined before anything is freed, as one may still be using another's queue. */
void runtime_free(struct runtime *runtime)
{
    runtime->is_closing = true;
    ports_stop(runtime);
    net_begin_closing(runtime->net);
    while (drop_results(runtime), is_busy(runtime))
        usleep(200);
    for (size_t i = 0; i < ENGINES; i++)
        engine_stop(&runtime->engines[i]);
    devices_close(runtime);
    net_free(runtime->net);
    for (size_t i = 0; i < ENGINES; i++)
        engine_free(&runtime->engines[i]);
    for (size_t i = 0; i < MANXFLOW_TENANTS; i++)
        tenant_free(runtime->tenants[i]);
    for (size_t i = 0; i < runtime->flow->settings.workers; i++)
        results_free(&runtime->results[i]);
    free(runtime->results);
    free(runtime);
}

/* A child leaks its parent's runtime, whose threads are gone and may have held its locks. */
struct runtime *runtime_of(manxflow *flow, manxflow_error *error)
{
    struct runtime *runtime = flow->runtime;
    if (runtime_is_ours(runtime))
        return runtime;
    pthread_mutex_lock(&rebuild_lock);
    runtime = flow->runtime;
    if (!runtime_is_ours(runtime) && (runtime = runtime_new(flow, error)))
        flow->runtime = runtime;
    pthread_mutex_unlock(&rebuild_lock);
    return runtime;
}
