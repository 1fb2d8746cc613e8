/* A connection's life: adding it, reading and writing, and closing it. */
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "connection.h"

#define FIRST_READ_BYTES 4096
/* A connection that keeps its buffer full gets a larger one, up to this. */
#define BATCH_BYTES (256 << 10)
#define KEPT_BYTES (4 * BATCH_BYTES)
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
    /* Writes are gathered here, so the kernel need not delay them. */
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

static void begin(struct connection *connection, struct io_uring_sqe *entry,
                  enum operation operation)
{
    io_uring_sqe_set_data64(entry, (uintptr_t)connection | operation);
    *(operation == READING ? &connection->is_reading : &connection->is_writing) = true;
}

/* Not shutdown(), which would also end the socket for a parent or a child that shares it. */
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

/* The buffer grows with what really comes, whatever a frame's length says. */
static void read_more(struct net *net, struct connection *connection)
{
    struct buffer *in = &connection->in;
    if (connection->taken)
        memmove(in->data, in->data + connection->taken, in->size -= connection->taken);
    connection->taken = 0;
    if (!in->size && in->capacity > KEPT_BYTES)
        buffer_free(in);
    bool is_busy = connection->was_filled && in->capacity < BATCH_BYTES;
    if (!buffer_reserve(in, is_busy ? in->capacity + 1 : FIRST_READ_BYTES)) {
        connection_close(net, connection, "there is not enough memory");
        return;
    }
    struct io_uring_sqe *entry = net_get_sqe(net);
    io_uring_prep_recv(entry, connection->socket, in->data + in->size, in->capacity - in->size, 0);
    begin(connection, entry, READING);
}

/* The kernel reads one buffer while the other fills. */
static void write_more(struct net *net, struct connection *connection)
{
    struct buffer *sending = &connection->sending;
    if (connection->sent == sending->size) {
        struct buffer emptied = *sending;
        emptied.size = connection->sent = 0;
        if (emptied.capacity > KEPT_BYTES)
            buffer_free(&emptied);
        *sending = connection->filling;
        connection->filling = emptied;
    }
    if (!sending->size)
        return;
    struct io_uring_sqe *entry = net_get_sqe(net);
    io_uring_prep_send(entry, connection->socket, sending->data + connection->sent,
                       sending->size - connection->sent, MSG_NOSIGNAL);
    begin(connection, entry, WRITING);
}

static void accept_more(struct net *net, struct connection *listener)
{
    if (listener->has_ended) {
        connection_close(net, listener, "the flow is closing");
    } else if (!listener->is_reading && listener->expires_ns <= net->now_ns) {
        listener->expires_ns = 0;
        struct io_uring_sqe *entry = net_get_sqe(net);
        io_uring_prep_accept(entry, listener->socket, NULL, NULL, SOCK_CLOEXEC);
        begin(listener, entry, READING);
    }
}

/* True if it has a frame that its tenant has no room for. */
static bool exchange(struct net *net, struct connection *connection)
{
    sending_unblock(net, connection);
    bool is_drained = net->is_closing || receiving_take_frames(net, connection);
    if (!connection->is_closed && !connection->is_writing)
        write_more(net, connection);
    bool is_backed_up = connection->role == CLIENT && frames_stop_reading(connection);
    if (connection->is_closed || (!is_drained && !is_backed_up))
        return !connection->is_closed;
    bool owes_replies =
        connection->role == CLIENT && connection->frames_in != connection->frames_out;
    bool is_flushing = connection->is_writing && (connection->role == CLIENT || net->is_stopping);
    if (connection->has_ended &&
        (net->now_ns >= connection->expires_ns || (is_drained && !owes_replies && !is_flushing)))
        connection_close(net, connection, "the other end has closed it");
    else if (!connection->has_ended && !connection->is_reading && is_drained && !is_backed_up &&
             !net->is_closing)
        read_more(net, connection);
    return false;
}

/* It still counts as due while this runs, so nothing puts it back in the list. */
void connection_serve(struct net *net, struct connection *connection)
{
    bool is_stalled = false;
    if (!connection->is_closed && connection->role == LISTENER)
        accept_more(net, connection);
    else if (!connection->is_closed)
        is_stalled = exchange(net, connection);
    connection->is_ready = false;
    if (is_stalled) {
        net_mark_ready(net, connection);
    } else if (connection->is_closed && !connection->is_reading && !connection->is_writing) {
        net->slots[connection->id % MAX_CONNECTIONS] = NULL;
        net->count--;
        connection_free(connection);
    }
}
