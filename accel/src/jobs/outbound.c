/* Passing jobs to the network's thread. */
#include <sys/eventfd.h>

#include "jobs.h"

static _Thread_local struct outbound_queue *consumed_here;

void outbound_set_consumer(struct outbound_queue *queue)
{
    consumed_here = queue;
}

void outbound_wake(struct outbound_queue *queue)
{
    eventfd_write(queue->event, 1);
}

void outbound_push(struct outbound_queue *queue, struct job *job)
{
    struct job *before = atomic_load_explicit(&queue->newest, memory_order_relaxed);
    do
        job->next = before;
    while (!atomic_compare_exchange_weak(&queue->newest, &before, job));
    if (!before && consumed_here != queue)
        outbound_wake(queue);
}
