/* Adding and closing a connection, and recording what its I/O operations have done. */
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "sockets.h"

/* How long a client that has finished sending is kept for its answers. */
#define LINGER_NS (5000 * MS)
#define ACCEPT_BACKOFF_NS (50 * MS)

struct connection *connection_new(int socket, enum role role, manxflow_framing framing)
{
    struct connection *connection = calloc(1, sizeof(*connection));
    if (!connection)
        return NULL;
    connection->socket = socket;
    connection->role = role;
    connection->framing = framing;
    connection->in.limit = connection->filling.limit = connection->sending.limit = SIZE_MAX;
    /* The library batches its own writes, so Nagle's algorithm would only add delay. */
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* Otherwise some kernels' io_uring gives EAGAIN in place of waiting. */
    fcntl(socket, F_SETFL, fcntl(socket, F_GETFL) & ~O_NONBLOCK);
    return connection;
}

void connection_free(struct connection *connection)
{
    close(connection->socket);
    buffer_free(&connection->in);
    frames_free(connection);
    free(connection);
}

void connection_add(struct net *net, struct connection *connection)
{
    if (net->count == MAX_CONNECTIONS || net->is_stopping) {
        connection_free(connection);
        return;
    }
    while (net->slots[net->next_slot])
        net->next_slot = (net->next_slot + 1) % MAX_CONNECTIONS;
    net->slots[net->next_slot] = connection;
    net->count++;
    connection->id = next_unique_id() * MAX_CONNECTIONS + net->next_slot;
    net_mark_ready(net, connection);
    if (connection->role != PEER)
        return;
    for (struct connection *peer = net->peers; peer; peer = peer->next_peer)
        if (!strcmp(peer->name, connection->name))
            connection_close(net, peer, "another connection has taken its name");
    connection->next_peer = net->peers;
    net->peers = connection;
}

/* Cancels its I/O. shutdown() would also end the socket for a parent or child that shares it. */
void connection_close(struct net *net, struct connection *connection, const char *reason)
{
    if (connection->is_closed)
        return;
    connection->is_closed = true;
    for (struct connection **link = &net->peers; *link; link = &(*link)->next_peer)
        if (*link == connection) {
            *link = connection->next_peer;
            break;
        }
    for (enum operation operation = READING; operation <= WRITING; operation++)
        if (operation == READING ? connection->is_reading : connection->is_writing) {
            struct io_uring_sqe *entry = net_get_sqe(net);
            io_uring_prep_cancel64(entry, (uintptr_t)connection | operation, 0);
            io_uring_sqe_set_data64(entry, CANCELLING);
        }
    sending_fail_all(connection, reason);
    net_mark_ready(net, connection);
}

static void accepted(struct net *net, struct connection *listener, int socket)
{
    struct connection *client =
        socket < 0 ? NULL : connection_new(socket, CLIENT, listener->framing);
    if (client) {
        client->trace = listener->trace;
        client->tenant = listener->tenant;
        connection_add(net, client);
    } else if (socket >= 0) {
        close(socket);
    } else if (socket == -EINVAL) {
        connection_close(net, listener, "it no longer listens");
    } else if (socket != -ECONNABORTED && !listener->has_ended) {
        net_arm_timer(net, listener->expires_ns = net->now_ns + ACCEPT_BACKOFF_NS);
    }
}

void connection_complete(struct net *net, struct connection *connection, enum operation operation,
                         int outcome)
{
    *(operation == READING ? &connection->is_reading : &connection->is_writing) = false;
    net_mark_ready(net, connection);
    if (outcome == -EINTR || outcome == -EAGAIN)
        return;
    if (connection->role == LISTENER) {
        accepted(net, connection, outcome);
    } else if (outcome < 0) {
        connection_close(net, connection, strerrordesc_np(-outcome));
    } else if (operation == WRITING) {
        connection->sent += (size_t)outcome;
        if (connection->has_ended && !net->is_stopping)
            net_arm_timer(net, connection->expires_ns = net->now_ns + LINGER_NS);
    } else if (outcome) {
        connection->in.size += (size_t)outcome;
        connection->was_filled = connection->in.size == connection->in.capacity;
    } else if (!connection->has_ended) {
        connection->has_ended = true;
        net_arm_timer(net, connection->expires_ns = net->now_ns + LINGER_NS);
    }
}
