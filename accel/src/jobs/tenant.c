/* Tenants, and the limits on how much work each may have under way. */
#include "jobs.h"

/* More of one tenant's input than this would only evict itself from the CPU's caches. */
#define MAX_INBOUND_BYTES (1 << 20)

struct tenant *tenant_numbered(struct runtime *runtime, uint32_t number, manxflow_error *error)
{
    if (number >= MANXFLOW_TENANTS) {
        refuse(error, MANXFLOW_INVALID, "tenants are numbered below %d", MANXFLOW_TENANTS);
        return NULL;
    }
    struct tenant *tenant = runtime->tenants[number];
    if (tenant)
        return tenant;
    pthread_mutex_lock(&runtime->lock);
    if (!(tenant = runtime->tenants[number]) && (tenant = malloc(sizeof(*tenant)))) {
        *tenant = (struct tenant){number, next_unique_id(), .lock = PTHREAD_MUTEX_INITIALIZER};
        runtime->tenants[number] = tenant;
    }
    pthread_mutex_unlock(&runtime->lock);
    return tenant || no_memory(error) ? tenant : NULL;
}

struct tenant *tenant_for_inbound(struct runtime *runtime, const manxflow_trace *trace,
                                  uint32_t number, manxflow_error *error)
{
    if (trace && trace->flow == runtime->flow && trace->takes & BYTES)
        return tenant_numbered(runtime, number, error);
    refuse(error, MANXFLOW_INVALID, "the trace must be one of this flow's that takes bytes");
    return NULL;
}

/*
 * Whether the tenant uses under 1/`share` of its allowance for input from the network. That
 * allowance is half of its limit of requests, which leaves the other half for the responses.
 */
static bool is_below(const struct runtime *runtime, const struct tenant *tenant, unsigned share)
{
    uint32_t limit = runtime->flow->limits[tenant->number];
    return (uint64_t)tenant->active * 2 * share < limit &&
           tenant->inbound_bytes < MAX_INBOUND_BYTES / share;
}

bool tenant_admits_inbound(struct runtime *runtime, struct tenant *tenant)
{
    if (is_below(runtime, tenant, 1))
        return true;
    tenant->is_throttled = true;
    return is_below(runtime, tenant, 1);
}

static void unthrottle_if_room(struct runtime *runtime, struct tenant *tenant)
{
    if (tenant->is_throttled && is_below(runtime, tenant, 2) &&
        atomic_exchange(&tenant->is_throttled, false) && runtime->outbound)
        outbound_wake(runtime->outbound);
}

void job_count(struct job *job)
{
    job->tenant->active++;
    job->is_counted = true;
}

void job_uncount_bytes(struct job *job)
{
    if (job->inbound_bytes) {
        job->tenant->inbound_bytes -= job->inbound_bytes;
        job->inbound_bytes = 0;
        unthrottle_if_room(job->runtime, job->tenant);
    }
}

void job_uncount(struct job *job)
{
    if (job->is_counted) {
        job->is_counted = false;
        job_uncount_bytes(job);
        job->tenant->active--;
        unthrottle_if_room(job->runtime, job->tenant);
    }
}
