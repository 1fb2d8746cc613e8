/*
 * Preloaded into the agent, as a CPU with four counters: cycles, instructions, cache references
 * and cache misses. The file that FAKE_COUNTERS names has their values, as 64-bit words in that
 * order. It refuses what perf_event_open(2) refuses, and any mode that it does not imitate.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COUNTERS (PERF_COUNT_HW_CACHE_MISSES + 1)
#define MAX_FDS 4096

/* By the leader's descriptor. Any other descriptor has a size of 0. */
static struct group {
    int size;
    pid_t tid;
    uint64_t events[COUNTERS];
} groups[MAX_FDS];

static struct group *group_led_by(int fd)
{
    return fd >= 0 && fd < MAX_FDS && groups[fd].size ? &groups[fd] : NULL;
}

static int refusal(const struct perf_event_attr *attr, pid_t tid, int cpu, int leader)
{
    const struct group *group = group_led_by(leader);

    if (attr->size < PERF_ATTR_SIZE_VER0)
        return E2BIG;
    if (attr->type != PERF_TYPE_HARDWARE || attr->config >= COUNTERS)
        return ENOENT;
    if (attr->read_format != PERF_FORMAT_GROUP || attr->disabled || attr->exclude_user)
        return EINVAL;
    if (tid <= 0 || cpu != -1)
        return EINVAL;
    if (kill(tid, 0))
        return errno;
    if (leader != -1 && !group)
        return EBADF;
    return group && (group->tid != tid || group->size == COUNTERS) ? EINVAL : 0;
}

static int open_counter(const struct perf_event_attr *attr, pid_t tid, int cpu, int leader)
{
    if ((errno = refusal(attr, tid, cpu, leader)))
        return -1;
    int fd = open(getenv("FAKE_COUNTERS"), O_RDONLY | O_CLOEXEC);
    if (fd < 0 || fd >= MAX_FDS)
        abort();
    struct group *group = &groups[leader == -1 ? fd : leader];
    group->tid = tid;
    group->events[group->size++] = attr->config;
    return fd;
}

long syscall(long number, ...)
{
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall"), words[6];
    va_list arguments;

    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        words[i] = va_arg(arguments, long);
    va_end(arguments);
    if (number == SYS_perf_event_open)
        return open_counter((void *)words[0], words[1], words[2], words[3]);
    return real(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}

/* A leader gives the size of its group, and then each member's value in the order of opening. */
ssize_t read(int fd, void *buffer, size_t room)
{
    const struct group *group = group_led_by(fd);
    uint64_t values[COUNTERS] = {0}, reply[1 + COUNTERS];

    if (!group)
        return syscall(SYS_read, fd, buffer, room);
    size_t length = (1 + group->size) * sizeof(uint64_t);
    if (room < length) {
        errno = ENOSPC;
        return -1;
    }
    if (pread(fd, values, sizeof(values), 0) < 0)
        return -1;
    reply[0] = group->size;
    for (int i = 0; i < group->size; i++)
        reply[1 + i] = values[group->events[i]];
    memcpy(buffer, reply, length);
    return length;
}

int close(int fd)
{
    if (group_led_by(fd))
        groups[fd].size = 0;
    return syscall(SYS_close, fd);
}
