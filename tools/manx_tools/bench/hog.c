/* hog MIB SECONDS: grows to that size over that time, prints a line, and keeps the memory. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: hog MIB SECONDS");
    size_t size_mib = (size_t)atol(argv[1]);
    char *memory =
        mmap(NULL, size_mib * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct timespec began;

    if (memory == MAP_FAILED)
        err(1, "mmap");
    clock_gettime(CLOCK_MONOTONIC, &began);
    for (size_t done = 0; done < size_mib; done++) {
        long due_ns = began.tv_nsec + (long)(atof(argv[2]) * 1e9 * done / size_mib);
        struct timespec due = {began.tv_sec + due_ns / 1000000000, due_ns % 1000000000};

        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
        memset(memory + done * MIB, 1, MIB);
    }
    puts("grown");
    fflush(stdout);
    pause();
}
