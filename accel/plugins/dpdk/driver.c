/* Starts DPDK, which a process can do only once, and passes each task to its engine. */
#include <pthread.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <stdatomic.h>
#include <unistd.h>

#include "dpdk.h"

#define MAX_ARGUMENTS 64

static const struct dpdk_engine *const engines[] = {&dpdk_mover, &dpdk_codec, &dpdk_cipher};

static struct {
    atomic_bool is_in_use;
    pid_t process;
    char *arguments, *words;
    bool is_started;
    struct device_info info;
} dpdk;

static void open_engines(struct device_info *info)
{
    EXPLAIN(info, "DPDK, with");
    for (size_t i = 0; i < COUNT(engines); i++) {
        bool is_hardware = false;
        const char *name = engines[i]->open(&is_hardware);
        size_t used = strlen(info->text);
        if (name)
            snprintf(info->text + used, sizeof(info->text) - used, " %s", name);
        info->kinds |= name ? engines[i]->kinds : 0;
        info->is_hardware |= name && is_hardware;
    }
    if (!info->kinds)
        EXPLAIN(info, "DPDK has no engine that can be used");
}

/* On a thread of its own, because DPDK pins the thread that starts it. */
static void *start_dpdk(void *unused)
{
    static char *list[MAX_ARGUMENTS + 2] = {"manxflow"};
    int count = 1;
    for (char *rest = dpdk.words;
         count <= MAX_ARGUMENTS && (list[count] = strtok_r(rest, " ", &rest));)
        count++;
    rte_openlog_stream(stderr);
    dpdk.is_started =
        rte_eal_init(count, list) >= 0 &&
        (segment_pool = rte_pktmbuf_pool_create(
             "manxflow", SEGMENTS, 0, 0, RTE_PKTMBUF_HEADROOM + SEGMENT_BYTES, SOCKET_ID_ANY));
    if (dpdk.is_started)
        open_engines(&dpdk.info);
    else
        EXPLAIN(&dpdk.info, "DPDK could not start: %s", rte_strerror(rte_errno));
    return unused;
}

static void *open_dpdk(const struct settings *settings, struct device_info *info)
{
    if (dpdk.process && dpdk.process != getpid()) {
        EXPLAIN(info, "DPDK does not survive a fork");
        return NULL;
    }
    if (atomic_exchange(&dpdk.is_in_use, true)) {
        EXPLAIN(info, "another flow of this process has DPDK");
        return NULL;
    }
    pthread_t thread;
    if (!dpdk.process) {
        dpdk.process = getpid();
        EXPLAIN(&dpdk.info, "there was not enough memory to start DPDK");
        if ((dpdk.arguments = strdup(settings->dpdk)) && (dpdk.words = strdup(settings->dpdk)) &&
            !pthread_create(&thread, NULL, start_dpdk, NULL))
            pthread_join(thread, NULL);
    }
    *info = dpdk.info;
    if (dpdk.is_started && !strcmp(dpdk.arguments, settings->dpdk))
        return &dpdk;
    if (dpdk.is_started)
        EXPLAIN(info, "this process has started DPDK with other arguments");
    dpdk.is_in_use = false;
    return NULL;
}

static const struct dpdk_engine *engine_for(const struct task *task)
{
    size_t index = 0;
    while (!(engines[index]->kinds & 1u << task->kinds[0]))
        index++;
    return engines[index];
}

static enum outcome start(void *device, unsigned slot, struct task *task)
{
    (void)device;
    return engine_for(task)->start(slot, task);
}

static enum outcome poll_slot(void *device, unsigned slot, struct task *task)
{
    (void)device;
    return engine_for(task)->poll(slot, task);
}

static void close_dpdk(void *device)
{
    (void)device;
    cipher_forget_keys();
    ports_close();
    dpdk.is_in_use = false;
}

const struct driver manxflow_driver = {
    .version = DRIVER_VERSION,
    .max_fused = 1,
    .open = open_dpdk,
    .start = start,
    .poll = poll_slot,
    .close = close_dpdk,
    .open_port = port_open,
    .receive = port_receive,
};
