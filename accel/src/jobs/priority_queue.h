/* Jobs in order of priority, then deadline, then arrival. */
#pragma once

#include "base/base.h"

/* The sort keys are copied here, so that sorting does not read jobs that other cores wrote. */
struct queue_entry {
    uint64_t deadline_ns, arrival;
    struct job *job;
    uint32_t bytes;
    uint8_t priority;
};

/* Most jobs arrive in order, and go to the end of a ring. Only those that overtake use the heap. */
struct priority_queue {
    struct queue_entry *ring, *heap;
    size_t capacity, ring_start, ring_size, heap_size;
};

bool priority_queue_init(struct priority_queue *queue, size_t capacity);
void priority_queue_free(struct priority_queue *queue);
void priority_queue_push(struct priority_queue *queue, struct queue_entry entry);
/* For peek and pop, the queue must not be empty. */
const struct queue_entry *priority_queue_peek(const struct priority_queue *queue);
struct job *priority_queue_pop(struct priority_queue *queue);
