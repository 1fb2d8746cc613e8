/* The network's thread. */
#include <sys/eventfd.h>
#include <unistd.h>

#include "sockets.h"

#define RING_ENTRIES 256
/* How long closing waits for what has been sent to leave. */
#define FLUSH_NS (1000 * MS)

static void await_wake(struct net *net)
{
    struct io_uring_sqe *entry = net_get_sqe(net);
    io_uring_prep_read(entry, net->outbound.event, &net->event_count, sizeof(net->event_count), 0);
    io_uring_sqe_set_data64(entry, WAKING);
}

static void take_completions(struct net *net)
{
    for (struct io_uring_cqe *done; !io_uring_peek_cqe(&net->ring, &done);) {
        enum operation operation = done->user_data & OPERATION_MASK;
        struct connection *connection = (struct connection *)(done->user_data - operation);
        int outcome = done->res;
        io_uring_cqe_seen(&net->ring, done);
        if (operation == WAKING)
            await_wake(net);
        else if (operation != CANCELLING)
            connection_complete(net, connection, operation, outcome);
    }
}

static void take_new_connections(struct net *net)
{
    struct connection *oldest = NULL, *next;
    for (struct connection *each = atomic_exchange(&net->new_connections, NULL); each;
         each = next) {
        next = each->next_ready;
        each->next_ready = oldest;
        oldest = each;
    }
    for (; oldest; oldest = next) {
        next = oldest->next_ready;
        connection_add(net, oldest);
    }
}

/* Jobs are taken before new connections, so each finds any peer connected before it was sent. */
static void take_outbound(struct net *net)
{
    struct job *oldest = NULL, *next;
    for (struct job *job = atomic_exchange(&net->outbound.newest, NULL); job; job = next) {
        next = job->next;
        job->next = oldest;
        oldest = job;
    }
    if (net->new_connections)
        take_new_connections(net);
    for (; oldest; oldest = next) {
        next = oldest->next;
        sending_begin(net, oldest);
    }
}

/*
 * A connection that stays ready is waiting for room in its tenant. None starves, because each pass
 * reverses the list, and one that has been served must first read again.
 */
static void serve_ready(struct net *net)
{
    struct connection *next = net->ready;
    net->ready = NULL;
    for (struct connection *connection; (connection = next);) {
        next = connection->next_ready;
        connection_serve(net, connection);
    }
}

/* Timeouts are rare, so they are not kept sorted. All are scanned when the earliest may be due. */
static void expire(struct net *net)
{
    net->next_expiry_ns = UINT64_MAX;
    for (size_t slot = 0; slot < MAX_CONNECTIONS; slot++) {
        struct connection *connection = net->slots[slot];
        if (!connection)
            continue;
        sending_expire(net, connection);
        if (connection->expires_ns > net->now_ns)
            net_arm_timer(net, connection->expires_ns);
        else if (connection->expires_ns)
            net_mark_ready(net, connection);
    }
    if (net->next_expiry_ns < net->now_ns + MS)
        net->next_expiry_ns = net->now_ns + MS;
}

static void sleep_until_work(struct net *net)
{
    uint64_t left_ns = net->next_expiry_ns - min(net->next_expiry_ns, net->now_ns);
    struct __kernel_timespec left = {(int64_t)(left_ns / (1000 * MS)), left_ns % (1000 * MS)};
    struct io_uring_cqe *first;
    if (net->outbound.newest)
        io_uring_submit(&net->ring);
    else
        io_uring_submit_and_wait_timeout(&net->ring, &first, 1,
                                         net->next_expiry_ns == UINT64_MAX ? NULL : &left, NULL);
    net->now_ns = now_ns();
}

static void begin_closing(struct net *net)
{
    net->is_closing = true;
    for (size_t slot = 0; slot < MAX_CONNECTIONS; slot++)
        if (net->slots[slot])
            sending_fail_all(net->slots[slot], "the flow is closing");
    sem_post(&net->has_begun_closing);
}

static void end_connections(struct net *net)
{
    for (size_t slot = 0; slot < MAX_CONNECTIONS; slot++) {
        struct connection *connection = net->slots[slot];
        if (connection) {
            connection->has_ended = true;
            connection->frames_out = connection->frames_in;
            net_arm_timer(net, connection->expires_ns = net->now_ns + FLUSH_NS);
            net_mark_ready(net, connection);
        }
    }
}

static void *network_thread(void *argument)
{
    struct net *net = argument;
    outbound_set_consumer(&net->outbound);
    await_wake(net);
    for (bool is_ending = false; !is_ending || net->count;) {
        sleep_until_work(net);
        results_defer_wakes();
        take_completions(net);
        if (net->runtime->is_closing && !net->is_closing)
            begin_closing(net);
        bool is_stopping = net->is_stopping;
        take_outbound(net);
        if (is_stopping && !is_ending)
            end_connections(net);
        is_ending = is_stopping;
        if (net->now_ns >= net->next_expiry_ns)
            expire(net);
        serve_ready(net);
        results_flush_wakes();
    }
    return NULL;
}

static int open_ring(struct io_uring *ring)
{
    struct io_uring_params wanted = {.flags = IORING_SETUP_CQSIZE,
                                     .cq_entries = 4 * MAX_CONNECTIONS};
    struct io_uring_params cooperative = wanted;
    /* Completions then wait for the thread, and do not interrupt it. Linux 5.19 added this. */
    cooperative.flags |= IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG;
    int code = io_uring_queue_init_params(RING_ENTRIES, ring, &cooperative);
    return code == -EINVAL ? io_uring_queue_init_params(RING_ENTRIES, ring, &wanted) : code;
}

static struct net *net_new(struct runtime *runtime, manxflow_error *error)
{
    struct net *net = calloc(1, sizeof(*net));
    if (!net || (errno = -open_ring(&net->ring))) {
        refuse(error, MANXFLOW_SYSTEM,
               "cannot use io_uring: %m; kernel.io_uring_disabled or a container may forbid it");
        free(net);
        return NULL;
    }
    net->runtime = runtime;
    net->next_expiry_ns = UINT64_MAX;
    sem_init(&net->has_begun_closing, 0, 0);
    if ((net->outbound.event = eventfd(0, EFD_CLOEXEC)) >= 0 &&
        thread_start(&net->thread, "flow-network", network_thread, net))
        return net;
    refuse(error, MANXFLOW_SYSTEM, "cannot start the network's thread: %m");
    close(net->outbound.event);
    io_uring_queue_exit(&net->ring);
    free(net);
    return NULL;
}

static struct net *net_of(struct runtime *runtime, manxflow_error *error)
{
    pthread_mutex_lock(&runtime->lock);
    struct net *net = runtime->net;
    if (!net && (net = net_new(runtime, error))) {
        runtime->outbound = &net->outbound;
        runtime->net = net;
    }
    pthread_mutex_unlock(&runtime->lock);
    return net;
}

bool net_add_connection(struct runtime *runtime, struct connection *connection,
                        manxflow_error *error)
{
    struct net *net = net_of(runtime, error);
    if (!net)
        return false;
    struct connection *before = net->new_connections;
    do
        connection->next_ready = before;
    while (!atomic_compare_exchange_weak(&net->new_connections, &before, connection));
    outbound_wake(&net->outbound);
    return true;
}

void net_begin_closing(struct net *net)
{
    if (!net)
        return;
    outbound_wake(&net->outbound);
    semaphore_wait(&net->has_begun_closing);
}

void net_free(struct net *net)
{
    if (!net)
        return;
    net->is_stopping = true;
    outbound_wake(&net->outbound);
    pthread_join(net->thread, NULL);
    io_uring_queue_exit(&net->ring);
    close(net->outbound.event);
    free(net);
}
