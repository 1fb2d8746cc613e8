/* Packets from a device's port, each of which starts a job. */
#include <unistd.h>

#include "devices/devices.h"
#include "net.h"

/* Ports are polled. After this many empty polls in a row, the thread sleeps between polls. */
#define BUSY_POLLS 1000
#define IDLE_SLEEP_US 50

struct port {
    struct runtime *runtime;
    struct device *device;
    uint16_t number;
    const manxflow_trace *trace;
    struct tenant *tenant;
    pthread_t thread;
    struct port *next;
};

static void take_packet(void *argument, struct span packet)
{
    struct port *port = argument;
    struct job *job = job_new_inbound(port->runtime, port->tenant, port->trace, packet);
    if (job)
        job_resume(job, NO_ENGINE);
    else
        port->runtime->dropped_packets++;
}

/* While the tenant has no room, packets stay in the port's ring, which drops any excess. */
static void *poll_port(void *argument)
{
    struct port *port = argument;
    const struct device *device = port->device;
    for (unsigned empty = 0; !port->runtime->is_closing; empty++) {
        results_defer_wakes();
        if (tenant_admits_inbound(port->runtime, port->tenant) &&
            device->driver->receive(device->handle, port->number, take_packet, port))
            empty = 0;
        results_flush_wakes();
        if (empty > BUSY_POLLS)
            usleep(IDLE_SLEEP_US);
    }
    return NULL;
}

static bool start(struct port *port, manxflow_error *error)
{
    struct device *device = port->device;
    struct device_info info = device->info;
    pthread_mutex_lock(&device->lock);
    bool is_open = device->handle && device->driver->open_port(device->handle, port->number, &info);
    pthread_mutex_unlock(&device->lock);
    if (!is_open)
        return refuse(error, MANXFLOW_SYSTEM, "cannot use DPDK's port %u: %s", port->number,
                      info.text);
    return thread_start(&port->thread, "flow-port", poll_port, port) ||
           refuse(error, MANXFLOW_SYSTEM, "cannot start a thread: %m");
}

bool port_start(struct runtime *runtime, uint16_t number, const manxflow_trace *trace,
                struct tenant *tenant, manxflow_error *error)
{
    struct port *port = malloc(sizeof(*port));
    if (!port)
        return no_memory(error);
    *port = (struct port){runtime, &runtime->devices[ON_DPDK], number, trace, tenant, 0, NULL};
    if (!start(port, error)) {
        free(port);
        return false;
    }
    pthread_mutex_lock(&runtime->lock);
    port->next = runtime->ports;
    runtime->ports = port;
    pthread_mutex_unlock(&runtime->lock);
    return true;
}

void ports_stop(struct runtime *runtime)
{
    for (struct port *port; (port = runtime->ports); free(port)) {
        runtime->ports = port->next;
        pthread_join(port->thread, NULL);
    }
}
