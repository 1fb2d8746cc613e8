/* The public calls that open, configure and close a flow. */
#include "api.h"
#include "devices/devices.h"

manxflow *manxflow_open(const char *const *settings, manxflow_error *error)
{
    manxflow *flow = calloc(1, sizeof(*flow));
    if (!flow) {
        no_memory(error);
        return NULL;
    }
    flow->traces.flow = flow;
    if (process_prepare(error) && settings_read(&flow->settings, settings, error) &&
        store_add_built_ins(&flow->traces, error)) {
        manxflow_set_limit(flow, MANXFLOW_EVERY_TENANT, (uint32_t)flow->settings.tenant_limit);
        calibrate(flow);
        flow->runtime = runtime_new(flow, error);
    }
    if (flow->runtime && devices_have_backend(flow->runtime, flow->settings.backend, error))
        return flow;
    manxflow_close(flow);
    return NULL;
}

void manxflow_close(manxflow *flow)
{
    if (!flow)
        return;
    if (flow->runtime && runtime_is_ours(flow->runtime))
        runtime_free(flow->runtime);
    scratch_clear_own();
    store_free(&flow->traces);
    keyring_free(&flow->keys);
    settings_free(&flow->settings);
    free(flow);
}

manxflow_status manxflow_set_key(manxflow *flow, uint32_t tenant, const char *name, const void *key,
                                 size_t size, manxflow_error *error)
{
    manxflow_error ignored;
    error = error ? error : &ignored;
    struct span bytes = {key, size};
    return keyring_set(&flow->keys, tenant, name ? name : DEFAULT_KEY, bytes, error)
               ? MANXFLOW_OK
               : error->status;
}

manxflow_status manxflow_set_limit(manxflow *flow, uint32_t tenant, uint32_t requests)
{
    if (tenant >= MANXFLOW_TENANTS && tenant != MANXFLOW_EVERY_TENANT)
        return MANXFLOW_INVALID;
    for (uint32_t each = 0; each < MANXFLOW_TENANTS; each++)
        if (each == tenant || tenant == MANXFLOW_EVERY_TENANT)
            flow->limits[each] = requests;
    return MANXFLOW_OK;
}
