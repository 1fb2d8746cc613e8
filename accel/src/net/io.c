/* Starts each read, write and accept that a connection is ready for. */
#include "sockets.h"

#define FIRST_READ_BYTES 4096
/* A connection that keeps its buffer full gets a larger one, up to this. */
#define BATCH_BYTES (256 << 10)
#define KEPT_BYTES (4 * BATCH_BYTES)

static void begin(struct connection *connection, struct io_uring_sqe *entry,
                  enum operation operation)
{
    io_uring_sqe_set_data64(entry, (uintptr_t)connection | operation);
    *(operation == READING ? &connection->is_reading : &connection->is_writing) = true;
}

/* The buffer grows with the bytes that arrive, not with the length that a frame claims. */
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

/* True if the connection is stalled: it has a frame that its tenant has no room for. */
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

/* is_ready stays set until the end, so that a connection about to be freed is not listed again. */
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
