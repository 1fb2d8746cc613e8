/* What a connection asks of the network's thread: an I/O operation, a timer, or attention. */
#include "sockets.h"

struct io_uring_sqe *net_get_sqe(struct net *net)
{
    struct io_uring_sqe *entry;
    while (!(entry = io_uring_get_sqe(&net->ring)))
        io_uring_submit(&net->ring);
    return entry;
}

void net_arm_timer(struct net *net, uint64_t expiry_ns)
{
    net->next_expiry_ns = min(net->next_expiry_ns, expiry_ns);
}

void net_mark_ready(struct net *net, struct connection *connection)
{
    if (connection->is_ready)
        return;
    connection->is_ready = true;
    connection->next_ready = net->ready;
    net->ready = connection;
}
