#include "priority_queue.h"

bool priority_queue_init(struct priority_queue *queue, size_t capacity)
{
    *queue =
        (struct priority_queue){malloc(2 * capacity * sizeof(*queue->ring)), .capacity = capacity};
    queue->heap = queue->ring ? queue->ring + capacity : NULL;
    return queue->ring;
}

void priority_queue_free(struct priority_queue *queue)
{
    free(queue->ring);
}

static bool precedes(const struct queue_entry *one, const struct queue_entry *other)
{
    if (one->priority != other->priority)
        return one->priority > other->priority;
    if (one->deadline_ns != other->deadline_ns)
        return one->deadline_ns < other->deadline_ns;
    return one->arrival < other->arrival;
}

static size_t ring_index(const struct priority_queue *queue, size_t index)
{
    size_t place = queue->ring_start + index;
    return place < queue->capacity ? place : place - queue->capacity;
}

void priority_queue_push(struct priority_queue *queue, struct queue_entry entry)
{
    size_t at = queue->ring_size;
    if (!at || !precedes(&entry, &queue->ring[ring_index(queue, at - 1)])) {
        queue->ring[ring_index(queue, queue->ring_size++)] = entry;
        return;
    }
    struct queue_entry *heap = queue->heap;
    for (at = queue->heap_size++; at && precedes(&entry, &heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

/* Every job in the heap precedes the ring's last, so the ring is never empty before the heap. */
const struct queue_entry *priority_queue_peek(const struct priority_queue *queue)
{
    const struct queue_entry *oldest = &queue->ring[queue->ring_start];
    return queue->heap_size && precedes(queue->heap, oldest) ? queue->heap : oldest;
}

struct job *priority_queue_pop(struct priority_queue *queue)
{
    const struct queue_entry *first = priority_queue_peek(queue);
    struct queue_entry *heap = queue->heap;
    struct job *job = first->job;
    if (first != heap) {
        queue->ring_start = ring_index(queue, 1);
        queue->ring_size--;
        return job;
    }
    size_t size = --queue->heap_size, at = 0;
    for (size_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && precedes(&heap[child + 1], &heap[child]);
        if (!precedes(&heap[child], &heap[size]))
            break;
        heap[at] = heap[child];
    }
    heap[at] = heap[size];
    return job;
}
