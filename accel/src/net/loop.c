/* The network's thread. */
#include <sys/eventfd.h>
#include <unistd.h>

#include "connection.h"

#define RING_ENTRIES 256
/* How long closing waits for what has been sent to leave. */
#define FLUSH_NS (1000 * MS)

static _Thread_local struct net *own_net;

void net_wake(struct net *net)
{
    eventfd_write(net->event, 1);
}

void net_post(struct net *net, struct job *job)
{
    struct job *before = atomic_load_explicit(&net->inbox, memory_order_relaxed);
    do
        job->next = before;
    while (!atomic_compare_exchange_weak(&net->inbox, &before, job));
    if (!before && own_net != net)
        net_wake(net);
}

bool net_send(struct job *job)
{
    struct net *net = job->runtime->net;
    if (net)
        net_post(net, job);
    return net || refuse(&job->error, MANXFLOW_DISCONNECTED, "the flow has no connections");
}

struct io_uring_sqe *net_entry(struct net *net)
{
    struct io_uring_sqe *entry;
    while (!(entry = io_uring_get_sqe(&net->ring)))
        io_uring_submit(&net->ring);
    return entry;
}

void net_expect(struct net *net, uint64_t expiry_ns)
{
    net->next_expiry_ns = least(net->next_expiry_ns, expiry_ns);
}

void net_make_due(struct net *net, struct connection *connection)
{
    if (connection->is_due)
        return;
    connection->is_due = true;
    connection->next_due = net->due;
    net->due = connection;
}

static void await_wake(struct net *net)
{
    struct io_uring_sqe *entry = net_entry(net);
    io_uring_prep_read(entry, net->event, &net->event_count, sizeof(net->event_count), 0);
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

static void take_newcomers(struct net *net)
{
    struct connection *oldest = NULL, *next;
    for (struct connection *each = atomic_exchange(&net->newcomers, NULL); each; each = next) {
        next = each->next_due;
        each->next_due = oldest;
        oldest = each;
    }
    for (; oldest; oldest = next) {
        next = oldest->next_due;
        connection_add(net, oldest);
    }
}

/* The inbox is taken first, so that a job finds any peer that was connected before it was sent. */
static void take_inbox(struct net *net)
{
    struct job *oldest = NULL, *next;
    for (struct job *job = atomic_exchange(&net->inbox, NULL); job; job = next) {
        next = job->next;
        job->next = oldest;
        oldest = job;
    }
    if (net->newcomers)
        take_newcomers(net);
    for (; oldest; oldest = next) {
        next = oldest->next;
        sending_begin(net, oldest);
    }
}

/*
 * Those that stay due are waiting for their tenants. Each pass reverses their order, and one that
 * has been served must read again, so none starves.
 */
static void serve_due(struct net *net)
{
    struct connection *next = net->due;
    net->due = NULL;
    for (struct connection *connection; (connection = next);) {
        next = connection->next_due;
        connection_serve(net, connection);
    }
}

/* Most waits end in time, so they are not kept in order, and are searched when one may be over. */
static void expire(struct net *net)
{
    net->next_expiry_ns = UINT64_MAX;
    for (size_t slot = 0; slot < MAX_CONNECTIONS; slot++) {
        struct connection *connection = net->slots[slot];
        if (!connection)
            continue;
        sending_expire(net, connection);
        if (connection->expires_ns > net->now_ns)
            net_expect(net, connection->expires_ns);
        else if (connection->expires_ns)
            net_make_due(net, connection);
    }
    if (net->next_expiry_ns < net->now_ns + MS)
        net->next_expiry_ns = net->now_ns + MS;
}

static void sleep_until_work(struct net *net)
{
    uint64_t left_ns = net->next_expiry_ns - least(net->next_expiry_ns, net->now_ns);
    struct __kernel_timespec left = {(int64_t)(left_ns / (1000 * MS)), left_ns % (1000 * MS)};
    struct io_uring_cqe *first;
    if (net->inbox)
        io_uring_submit(&net->ring);
    else
        io_uring_submit_and_wait_timeout(&net->ring, &first, 1,
                                         net->next_expiry_ns == UINT64_MAX ? NULL : &left, NULL);
    net->now_ns = now_ns();
}

static void let_go(struct net *net)
{
    net->is_closing = true;
    for (size_t slot = 0; slot < MAX_CONNECTIONS; slot++)
        if (net->slots[slot])
            sending_fail_all(net->slots[slot], "the flow is closing");
    sem_post(&net->has_let_go);
}

static void end_connections(struct net *net)
{
    for (size_t slot = 0; slot < MAX_CONNECTIONS; slot++) {
        struct connection *connection = net->slots[slot];
        if (connection) {
            connection->has_ended = true;
            connection->frames_out = connection->frames_in;
            net_expect(net, connection->expires_ns = net->now_ns + FLUSH_NS);
            net_make_due(net, connection);
        }
    }
}

static void *serve(void *argument)
{
    struct net *net = own_net = argument;
    await_wake(net);
    for (bool is_ending = false; !is_ending || net->count;) {
        sleep_until_work(net);
        results_hold_wakes();
        take_completions(net);
        if (net->runtime->is_closing && !net->is_closing)
            let_go(net);
        bool is_stopping = net->is_stopping;
        take_inbox(net);
        if (is_stopping && !is_ending)
            end_connections(net);
        is_ending = is_stopping;
        if (net->now_ns >= net->next_expiry_ns)
            expire(net);
        serve_due(net);
        results_wake();
    }
    return NULL;
}

static int open_ring(struct io_uring *ring)
{
    struct io_uring_params wanted = {.flags = IORING_SETUP_CQSIZE,
                                     .cq_entries = 4 * MAX_CONNECTIONS};
    struct io_uring_params quiet = wanted;
    /* Completions then wait for the thread, and do not interrupt it. Linux 5.19 added this. */
    quiet.flags |= IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG;
    int code = io_uring_queue_init_params(RING_ENTRIES, ring, &quiet);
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
    sem_init(&net->has_let_go, 0, 0);
    if ((net->event = eventfd(0, EFD_CLOEXEC)) >= 0 &&
        thread_start(&net->thread, "flow-network", serve, net))
        return net;
    refuse(error, MANXFLOW_SYSTEM, "cannot start the network's thread: %m");
    close(net->event);
    io_uring_queue_exit(&net->ring);
    free(net);
    return NULL;
}

struct net *net_of(struct runtime *runtime, manxflow_error *error)
{
    pthread_mutex_lock(&runtime->lock);
    if (!runtime->net)
        runtime->net = net_new(runtime, error);
    pthread_mutex_unlock(&runtime->lock);
    return runtime->net;
}

void net_begin_closing(struct net *net)
{
    if (!net)
        return;
    net_wake(net);
    while (sem_wait(&net->has_let_go))
        continue;
}

void net_free(struct net *net)
{
    if (!net)
        return;
    net->is_stopping = true;
    net_wake(net);
    pthread_join(net->thread, NULL);
    io_uring_queue_exit(&net->ring);
    close(net->event);
    free(net);
}
