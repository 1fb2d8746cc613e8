/*
 * Jobs' way in from the network and out to it. All of a flow's sockets share one thread, on
 * io_uring, which starts with the first socket. Each DPDK port has a thread of its own.
 */
#pragma once

#include "run/run.h"

/* Once this returns, no frame starts a job and no job waits for a reply. `net` may be NULL. */
void net_begin_closing(struct net *net);
void net_free(struct net *net);

bool port_start(struct runtime *runtime, uint16_t number, const manxflow_trace *trace,
                struct tenant *tenant, manxflow_error *error);
/* Joins the ports' threads, which end when the runtime is closing. */
void ports_stop(struct runtime *runtime);
