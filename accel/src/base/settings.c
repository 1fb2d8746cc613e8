#include "settings.h"

#include <sched.h>

#define NAMES                                                                                      \
    "workers, threads, queue, overflow, tenant_limit, max_bytes, inline_bytes, offload_bytes, "    \
    "backend, devices, dsa_queue, iaa, dpdk and plugins"
#define MAX_THREADS 64

static bool read_devices(struct settings *settings, const char *list, manxflow_error *error)
{
    settings->devices = 0;
    for (size_t size; *list; list += size + (list[size] == ',')) {
        size = strcspn(list, ",");
        unsigned index;
        if (!read_choice("a device", strndupa(list, min(size, 32)), "dsa, iaa, dpdk, kernel, none",
                         &index, error))
            return false;
        settings->devices |= 1u << (ON_DSA + index);
    }
    return true;
}

static bool read_text(char **setting, const char *text, manxflow_error *error)
{
    free(*setting);
    return (*setting = strdup(text)) || no_memory(error);
}

static bool read_one(struct settings *settings, const char *word, manxflow_error *error)
{
    const struct {
        const char *name;
        uint64_t *count, low, high;
    } counts[] = {
        {"workers", &settings->workers, 1, 1024},
        {"threads", &settings->threads, 1, MAX_THREADS},
        {"queue", &settings->queue, 1, 1 << 20},
        {"overflow", &settings->overflow, 0, 1 << 20},
        {"tenant_limit", &settings->tenant_limit, 1, 1 << 20},
        {"max_bytes", &settings->max_bytes, 1, 1 << 30},
        {"inline_bytes", &settings->inline_bytes, 0, 1 << 30},
        {"offload_bytes", &settings->offload_bytes, 0, 1 << 30},
    };
    const char *value;
    for (size_t i = 0; i < COUNT(counts); i++)
        if ((value = value_of(word, counts[i].name)))
            return read_count(counts[i].name, value, counts[i].low, counts[i].high, counts[i].count,
                              error);
    if ((value = value_of(word, "backend")))
        return read_choice("backend", value, BACKEND_NAMES, &settings->backend, error);
    if ((value = value_of(word, "iaa")))
        return read_choice("iaa", value, "hardware, software", &settings->is_iaa_emulated, error);
    if ((value = value_of(word, "devices")))
        return read_devices(settings, value, error);
    if ((value = value_of(word, "dsa_queue")))
        return read_text(&settings->dsa_queue, value, error);
    if ((value = value_of(word, "dpdk")))
        return read_text(&settings->dpdk, value, error);
    if ((value = value_of(word, "plugins")))
        return read_text(&settings->plugins, value, error);
    return refuse(error, MANXFLOW_INVALID, "`%.100s` is not NAME=VALUE for any of " NAMES, word);
}

bool settings_read(struct settings *settings, const char *const *words, manxflow_error *error)
{
    cpu_set_t cpus;
    size_t cpu_count = sched_getaffinity(0, sizeof(cpus), &cpus) ? MAX_THREADS : CPU_COUNT(&cpus);
    *settings = (struct settings){
        .workers = 1,
        .threads = min(cpu_count, MAX_THREADS),
        .queue = 64,
        .overflow = 1024,
        .tenant_limit = 1024,
        .max_bytes = 64 << 20,
        .inline_bytes = MEASURED,
        .offload_bytes = MEASURED,
        .devices = ~0u,
    };
    for (; words && *words; words++)
        if (!read_one(settings, *words, error))
            return false;
    if (settings->backend != ON_AUTO)
        settings->devices = 1u << settings->backend | (settings->devices & 1u << ON_DPDK);
    return true;
}

void settings_free(struct settings *settings)
{
    free(settings->dsa_queue);
    free(settings->dpdk);
    free(settings->plugins);
}
