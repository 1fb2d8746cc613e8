/* A stage's working memory, and room for its output. */
#include <pthread.h>

#include "stage.h"

static _Thread_local struct scratch own;
static pthread_key_t exit_key;

void scratch_clear_own(void)
{
    cipher_clear(&own);
    deflate_clear(&own);
    zstd_clear(&own);
    json_reader_free(own.json);
    buffer_free(&own.padded);
    buffer_free(&own.records);
    buffer_free(&own.between);
    own = (struct scratch){0};
}

static void on_thread_exit(void *unused)
{
    (void)unused;
    scratch_clear_own();
}

static void make_key(void)
{
    pthread_key_create(&exit_key, on_thread_exit);
}

struct scratch *scratch_for(uint64_t owner)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (own.owner != owner) {
        scratch_clear_own();
        own.owner = owner;
        pthread_once(&once, make_key);
        pthread_setspecific(exit_key, &own);
    }
    return &own;
}

static size_t room_allowed(const struct buffer *out)
{
    return out->limit - min(out->size, out->limit);
}

size_t work_room(const struct work *work)
{
    return min(work->out->capacity - work->out->size, room_allowed(work->out));
}

bool work_make_room(struct work *work, size_t wanted)
{
    return buffer_reserve(work->out, min(wanted, room_allowed(work->out))) ||
           no_memory(work->error);
}

bool work_grow_room(struct work *work)
{
    if (work_room(work) < room_allowed(work->out))
        return work_make_room(work, 4 * work_room(work) + 4096);
    work->out->status = MANXFLOW_TOO_LARGE;
    return buffer_check(work->out, work->error);
}
