/*
 * churn THREADS OPERATIONS [FORKS]
 *
 * Threads replace random objects in one table, so that most are freed by another thread than made
 * them, and check what each holds. With FORKS, they go on until that many children have done the
 * same. It prints the number of objects that it checked.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SLOTS (1 << 17)
#define MAX_THREADS 64
#define CHILD_OPERATIONS 2000
#define CHILD_SECONDS 20

struct object {
    size_t bytes;
    unsigned char fill[];
};

static struct object *_Atomic table[SLOTS];
static atomic_long checked;
static atomic_bool is_forking;
static long operations;

static uint64_t next(uint64_t *state)
{
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return *state >> 33;
}

/* Most are small, and one in a thousand is up to 512 KiB. */
static void replace(uint64_t *state, long count)
{
    long seen = 0;

    while (count--) {
        int bits = next(state) % 1000 ? 4 + next(state) % 7 : 11 + next(state) % 9;
        size_t bytes = 1 + next(state) % (1 << bits);
        struct object *object = malloc(sizeof *object + bytes);

        object->bytes = bytes;
        memset(object->fill, bytes, bytes);
        object = atomic_exchange(&table[next(state) % SLOTS], object);
        if (!object)
            continue;
        unsigned char expected = object->bytes;
        if (object->fill[0] != expected || object->fill[object->bytes - 1] != expected)
            abort();
        free(object);
        seen++;
    }
    checked += seen;
}

static void *work(void *seed)
{
    uint64_t state = (uintptr_t)seed;

    do
        replace(&state, operations);
    while (is_forking);
    return NULL;
}

/* An inherited lock would hang the child, which the alarm then ends. */
static bool child_succeeds(uint64_t seed)
{
    int status;
    pid_t child = fork();

    if (child == 0) {
        alarm(CHILD_SECONDS);
        replace(&seed, CHILD_OPERATIONS);
        _exit(0);
    }
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

int main(int count, char **arguments)
{
    pthread_t threads[MAX_THREADS];
    long wanted = count > 2 ? atol(arguments[1]) : 0, forks = count > 3 ? atol(arguments[3]) : 0;

    if (wanted < 1 || wanted > MAX_THREADS) {
        fputs("usage: churn THREADS OPERATIONS [FORKS]\n", stderr);
        return 2;
    }
    operations = atol(arguments[2]);
    is_forking = forks > 0;
    for (long index = 0; index < wanted; index++)
        pthread_create(&threads[index], NULL, work, (void *)index);
    while (forks--) {
        if (!child_succeeds(forks)) {
            fputs("a child failed\n", stderr);
            return 1;
        }
    }
    is_forking = false;
    for (long index = 0; index < wanted; index++)
        pthread_join(threads[index], NULL);
    printf("%ld\n", checked);
    return 0;
}
