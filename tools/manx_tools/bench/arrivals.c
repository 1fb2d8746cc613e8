/*
 * arrivals PORT PER_SECOND SECONDS SEED CONNECTIONS [ADDRESS]: sends the HTTP request on standard
 * input to loopback, or to that address, at Poisson times, whatever the backlog. Each `~` in it
 * becomes a digit of the request's serial number. For each it prints the status, or 0 for a lost
 * connection, the microseconds from when it was due, and the time of its reply. An arrival that
 * finds no connection free waits.
 *
 * The request may instead be a Redis command whose reply is one line. Its status is 200 or 500.
 */
#include <arpa/inet.h>
#include <err.h>
#include <math.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define MAX_FILES 16384
#define MAX_EVENTS 256
#define MAX_BYTES (1 << 20)
#define PATIENCE_SECONDS 60

static struct call {
    double due;
    bool is_busy, closes;
    int status;
    long bytes_left;
} calls[MAX_FILES];
static int idle[MAX_FILES], idle_count, busy_count, poller;
static char request[MAX_BYTES], *serial_start, *serial_end;
static size_t request_size;
static double origin;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9 - origin;
}

static int open_connection(const struct sockaddr_in *server)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    if (fd < 0 || fd >= MAX_FILES || connect(fd, server, sizeof(*server)) ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) ||
        epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event))
        err(1, "cannot connect");
    return fd;
}

static void send_request(int fd, double due, unsigned long serial)
{
    for (char *digit = serial_end; digit > serial_start; serial /= 10)
        *--digit = '0' + serial % 10;
    calls[fd] = (struct call){.due = due, .is_busy = true};
    busy_count++;
    /* A failure shows as a lost connection. */
    send(fd, request, request_size, MSG_NOSIGNAL);
}

static void forget_idle(int fd)
{
    for (int index = 0; index < idle_count; index++)
        if (idle[index] == fd)
            idle[index] = idle[--idle_count];
    close(fd);
}

/* Servers write a head in one piece, and loopback delivers it so. */
static void read_head(struct call *call, char *bytes)
{
    if (bytes[0] == '+' || bytes[0] == '-') {
        call->status = bytes[0] == '+' ? 200 : 500;
        return;
    }
    char *end = strstr(bytes, "\r\n\r\n");
    if (!end)
        errx(1, "a reply's head came in pieces");
    *end = '\0';
    const char *length = strcasestr(bytes, "content-length:");
    if (!length || sscanf(bytes, "HTTP/1.%*d %d", &call->status) != 1)
        errx(1, "cannot read this reply: %s", bytes);
    call->bytes_left = end + 4 - bytes + atol(strchr(length, ':') + 1);
    call->closes = strcasestr(bytes, "connection: close");
}

static void receive(int fd)
{
    static char bytes[MAX_BYTES];
    struct call *call = &calls[fd];
    ssize_t size = read(fd, bytes, sizeof(bytes) - 1);
    if (!call->is_busy) {
        forget_idle(fd);
        return;
    }
    if (size > 0) {
        bytes[size] = '\0';
        if (!call->status)
            read_head(call, bytes);
        if ((call->bytes_left -= size) > 0)
            return;
    }
    double end = now();
    printf("%d %ld %ld\n", size > 0 ? call->status : 0, lround((end - call->due) * 1e6),
           lround(end * 1e6));
    call->is_busy = false;
    busy_count--;
    if (size > 0 && !call->closes)
        idle[idle_count++] = fd;
    else
        close(fd);
}

static void receive_for(double seconds)
{
    struct epoll_event events[MAX_EVENTS];
    struct timespec wait = {.tv_sec = seconds, .tv_nsec = fmod(seconds, 1) * 1e9};
    int count = epoll_pwait2(poller, events, MAX_EVENTS, &wait, NULL);
    if (count < 0 || (count == 0 && seconds == PATIENCE_SECONDS))
        errx(1, "no reply came");
    for (int index = 0; index < count; index++)
        receive(events[index].data.fd);
}

int main(int count, char **words)
{
    if (count != 6 && count != 7)
        errx(2, "usage: arrivals PORT PER_SECOND SECONDS SEED CONNECTIONS [ADDRESS]");
    struct sockaddr_in server = {AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}, {0}};
    if (count == 7 && !inet_aton(words[6], &server.sin_addr))
        errx(2, "%s is not an IPv4 address", words[6]);
    double rate = atof(words[2]), seconds = atof(words[3]), due = 0;
    int connections = atoi(words[5]);
    unsigned long serial = atol(words[4]) * 100000000UL;
    struct rlimit files;

    srand48(atol(words[4]));
    request_size = fread(request, 1, sizeof(request) - 1, stdin);
    serial_start = strchrnul(request, '~');
    serial_end = serial_start + strspn(serial_start, "~");
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    prctl(PR_SET_TIMERSLACK, 1);
    poller = epoll_create1(0);
    /* Across a queue, a connect would hold up the arrivals behind it. */
    while (count == 7 && idle_count < connections)
        idle[idle_count++] = open_connection(&server);
    origin = now();

    while (busy_count || (due < seconds && now() < seconds + 1)) {
        bool may_send = due < seconds && now() < seconds + 1 && busy_count < connections;
        if (may_send && due <= now()) {
            send_request(idle_count ? idle[--idle_count] : open_connection(&server), due, serial++);
            due -= log(1 - drand48()) / rate;
            if (serial % 16)
                continue;
        }
        if (may_send || busy_count)
            receive_for(may_send ? fmax(0, due - now()) : PATIENCE_SECONDS);
    }
    return 0;
}
