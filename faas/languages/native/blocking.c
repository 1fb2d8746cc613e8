/*
 * Wraps the C library's blocking functions (through LD_PRELOAD) and tells the server when a
 * call blocks and wakes. Each wrapper passes its arguments on unchanged. Waits that bypass these
 * functions are found, later, when the server samples /proc.
 */
#undef _FORTIFY_SOURCE
#include "ring.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Defines `name` so that the real function counts as blocked time when `will_wait` holds. */
#define WRAP(type, name, parameters, arguments, will_wait)                                         \
    WRAP_AFTER((void)0, type, name, parameters, arguments, will_wait)

#define WRAP_AFTER(first, type, name, parameters, arguments, will_wait)                            \
    EXPORTED type name parameters                                                                  \
    {                                                                                              \
        static type(*_Atomic real) parameters;                                                     \
        if (real == NULL)                                                                          \
            real = dlsym(RTLD_NEXT, #name);                                                        \
        int saved_errno = errno;                                                                   \
        first;                                                                                     \
        bool blocks = ring_in_call() && (will_wait);                                               \
        errno = saved_errno;                                                                       \
        if (!blocks)                                                                               \
            return real arguments;                                                                 \
        ring_block();                                                                              \
        type result = real arguments;                                                              \
        ring_wake();                                                                               \
        return result;                                                                             \
    }

static bool none_ready(struct pollfd *fds, nfds_t count)
{
    return syscall(SYS_poll, fds, count, 0) == 0;
}

static bool not_ready(int fd, short events)
{
    return none_ready(&(struct pollfd){.fd = fd, .events = events}, 1);
}

static bool is_blocking(int fd)
{
    return !(fcntl(fd, F_GETFL) & O_NONBLOCK);
}

static bool io_waits(int fd, short events, int flags)
{
    return !(flags & MSG_DONTWAIT) && not_ready(fd, events) && is_blocking(fd);
}

static bool is_taken(sem_t *semaphore)
{
    int value = 0;
    return sem_getvalue(semaphore, &value) == 0 && value <= 0;
}

static bool is_zero(const struct timespec *time)
{
    return time != NULL && time->tv_sec == 0 && time->tv_nsec == 0;
}

/* clang-format off */
WRAP(int, nanosleep, (const struct timespec *time, struct timespec *left), (time, left),
     !is_zero(time))
WRAP(int, clock_nanosleep,
     (clockid_t clock, int flags, const struct timespec *time, struct timespec *left),
     (clock, flags, time, left), !is_zero(time))
WRAP(int, usleep, (useconds_t time), (time), time > 0)
WRAP(unsigned, sleep, (unsigned time), (time), time > 0)
WRAP(int, pause, (void), (), true)

WRAP(int, poll, (struct pollfd *fds, nfds_t count, int timeout), (fds, count, timeout),
     timeout != 0 && none_ready(fds, count))
WRAP(int, ppoll,
     (struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask),
     (fds, count, timeout, mask), !is_zero(timeout) && none_ready(fds, count))
WRAP(int, select, (int count, fd_set *in, fd_set *out, fd_set *other, struct timeval *timeout),
     (count, in, out, other, timeout), timeout == NULL || timeout->tv_sec || timeout->tv_usec)
WRAP(int, epoll_wait, (int fd, struct epoll_event *events, int count, int timeout),
     (fd, events, count, timeout), timeout != 0 && not_ready(fd, POLLIN))
WRAP(int, epoll_pwait,
     (int fd, struct epoll_event *events, int count, int timeout, const sigset_t *mask),
     (fd, events, count, timeout, mask), timeout != 0 && not_ready(fd, POLLIN))

/* What _FORTIFY_SOURCE turns these calls into. */
WRAP(int, __poll_chk, (struct pollfd *fds, nfds_t count, int timeout, size_t room),
     (fds, count, timeout, room), timeout != 0 && none_ready(fds, count))
WRAP(ssize_t, __read_chk, (int fd, void *data, size_t size, size_t room), (fd, data, size, room),
     io_waits(fd, POLLIN, 0))
WRAP(ssize_t, __recv_chk, (int fd, void *data, size_t size, size_t room, int flags),
     (fd, data, size, room, flags), io_waits(fd, POLLIN, flags))

WRAP(ssize_t, read, (int fd, void *data, size_t size), (fd, data, size), io_waits(fd, POLLIN, 0))
WRAP(ssize_t, readv, (int fd, const struct iovec *parts, int count), (fd, parts, count),
     io_waits(fd, POLLIN, 0))
WRAP(ssize_t, recv, (int fd, void *data, size_t size, int flags), (fd, data, size, flags),
     io_waits(fd, POLLIN, flags))
WRAP(ssize_t, recvfrom,
     (int fd, void *data, size_t size, int flags, __SOCKADDR_ARG peer, socklen_t *peer_size),
     (fd, data, size, flags, peer, peer_size), io_waits(fd, POLLIN, flags))
WRAP(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags), (fd, message, flags),
     io_waits(fd, POLLIN, flags))
WRAP(ssize_t, send, (int fd, const void *data, size_t size, int flags), (fd, data, size, flags),
     io_waits(fd, POLLOUT, flags))
WRAP(int, accept4, (int fd, __SOCKADDR_ARG peer, socklen_t *peer_size, int flags),
     (fd, peer, peer_size, flags), io_waits(fd, POLLIN, 0))
WRAP(int, accept, (int fd, __SOCKADDR_ARG peer, socklen_t *peer_size), (fd, peer, peer_size),
     io_waits(fd, POLLIN, 0))
WRAP_AFTER(ring_mark_connection(fd, peer.__sockaddr__, peer_size),
     int, connect, (int fd, __CONST_SOCKADDR_ARG peer, socklen_t peer_size), (fd, peer, peer_size),
     is_blocking(fd))
WRAP(int, getaddrinfo,
     (const char *host, const char *service, const struct addrinfo *hints, struct addrinfo **found),
     (host, service, hints, found), true)

WRAP(pid_t, wait, (int *status), (status), true)
WRAP(pid_t, waitpid, (pid_t pid, int *status, int flags), (pid, status, flags), !(flags & WNOHANG))
WRAP(int, waitid, (idtype_t kind, id_t id, siginfo_t *info, int flags), (kind, id, info, flags),
     !(flags & WNOHANG))

WRAP(int, sem_wait, (sem_t *semaphore), (semaphore), is_taken(semaphore))
WRAP(int, sem_timedwait, (sem_t *semaphore, const struct timespec *until), (semaphore, until),
     is_taken(semaphore))
WRAP(int, sem_clockwait, (sem_t *semaphore, clockid_t clock, const struct timespec *until),
     (semaphore, clock, until), is_taken(semaphore))
WRAP(int, pthread_join, (pthread_t thread, void **value), (thread, value), true)
WRAP(int, flock, (int fd, int operation), (fd, operation), !(operation & (LOCK_NB | LOCK_UN)))
/* clang-format on */
