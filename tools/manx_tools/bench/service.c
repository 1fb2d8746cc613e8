/*
 * service STEPS SECONDS PACER_CPU WORKER_CPU...: a latency-critical service with its own clients.
 *
 * Each worker has a core and a queue. Requests arrive at random, whatever the backlog, and each is
 * a fixed amount of work over a table that fits in L2. It starts at a line of input, and prints the
 * workers' CPU time and then every latency, in nanoseconds.
 */
#include <err.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define SERVICE_NS 500000
#define LOAD 0.25
#define TABLE_ENTRIES (256 * 1024 / sizeof(uint32_t))

struct worker {
    pthread_t thread;
    int queue[2];
    int64_t *latencies_ns, cpu_ns;
    size_t served;
    volatile uint32_t result;
    uint32_t table[TABLE_ENTRIES];
};

static long steps;

static int64_t clock_ns(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void fill(struct worker *worker)
{
    for (size_t i = 0; i < TABLE_ENTRIES; i++)
        worker->table[i] = (uint32_t)lrand48();
}

/* Each step depends on the last: one load from the table, and some arithmetic. */
static void work(struct worker *worker, long count)
{
    uint32_t value = worker->result;

    for (long step = 0; step < count; step++) {
        value += worker->table[value % TABLE_ENTRIES] + (uint32_t)step;
        for (int round = 0; round < 8; round++)
            value = (value ^ value >> 15) * 0x2c1b3c6dU;
    }
    worker->result = value;
}

static void *serve(void *argument)
{
    struct worker *worker = argument;
    int64_t sent_ns;

    while (read(worker->queue[0], &sent_ns, sizeof(sent_ns)) == sizeof(sent_ns)) {
        work(worker, steps);
        worker->latencies_ns[worker->served++] = clock_ns(CLOCK_MONOTONIC) - sent_ns;
    }
    worker->cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    return NULL;
}

static void pin(pthread_t thread, const char *cpu)
{
    cpu_set_t mask;

    CPU_ZERO(&mask);
    CPU_SET(atoi(cpu), &mask);
    if (pthread_setaffinity_np(thread, sizeof(mask), &mask))
        errx(1, "cannot use core %s", cpu);
}

/* The seed is fixed, so every run sees the same arrivals. */
static void pace(struct worker *workers, int count, size_t requests)
{
    unsigned short seed[3] = {1, 2, 3};
    int64_t due_ns = clock_ns(CLOCK_MONOTONIC);

    for (size_t i = 0; i < requests; i++) {
        due_ns += (int64_t)(-log(1 - erand48(seed)) * SERVICE_NS / LOAD / count);
        struct timespec due = {due_ns / 1000000000, due_ns % 1000000000};
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
        int64_t sent_ns = clock_ns(CLOCK_MONOTONIC);
        if (write(workers[nrand48(seed) % count].queue[1], &sent_ns, sizeof(sent_ns)) < 0)
            err(1, "cannot send a request");
    }
}

int main(int argc, char **argv)
{
    if (argc < 5)
        errx(2, "usage: service STEPS SECONDS PACER_CPU WORKER_CPU...");
    int count = argc - 4;
    size_t requests = (size_t)(atof(argv[2]) * 1e9 * LOAD / SERVICE_NS) * (size_t)count;
    struct worker *workers = calloc((size_t)count, sizeof(*workers));
    int64_t cpu_ns = 0;

    steps = atol(argv[1]);
    for (int i = 0; workers && i < count; i++) {
        fill(&workers[i]);
        workers[i].latencies_ns = calloc(requests, sizeof(int64_t));
        if (!workers[i].latencies_ns || pipe(workers[i].queue) ||
            pthread_create(&workers[i].thread, NULL, serve, &workers[i]))
            err(1, "cannot start a worker");
        pin(workers[i].thread, argv[4 + i]);
    }
    /* The clients stand for other machines, so nothing here should delay them. */
    pin(pthread_self(), argv[3]);
    if (!workers || sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}))
        err(1, "cannot start the clients");
    puts("ready");
    fflush(stdout);
    if (getchar() == EOF)
        return 1;

    pace(workers, count, requests);
    for (int i = 0; i < count; i++) {
        close(workers[i].queue[1]);
        pthread_join(workers[i].thread, NULL);
        cpu_ns += workers[i].cpu_ns;
    }
    printf("%ld\n", cpu_ns);
    for (int i = 0; i < count; i++)
        for (size_t request = 0; request < workers[i].served; request++)
            printf("%ld\n", workers[i].latencies_ns[request]);
    return 0;
}
