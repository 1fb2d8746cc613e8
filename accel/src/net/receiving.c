/* Frames that have come: each starts a job, or is the reply that one waits for. */
#include "sockets.h"

struct frame {
    uint32_t tag;
    struct span content;
    size_t size; /* On the wire. */
    manxflow_error error;
};

/* False if more bytes are needed. An oversized frame is reported as soon as its head is here. */
static bool find_frame(struct net *net, struct connection *connection, struct frame *frame)
{
    if (connection->taken == connection->in.size)
        return false;
    struct span rest = span_after(buffer_span(&connection->in), connection->taken);
    size_t head = head_size(connection), limit = net->runtime->flow->settings.max_bytes;
    if (rest.size < head)
        return false;
    frame->tag = head == 8 ? be32toh(load32(rest.data + 4)) : connection->frames_in;
    frame->error.status = MANXFLOW_OK;
    size_t length = head ? be32toh(load32(rest.data)) : 0;
    if (!head && !http_measure_response(rest, &length, &frame->error))
        connection_close(net, connection, frame->error.text);
    else if (!head && !length && rest.size > limit)
        connection_close(net, connection, "a response is over the limit of size");
    if (!head && !length)
        return false;
    if (length == REFUSAL)
        refuse(&frame->error, MANXFLOW_FAILED, "the other end refused the request");
    else if (length > limit)
        refuse(&frame->error, MANXFLOW_TOO_LARGE, "a frame of %zu bytes is over the limit of %zu",
               length, limit);
    frame->size = head + (length == REFUSAL ? 0 : length);
    frame->content = (struct span){rest.data + head, frame->error.status ? 0 : length};
    return frame->error.status || frame->size <= rest.size;
}

static void discard(struct connection *connection)
{
    size_t size = min(connection->discarding, connection->in.size - connection->taken);
    connection->taken += size;
    connection->discarding -= size;
}

static struct job *job_for(struct net *net, struct connection *connection,
                           const struct frame *frame)
{
    if (connection->role == PEER) {
        struct job *job = sending_take_waiter(connection, frame->tag);
        if (job && !job_copy_in(job, frame->content))
            job_prefix_error(job);
        return job;
    }
    struct job *job =
        job_new_inbound(net->runtime, connection->tenant, connection->trace, frame->content);
    if (!job) {
        connection_close(net, connection, "there is not enough memory");
        return NULL;
    }
    job->result.origin = (manxflow_origin){connection->id, frame->tag, 0};
    job->owes_reply = true;
    job->backlog = connection->in.size - min(connection->in.size, connection->taken + frame->size);
    return job;
}

bool receiving_take_frames(struct net *net, struct connection *connection)
{
    struct frame frame;
    while (discard(connection), !connection->is_closed && find_frame(net, connection, &frame)) {
        if (connection->role == CLIENT &&
            (frames_stop_reading(connection) ||
             !tenant_admits_inbound(net->runtime, connection->tenant)))
            return false;
        connection->discarding = frame.size;
        connection->frames_in++;
        struct job *job = job_for(net, connection, &frame);
        if (job && frame.error.status) {
            job->error = frame.error;
            job_prefix_error(job);
        }
        if (job)
            job_resume(job, NO_ENGINE);
    }
    return true;
}
