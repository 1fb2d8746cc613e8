/*
 * batch spin|stream THREADS CPU...: work that never ends. At each line of input it prints how much
 * CPU time it has had on the cores listed, in nanoseconds.
 */
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Several times the cache that one core can use. */
#define STREAM_BYTES (128 << 20)
#define CHUNK_BYTES (1 << 20)

static bool is_streaming;
static cpu_set_t counted;
static _Atomic int64_t counted_ns;

static void *run(void *unused)
{
    volatile uint64_t *memory = malloc(STREAM_BYTES);
    int64_t before_ns = 0;
    size_t word = 0;

    if (!memory)
        err(1, "malloc");
    for (;;) {
        struct timespec used;

        /* One read and one write of each cache line, or the same loop over a single line. */
        for (size_t line = 0; line < CHUNK_BYTES / 64; line++) {
            memory[word] += line;
            word = is_streaming ? (word + 8) % (STREAM_BYTES / 8) : 0;
        }
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
        int64_t now_ns = used.tv_sec * 1000000000LL + used.tv_nsec;
        if (CPU_ISSET(sched_getcpu(), &counted))
            counted_ns += now_ns - before_ns;
        before_ns = now_ns;
    }
    return unused;
}

int main(int argc, char **argv)
{
    pthread_t thread;

    if (argc < 4)
        errx(2, "usage: batch spin|stream THREADS CPU...");
    is_streaming = strcmp(argv[1], "stream") == 0;
    for (int i = 3; i < argc; i++)
        CPU_SET(atoi(argv[i]), &counted);
    for (int i = 0; i < atoi(argv[2]); i++)
        if (pthread_create(&thread, NULL, run, NULL))
            errx(1, "cannot start a thread");
    while (getchar() != EOF) {
        printf("%ld\n", counted_ns);
        fflush(stdout);
    }
    return 0;
}
