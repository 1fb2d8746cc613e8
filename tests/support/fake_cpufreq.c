/*
 * Preloaded into Manx, so that plain files under cpufreq/policyN refuse what the kernel's refuse.
 * It also refuses a frequency that the kernel would silently change: one outside the hardware's
 * range, or a limit that crosses the other. INT_MAX is the kernel's own value for no upper limit.
 * Each refusal is added to the file that FAKE_CPUFREQ_REFUSALS names.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The first word of another file of the same policy. It is empty if that cannot be read. */
static const char *sibling(const char *path, const char *name)
{
    static __thread char word[32];
    char other[PATH_MAX];

    snprintf(other, sizeof(other), "%.*s/%s", (int)(strrchr(path, '/') - path), path, name);
    FILE *file = fopen(other, "re");
    if (!file || fscanf(file, "%31s", word) != 1)
        word[0] = '\0';
    if (file)
        fclose(file);
    return word;
}

/* `lower` and `upper` name the files that hold the bounds. */
static bool is_between(long khz, const char *path, const char *lower, const char *upper)
{
    long least = atol(sibling(path, lower));
    long most = atol(sibling(path, upper));

    return khz >= least && (khz <= most || !most);
}

static bool accepts(const char *path, const char *text)
{
    const char *name = strrchr(path, '/') + 1;
    char *rest;
    long khz = strtol(text, &rest, 10);

    if (rest == text || (*rest && strcmp(rest, "\n")))
        return false;
    if (!strcmp(name, "scaling_min_freq"))
        return is_between(khz, path, "cpuinfo_min_freq", "scaling_max_freq");
    if (!strcmp(name, "scaling_max_freq"))
        return khz == INT_MAX || is_between(khz, path, "scaling_min_freq", "cpuinfo_max_freq");
    return !strcmp(name, "scaling_setspeed") &&
           !strcmp(sibling(path, "scaling_governor"), "userspace") &&
           is_between(khz, path, "scaling_min_freq", "scaling_max_freq");
}

static bool is_of_policy(const char *path)
{
    return strstr(path, "/cpufreq/policy");
}

/* sysfs creates no files, and a refused write must leave the old value in place. */
int open64(const char *path, int flags, ...)
{
    va_list arguments;

    va_start(arguments, flags);
    mode_t mode = va_arg(arguments, mode_t);
    va_end(arguments);
    if (is_of_policy(path))
        flags &= ~(O_CREAT | O_TRUNC);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t write(int fd, const void *bytes, size_t length)
{
    char link[32], path[PATH_MAX] = "", text[32];

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof(path) - 1) < 0 || !is_of_policy(path))
        return syscall(SYS_write, fd, bytes, length);
    snprintf(text, sizeof(text), "%.*s", (int)length, (const char *)bytes);
    if (accepts(path, text))
        return ftruncate(fd, 0) ? -1 : pwrite(fd, bytes, length, 0);

    FILE *refusals = fopen(getenv("FAKE_CPUFREQ_REFUSALS"), "ae");
    fprintf(refusals, "%s <- %.*s\n", path, (int)strcspn(text, "\n"), text);
    fclose(refusals);
    errno = EINVAL;
    return -1;
}
