/*
 * delay PORT MICROSECONDS MBIT: relays loopback connections to PORT, and holds every reply that
 * long. Replies share a link of MBIT megabits a second, unless that is 0. It prints its own port.
 * Both ends must keep reading.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#define MAX_FILES 4096
#define MAX_EVENTS 256
#define SECOND_NS 1000000000

/* A chunk with no bytes closes its connection. */
struct chunk {
    struct chunk *next;
    int64_t due_ns;
    int to;
    size_t size;
    char bytes[];
};

static struct {
    int peer;
    bool is_server;
} ends[MAX_FILES];
static struct chunk *first, **last = &first;
static int poller, timer;
static int64_t delay_ns, link_mbit, link_free_ns;

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

static void watch(int fd)
{
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    if (fd < 0 || fd >= MAX_FILES || epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event))
        err(1, "cannot watch a descriptor");
}

static void pair(int client, const struct sockaddr_in *target)
{
    int server = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (connect(server, target, sizeof(*target)))
        err(1, "cannot connect");
    for (int side = 0; side < 2; side++) {
        int fd = side ? server : client;
        watch(fd);
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
        ends[fd].peer = side ? client : server;
        ends[fd].is_server = side;
    }
}

static void hold(int to, const char *bytes, size_t size)
{
    struct chunk *chunk = malloc(sizeof(*chunk) + size);
    if (!chunk)
        err(1, "cannot hold a reply");
    int64_t now = now_ns();
    if (link_free_ns < now)
        link_free_ns = now;
    if (link_mbit)
        link_free_ns += size * 8 * 1000 / link_mbit;
    *chunk = (struct chunk){.due_ns = link_free_ns + delay_ns, .to = to, .size = size};
    memcpy(chunk->bytes, bytes, size);
    *last = chunk;
    last = &chunk->next;
}

static void relay(int fd)
{
    static char bytes[256 << 10];
    ssize_t size = read(fd, bytes, sizeof(bytes));
    if (size <= 0)
        epoll_ctl(poller, EPOLL_CTL_DEL, fd, NULL);
    if (ends[fd].is_server)
        hold(ends[fd].peer, bytes, size > 0 ? size : 0);
    else if (size > 0)
        send(ends[fd].peer, bytes, size, MSG_NOSIGNAL);
    else
        shutdown(ends[fd].peer, SHUT_WR);
}

static void release_due(void)
{
    static int64_t set_for_ns;
    while (first && first->due_ns <= now_ns()) {
        struct chunk *chunk = first;
        if (chunk->size) {
            send(chunk->to, chunk->bytes, chunk->size, MSG_NOSIGNAL);
        } else {
            close(ends[chunk->to].peer);
            close(chunk->to);
        }
        if (!(first = chunk->next))
            last = &first;
        free(chunk);
    }
    /* Setting the timer also clears its last expiry, and zero stops it. */
    int64_t due_ns = first ? first->due_ns : 0;
    struct itimerspec expiry = {.it_value = {due_ns / SECOND_NS, due_ns % SECOND_NS}};
    if (due_ns != set_for_ns)
        timerfd_settime(timer, TFD_TIMER_ABSTIME, &expiry, NULL);
    set_for_ns = due_ns;
}

int main(int count, char **arguments)
{
    if (count != 4)
        errx(2, "usage: delay PORT MICROSECONDS MBIT");
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr_in target = own;
    socklen_t size = sizeof(own);
    target.sin_port = htons(atoi(arguments[1]));
    delay_ns = atoll(arguments[2]) * 1000;
    link_mbit = atoll(arguments[3]);

    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, &own, size) || listen(listener, MAX_FILES) ||
        getsockname(listener, &own, &size))
        err(1, "cannot listen");
    poller = epoll_create1(0);
    timer = timerfd_create(CLOCK_MONOTONIC, 0);
    watch(listener);
    watch(timer);
    printf("%d\n", ntohs(own.sin_port));
    fflush(stdout);

    for (;;) {
        struct epoll_event events[MAX_EVENTS];
        int ready = epoll_wait(poller, events, MAX_EVENTS, -1);
        for (int index = 0; index < ready; index++) {
            int fd = events[index].data.fd;
            if (fd == listener)
                pair(accept(listener, NULL, NULL), &target);
            else if (fd != timer)
                relay(fd);
        }
        release_due();
    }
}
