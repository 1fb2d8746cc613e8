/* Connections and the network's thread. Once one is added, only that thread touches it. */
#pragma once

#include <liburing.h>

#include "net.h"

#define MAX_CONNECTIONS 4096
/* The length of a frame that says that a request failed. It has no content. */
#define REFUSAL UINT32_MAX
#define MS 1000000ull

enum role { LISTENER, CLIENT, PEER };

/* In the low bits of an operation's user data, which is otherwise a connection or 0. */
enum operation { READING, WRITING, WAKING, CANCELLING, OPERATION_MASK = 3 };

/* A reply that is ready early, on a connection whose replies must leave in order. */
struct held_frame {
    struct held_frame *next;
    uint32_t tag;
    struct buffer bytes;
};

struct connection {
    uint64_t id; /* Its slot is the remainder by MAX_CONNECTIONS. */
    int socket;
    enum role role;
    manxflow_framing framing;
    const manxflow_trace *trace;
    struct tenant *tenant;
    char name[MAX_NAME + 1];

    struct buffer in;
    size_t taken;      /* How much of `in` has been consumed. */
    size_t discarding; /* What is still to come of a frame that is too large. */
    struct buffer filling, sending;
    size_t sent;
    /* Counts of frames, which stand in for tags in a framing that has none. */
    uint32_t frames_in, frames_out;
    struct held_frame *held; /* In the order of their tags. */
    size_t held_bytes;
    struct job_list blocked; /* Jobs that wait for room to send. */
    struct job_list waiting; /* Jobs that wait for a reply. */
    uint64_t expires_ns;     /* The end of a listener's back-off, or of a half-closed linger. */

    bool has_dropped_refusal, has_replied, is_reading, is_writing, has_ended, is_closed;
    bool was_filled, is_ready;
    struct connection *next_ready, *next_peer;
};

struct net {
    struct runtime *runtime;
    pthread_t thread;
    struct io_uring ring;
    struct outbound_queue outbound;
    uint64_t event_count; /* Where reads of the outbound queue's eventfd land. */
    struct connection *_Atomic new_connections;
    _Atomic bool is_stopping;
    sem_t has_begun_closing;
    bool is_closing;
    uint64_t now_ns, next_expiry_ns;
    struct connection *ready, *peers;
    size_t count, next_slot;
    struct connection *slots[MAX_CONNECTIONS];
};

/* ring.c */
/* Submits what is pending if the submission queue is full, so it never returns NULL. */
struct io_uring_sqe *net_get_sqe(struct net *net);
/* Makes the thread look for expired waits no later than this. */
void net_arm_timer(struct net *net, uint64_t expiry_ns);
/* Has connection_serve called before the thread next sleeps. */
void net_mark_ready(struct net *net, struct connection *connection);

/* frames.c */
/* Whether so much is unsent that jobs must wait to send more. */
bool frames_are_backed_up(const struct connection *connection);
/* Whether a client has so many unsent replies that its requests must wait. */
bool frames_stop_reading(const struct connection *connection);
/* Queues a frame for sending. `content` is NULL for a refusal. False for lack of memory. */
bool frames_add(struct connection *connection, uint32_t tag, const struct span *content);
void frames_free(struct connection *connection);

/* sending.c */
void sending_begin(struct net *net, struct job *job);
/* Sends the blocked jobs that there is now room for. */
void sending_unblock(struct net *net, struct connection *connection);
/* The job that waits for the reply with this tag, or NULL. */
struct job *sending_take_waiter(struct connection *connection, uint32_t tag);
void sending_expire(struct net *net, struct connection *connection);
void sending_fail_all(struct connection *connection, const char *reason);

/* connection.c */
struct connection *connection_new(int socket, enum role role, manxflow_framing framing);
void connection_add(struct net *net, struct connection *connection);
/* Records an operation's completion. `outcome` is its result, or a negative errno. */
void connection_complete(struct net *net, struct connection *connection, enum operation operation,
                         int outcome);
void connection_close(struct net *net, struct connection *connection, const char *reason);
void connection_free(struct connection *connection);

/* receiving.c. False if a complete frame is left because its tenant or client is at a limit. */
bool receiving_take_frames(struct net *net, struct connection *connection);

/* io.c. Takes the frames that have come, and starts more I/O. It frees a closed connection. */
void connection_serve(struct net *net, struct connection *connection);

/* loop.c. Any thread may call this. It starts the network's thread if need be. */
bool net_add_connection(struct runtime *runtime, struct connection *connection,
                        manxflow_error *error);

static inline size_t head_size(const struct connection *connection)
{
    return connection->framing == MANXFLOW_TAGGED   ? 8
           : connection->framing == MANXFLOW_LENGTH ? 4
                                                    : 0;
}
