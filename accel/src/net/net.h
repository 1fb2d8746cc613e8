/* The network: one thread a flow, on io_uring, which starts when it is first needed. */
#ifndef FLOW_NET_H
#define FLOW_NET_H

#include "../run/run.h"

/* Passes on a job that is at a `send`. False, with the job's error, if there is no network. */
bool net_send(struct job *job);
/* As net_send. A job that has failed sends a refusal to where it came from. */
void net_post(struct net *net, struct job *job);
void net_wake(struct net *net);
/* When this returns nothing more arrives, and nothing waits for a reply. `net` may be NULL. */
void net_begin_closing(struct net *net);
void net_free(struct net *net);

#endif
