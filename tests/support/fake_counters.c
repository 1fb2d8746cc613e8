/* Preloaded into the agent: every performance counter reads the file that FAKE_COUNTERS names. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>

long syscall(long number, ...)
{
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall"), words[6];
    va_list arguments;

    if (number == SYS_perf_event_open)
        return open(getenv("FAKE_COUNTERS"), O_RDONLY | O_CLOEXEC);
    va_start(arguments, number);
    for (int i = 0; i < 6; i++)
        words[i] = va_arg(arguments, long);
    va_end(arguments);
    return real(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}
