/* Finding, opening, describing and closing devices. */
#include <dlfcn.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <link.h>
#include <unistd.h>

#include "devices.h"
#include "stages/sample.h"

static const char *const names[] = {
    [ON_DSA] = "dsa", [ON_IAA] = "iaa", [ON_DPDK] = "dpdk", [ON_KERNEL] = "kernel"};

/* Plugins are in PREFIX/lib/manxflow, whether this code is in PREFIX/lib or in PREFIX/bin. */
static char *plugin_path(const struct settings *settings, const char *name)
{
    char own[PATH_MAX] = "", *path;
    Dl_info info;
    struct link_map *map = NULL;
    dladdr1(names, &info, (void **)&map, RTLD_DL_LINKMAP);
    if (!settings->plugins && !realpath(map && *map->l_name ? map->l_name : "/proc/self/exe", own))
        return NULL;
    int size = settings->plugins
                   ? asprintf(&path, "%s/%s.so", settings->plugins, name)
                   : asprintf(&path, "%s/lib/manxflow/%s.so", dirname(dirname(own)), name);
    return size < 0 ? NULL : path;
}

/* A plugin is never unloaded, because DPDK cannot be. */
static const struct driver *load_plugin(const struct settings *settings, const char *name,
                                        struct device_info *info)
{
    char *path = plugin_path(settings, name);
    bool is_built = path && !access(path, F_OK);
    void *plugin = is_built ? dlopen(path, RTLD_NOW | RTLD_NODELETE) : NULL;
    const struct driver *driver = plugin ? dlsym(plugin, "manxflow_driver") : NULL;
    if (!is_built)
        EXPLAIN(info, "this build lacks it: there is no %s", path ?: "plugin");
    else if (!driver)
        EXPLAIN(info, "%s", dlerror());
    else if (driver->version != DRIVER_VERSION)
        EXPLAIN(info, "%s is from another release", path);
    free(path);
    return driver && driver->version == DRIVER_VERSION ? driver : NULL;
}

static void open_device(struct device *device, enum backend backend,
                        const struct settings *settings)
{
    if (!(settings->devices & 1u << backend))
        EXPLAIN(&device->info, "the settings leave it out");
    else if (backend == ON_DPDK && !settings->dpdk)
        EXPLAIN(&device->info, "the setting dpdk= gives it no arguments");
    else if (backend == ON_DSA || backend == ON_KERNEL)
        device->driver = backend == ON_DSA ? &dsa_driver : &kernel_driver;
    else
        device->driver = load_plugin(settings, names[backend], &device->info);
    if (device->driver && (device->handle = device->driver->open(settings, &device->info)))
        device_self_test(device, settings);
    else
        device->info.kinds = 0;
}

bool devices_open(struct runtime *runtime, offload_callback *done)
{
    if (!(runtime->devices = calloc(BACKENDS, sizeof(*runtime->devices))))
        return false;
    for (enum backend backend = ON_DSA; backend < BACKENDS; backend++) {
        struct device *device = &runtime->devices[backend];
        device->done = done;
        pthread_mutex_init(&device->lock, NULL);
        pthread_cond_init(&device->has_work, NULL);
        open_device(device, backend, &runtime->flow->settings);
        unsigned kinds = device->info.kinds;
        runtime->offloaded_kinds |=
            kinds | (kinds >> DEFLATE & 1) << GZIP | (kinds >> INFLATE & 1) << GUNZIP;
    }
    return true;
}

bool devices_have_backend(struct runtime *runtime, enum backend backend, manxflow_error *error)
{
    const struct device *device = &runtime->devices[backend];
    return backend < ON_DSA || device->info.kinds ||
           refuse(error, MANXFLOW_SYSTEM, "cannot use the back end %s: %s", names[backend],
                  device->info.text);
}

void devices_close(struct runtime *runtime)
{
    for (enum backend backend = ON_DSA; runtime->devices && backend < BACKENDS; backend++) {
        struct device *device = &runtime->devices[backend];
        pthread_mutex_lock(&device->lock);
        device->is_stopping = true;
        pthread_cond_signal(&device->has_work);
        pthread_mutex_unlock(&device->lock);
        if (device->has_poller)
            pthread_join(device->poller, NULL);
        if (device->handle && !device->has_hung)
            device->driver->close(device->handle);
    }
    free(runtime->devices);
}

static void add_device(struct buffer *out, struct device *device)
{
    const char *tier = device->info.is_hardware ? "\"hardware\"" : "\"software\"";
    buffer_print(out,
                 "{\"tier\":%s,\"reason\":", device->handle && !device->has_hung ? tier : "null");
    json_add_string(out, span_of(device->has_hung ? "it stopped answering" : device->info.text));
    buffer_add_text(out, ",\"from_bytes\":{");
    const char *comma = "";
    for (enum kind kind = COPY; kind < KINDS; kind++) {
        if (!(device->info.kinds & 1u << kind))
            continue;
        enum kind shown = kind == INFLATE && device->misses_truncation ? GUNZIP : kind;
        buffer_print(out, "%s\"%s\":", comma, kind_stage_name(shown));
        buffer_print(out, device->from_bytes[kind] == NEVER ? "null" : "%zu",
                     device->from_bytes[kind]);
        comma = ",";
    }
    const uint64_t *counts = device->outcomes;
    buffer_print(out,
                 "},\"done\":%" PRIu64 ",\"full\":%" PRIu64 ",\"faults\":%" PRIu64
                 ",\"declined\":%" PRIu64 ",\"errors\":%" PRIu64 "}",
                 counts[DONE], counts[FULL], counts[FAULTED], counts[DECLINED], counts[BROKEN]);
}

void devices_report(struct runtime *runtime, struct buffer *out)
{
    for (enum backend backend = ON_DSA; backend < BACKENDS; backend++) {
        struct device *device = &runtime->devices[backend];
        buffer_print(out, "%c\"%s\":", backend == ON_DSA ? '{' : ',', names[backend]);
        pthread_mutex_lock(&device->lock);
        add_device(out, device);
        pthread_mutex_unlock(&device->lock);
    }
    buffer_add_byte(out, '}');
}
