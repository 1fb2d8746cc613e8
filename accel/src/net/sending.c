/* Jobs at a `send`: writing their frames, and keeping them while they wait. */
#include <inttypes.h>
#include <sys/socket.h>

#include "sockets.h"

#define REFUSAL_TIMEOUT_MS 5000

static void park(struct net *net, struct job_list *list, struct job *job)
{
    uint64_t timeout_ms = job->error.status ? REFUSAL_TIMEOUT_MS : job->step->options.timeout_ms;
    net_arm_timer(net, job->expires_ns = net->now_ns + timeout_ms * MS);
    job_uncount_bytes(job);
    job_list_append(list, job);
}

static struct job *take_after(struct job_list *list, struct job *before)
{
    struct job **link = before ? &before->next : &list->first, *job = *link;
    if (!(*link = job->next))
        list->last = before;
    return job;
}

/* Resumes the job with an error. One that was sending a refusal keeps its first error. */
static void fail_job(struct job *job, const manxflow_error *cause)
{
    if (job->error.status) {
        job->owes_reply = false;
    } else {
        job->error = *cause;
        job_prefix_error(job);
    }
    job_resume(job, NO_ENGINE);
}

static void write_job(struct net *net, struct connection *connection, struct job *job)
{
    bool is_reply = connection->role == CLIENT;
    const struct step *receive = is_reply ? NULL : receive_after(job->step);
    job->tag = is_reply ? job->result.origin.tag : connection->frames_out;
    manxflow_error cause;
    if (receive && net->is_closing) {
        refuse(&cause, MANXFLOW_DISCONNECTED, "the flow is closing");
        fail_job(job, &cause);
        return;
    }
    /* Without tags, the client would take this answer for the dropped refusal, or wait for ever. */
    if (is_reply && connection->framing == MANXFLOW_LENGTH && connection->has_dropped_refusal &&
        !job->error.status) {
        shutdown(connection->socket, SHUT_RDWR);
        refuse(&cause, MANXFLOW_DISCONNECTED, "too many refusals came before the first answer");
        fail_job(job, &cause);
        return;
    }
    if (!frames_add(connection, job->tag, job->error.status ? NULL : &job->data)) {
        no_memory(&cause);
        fail_job(job, &cause);
        return;
    }
    net_mark_ready(net, connection);
    /* Without tags, replies are matched by counting, so only frames that get one are counted. */
    connection->frames_out += connection->framing == MANXFLOW_TAGGED || receive;
    job->owes_reply &= !is_reply;
    if (receive) {
        job->step = receive;
        park(net, &connection->waiting, job);
        return;
    }
    job->step += !job->error.status;
    job_resume(job, NO_ENGINE);
}

static struct connection *connection_for(struct net *net, const struct job *job,
                                         manxflow_error *cause)
{
    const char *name = job->error.status ? NULL : job->step->options.to;
    uint64_t id = job->result.origin.connection;
    struct connection *connection = name ? net->peers : net->slots[id % MAX_CONNECTIONS];
    while (name && connection && strcmp(connection->name, name))
        connection = connection->next_peer;
    if (connection && (name || (connection->id == id && connection->role == CLIENT)) &&
        !connection->is_closed)
        return connection;
    if (name)
        refuse(cause, MANXFLOW_DISCONNECTED, "no peer named %s is connected", name);
    else
        refuse(cause, MANXFLOW_DISCONNECTED, "%s",
               id ? "the client has gone" : "the request has no origin to answer; use to=");
    return NULL;
}

void sending_begin(struct net *net, struct job *job)
{
    manxflow_error cause;
    struct connection *connection = connection_for(net, job, &cause);
    if (!connection)
        fail_job(job, &cause);
    else if (!frames_are_backed_up(connection) && !connection->blocked.first)
        write_job(net, connection, job);
    else if (net->is_closing)
        fail_job(job, &(manxflow_error){MANXFLOW_DISCONNECTED, "the flow is closing"});
    else
        park(net, &connection->blocked, job);
}

void sending_unblock(struct net *net, struct connection *connection)
{
    while (connection->blocked.first && !frames_are_backed_up(connection))
        write_job(net, connection, take_after(&connection->blocked, NULL));
}

struct job *sending_take_waiter(struct connection *connection, uint32_t tag)
{
    struct job *before = NULL;
    for (struct job *job = connection->waiting.first; job; before = job, job = job->next)
        if (job->tag == tag)
            return take_after(&connection->waiting, before);
    return NULL;
}

static void expire(struct net *net, struct job_list *list, const char *what)
{
    for (struct job *before = NULL, *job; (job = before ? before->next : list->first);) {
        if (job->expires_ns > net->now_ns) {
            net_arm_timer(net, job->expires_ns);
            before = job;
            continue;
        }
        manxflow_error cause;
        refuse(&cause, MANXFLOW_TIMED_OUT, "%s in %" PRIu64 " ms", what,
               job->step->options.timeout_ms);
        fail_job(take_after(list, before), &cause);
    }
}

void sending_expire(struct net *net, struct connection *connection)
{
    expire(net, &connection->blocked, "it could not be sent");
    expire(net, &connection->waiting, "no reply came");
}

void sending_fail_all(struct connection *connection, const char *reason)
{
    manxflow_error cause;
    refuse(&cause, MANXFLOW_DISCONNECTED, "the connection to %s is lost: %s",
           connection->role == PEER ? connection->name : "the client", reason);
    while (connection->blocked.first)
        fail_job(take_after(&connection->blocked, NULL), &cause);
    while (connection->waiting.first)
        fail_job(take_after(&connection->waiting, NULL), &cause);
}
