/*
 * crowd THREADS PERIOD_US: a process of that many threads. The first wakes once a period, or spins
 * if that is zero, and the others sleep. It prints a line once they have all started.
 */
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define STACK_BYTES (128 << 10)

static void *rest(void *unused)
{
    for (;;)
        pause();
    return unused;
}

int main(int argc, char **argv)
{
    pthread_attr_t attributes;
    pthread_t thread;

    if (argc != 3)
        errx(2, "usage: crowd THREADS PERIOD_US");
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (int i = 1; i < atoi(argv[1]); i++)
        if (pthread_create(&thread, &attributes, rest, NULL))
            errx(1, "cannot start thread %d", i);
    puts("ready");
    fflush(stdout);
    for (int period_us = atoi(argv[2]);;)
        if (period_us)
            usleep(period_us);
}
