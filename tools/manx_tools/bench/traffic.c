/*
 * traffic receive ADDRESS: discards what comes to port 9000, by TCP or UDP. It prints an empty line
 * once it listens.
 *
 * traffic send ADDRESS KIND FLOWS: sends there as fast as it can. KIND is `udp`, or one of TCP's
 * congestion controls. It ends if any flow fails.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PORT 9000
#define DATAGRAM_BYTES 1400

static struct sockaddr_in address;
static char bytes[1 << 16];
static size_t write_size = sizeof(bytes);

static void start(void *(*work)(void *), long fd)
{
    pthread_t thread;
    if (fd < 0 || pthread_create(&thread, NULL, work, (void *)fd))
        err(1, "cannot start a flow");
}

static void *discard(void *fd)
{
    while (recv((long)fd, bytes, sizeof(bytes), MSG_TRUNC) > 0)
        continue;
    close((long)fd);
    return NULL;
}

static void *flood(void *fd)
{
    while (send((long)fd, bytes, write_size, MSG_NOSIGNAL) > 0)
        continue;
    err(1, "cannot send");
}

static void receive(void)
{
    /* The datagrams are never read, but without a socket they would be refused. */
    int tcp = socket(AF_INET, SOCK_STREAM, 0), udp = socket(AF_INET, SOCK_DGRAM, 0);
    if (bind(udp, &address, sizeof(address)) || bind(tcp, &address, sizeof(address)) ||
        listen(tcp, SOMAXCONN) || write(STDOUT_FILENO, "\n", 1) != 1)
        err(1, "cannot listen");
    while (true)
        start(discard, accept(tcp, NULL, NULL));
}

static void send_flows(const char *kind, int flows)
{
    bool is_udp = !strcmp(kind, "udp");
    if (is_udp)
        write_size = DATAGRAM_BYTES;
    while (flows--) {
        int fd = socket(AF_INET, is_udp ? SOCK_DGRAM : SOCK_STREAM, 0);
        if (!is_udp && setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, kind, strlen(kind)))
            err(1, "cannot use %s", kind);
        if (connect(fd, &address, sizeof(address)))
            err(1, "cannot connect");
        start(flood, fd);
    }
    pause();
}

int main(int count, char **words)
{
    address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(PORT)};
    bool has_address = count > 2 && inet_aton(words[2], &address.sin_addr);
    if (has_address && count == 3 && !strcmp(words[1], "receive"))
        receive();
    else if (has_address && count == 5 && !strcmp(words[1], "send"))
        send_flows(words[3], atoi(words[4]));
    errx(2, "usage: traffic receive ADDRESS, or traffic send ADDRESS KIND FLOWS");
}
