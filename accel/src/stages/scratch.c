/* The working memory that each thread keeps for its stages. */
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
