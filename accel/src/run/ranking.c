#include "ranking.h"

bool ranking_init(struct ranking *ranking, size_t capacity)
{
    *ranking =
        (struct ranking){malloc(2 * capacity * sizeof(*ranking->ring)), .capacity = capacity};
    ranking->heap = ranking->ring ? ranking->ring + capacity : NULL;
    return ranking->ring;
}

void ranking_free(struct ranking *ranking)
{
    free(ranking->ring);
}

static bool goes_before(const struct ranked_job *one, const struct ranked_job *other)
{
    if (one->priority != other->priority)
        return one->priority > other->priority;
    if (one->deadline_ns != other->deadline_ns)
        return one->deadline_ns < other->deadline_ns;
    return one->arrival < other->arrival;
}

static size_t ring_place(const struct ranking *ranking, size_t index)
{
    size_t place = ranking->ring_start + index;
    return place < ranking->capacity ? place : place - ranking->capacity;
}

void ranking_add(struct ranking *ranking, struct ranked_job entry)
{
    size_t at = ranking->ring_size;
    if (!at || !goes_before(&entry, &ranking->ring[ring_place(ranking, at - 1)])) {
        ranking->ring[ring_place(ranking, ranking->ring_size++)] = entry;
        return;
    }
    struct ranked_job *heap = ranking->heap;
    for (at = ranking->heap_size++; at && goes_before(&entry, &heap[(at - 1) / 2]);
         at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

/* All in the heap go before the ring's last, so the ring is never the one to be empty. */
const struct ranked_job *ranking_first(const struct ranking *ranking)
{
    const struct ranked_job *oldest = &ranking->ring[ranking->ring_start];
    return ranking->heap_size && goes_before(ranking->heap, oldest) ? ranking->heap : oldest;
}

struct job *ranking_take(struct ranking *ranking)
{
    const struct ranked_job *first = ranking_first(ranking);
    struct ranked_job *heap = ranking->heap;
    struct job *job = first->job;
    if (first != heap) {
        ranking->ring_start = ring_place(ranking, 1);
        ranking->ring_size--;
        return job;
    }
    size_t size = --ranking->heap_size, at = 0;
    for (size_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && goes_before(&heap[child + 1], &heap[child]);
        if (!goes_before(&heap[child], &heap[size]))
            break;
        heap[at] = heap[child];
    }
    heap[at] = heap[size];
    return job;
}
