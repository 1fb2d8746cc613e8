/* Preloaded, it stands in for a kernel that could have 8,192 CPUs plugged in. */
#include <dlfcn.h>
#include <errno.h>
#include <sched.h>

#define POSSIBLE_CPUS 8192

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *mask)
{
    if (size * 8 < POSSIBLE_CPUS) {
        errno = EINVAL;
        return -1;
    }
    typeof(sched_getaffinity) *real = dlsym(RTLD_NEXT, "sched_getaffinity");
    return real(pid, size, mask);
}
