/* Jobs in order of priority, then deadline, then arrival. */
#ifndef FLOW_RANKING_H
#define FLOW_RANKING_H

#include "../base.h"

/* The rank is here, so that ordering does not touch jobs that other cores wrote. */
struct ranked_job {
    uint64_t deadline_ns, arrival;
    struct job *job;
    uint32_t bytes;
    uint8_t priority;
};

/* Most jobs come in order, and go to the end of a ring. Only those that overtake go in the heap. */
struct ranking {
    struct ranked_job *ring, *heap;
    size_t capacity, ring_start, ring_size, heap_size;
};

bool ranking_init(struct ranking *ranking, size_t capacity);
void ranking_free(struct ranking *ranking);
void ranking_add(struct ranking *ranking, struct ranked_job entry);
/* For these two it must not be empty. */
const struct ranked_job *ranking_first(const struct ranking *ranking);
struct job *ranking_take(struct ranking *ranking);

#endif
