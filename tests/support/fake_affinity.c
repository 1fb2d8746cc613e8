/*
 * Preloaded into the agent, so that threads can be pinned to cores that this machine lacks. A
 * thread that has a file masks/TID in its working folder has the mask in that file, as a cpu_set_t.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int open_mask(pid_t tid)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/cwd/masks/%d", tid, tid);
    return open(path, O_RDWR);
}

int sched_getaffinity(pid_t tid, size_t size, cpu_set_t *mask)
{
    int (*real)(pid_t, size_t, cpu_set_t *) = dlsym(RTLD_NEXT, "sched_getaffinity");
    int file = open_mask(tid);
    ssize_t count;

    if (file < 0)
        return real(tid, size, mask);
    memset(mask, 0, size);
    count = read(file, mask, size);
    close(file);
    return count < 0 ? -1 : 0;
}

/* The file is as long as the machine has cores, and a mask with none of those is refused. */
int sched_setaffinity(pid_t tid, size_t size, const cpu_set_t *mask)
{
    int (*real)(pid_t, size_t, const cpu_set_t *) = dlsym(RTLD_NEXT, "sched_setaffinity");
    int file = open_mask(tid);
    cpu_set_t online;
    ssize_t count;

    if (file < 0)
        return real(tid, size, mask);
    count = lseek(file, 0, SEEK_END);
    CPU_ZERO(&online);
    memcpy(&online, mask, count);
    count = CPU_COUNT(&online) ? pwrite(file, &online, count, 0) : -1;
    close(file);
    errno = EINVAL;
    return count < 0 ? -1 : 0;
}
