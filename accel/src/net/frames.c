/* Frames on their way out. */
#include "sockets.h"

#define MAX_BACKLOG_BYTES (4 << 20)

static size_t backlog_bytes(const struct connection *connection)
{
    return connection->filling.size + connection->sending.size - connection->sent;
}

bool frames_are_backed_up(const struct connection *connection)
{
    return backlog_bytes(connection) >= MAX_BACKLOG_BYTES;
}

bool frames_stop_reading(const struct connection *connection)
{
    return backlog_bytes(connection) + connection->held_bytes >= MAX_BACKLOG_BYTES;
}

static bool encode_frame(struct buffer *out, size_t head_bytes, uint32_t tag,
                         const struct span *content)
{
    size_t size = content ? content->size : 0;
    uint32_t head[] = {htobe32(content ? (uint32_t)size : REFUSAL), htobe32(tag)};
    uint8_t *frame = buffer_extend(out, head_bytes + size);
    if (frame)
        memcpy(frame, head, head_bytes);
    if (frame && size)
        memcpy(frame + head_bytes, content->data, size);
    return frame;
}

/*
 * Keeps a copy of an early reply. If its job waited instead, it could block the worker that has the
 * earlier request to answer.
 */
static bool hold(struct connection *connection, uint32_t tag, const struct span *content)
{
    struct held_frame **link = &connection->held, *frame = malloc(sizeof(*frame));
    while (*link && (int32_t)((*link)->tag - tag) <= 0)
        link = &(*link)->next;
    if (frame)
        *frame = (struct held_frame){*link, tag, {.limit = SIZE_MAX}};
    if (!frame || !encode_frame(&frame->bytes, head_size(connection), tag, content)) {
        free(frame);
        return false;
    }
    connection->held_bytes += frame->bytes.capacity;
    *link = frame;
    return true;
}

static void drop_first_held(struct connection *connection)
{
    struct held_frame *frame = connection->held;
    connection->held = frame->next;
    connection->held_bytes -= frame->bytes.capacity;
    buffer_free(&frame->bytes);
    free(frame);
}

static void release_held(struct connection *connection)
{
    for (struct held_frame *frame;
         (frame = connection->held) && (int32_t)(frame->tag - connection->frames_out) <= 0;) {
        uint8_t *room = buffer_extend(&connection->filling, frame->bytes.size);
        if (!room)
            return;
        memcpy(room, frame->bytes.data, frame->bytes.size);
        connection->frames_out += frame->tag == connection->frames_out;
        drop_first_held(connection);
    }
}

bool frames_add(struct connection *connection, uint32_t tag, const struct span *content)
{
    /*
     * A client that has only sent one-way requests may never read. Its refusals are dropped once
     * they pile up, or they would stop the reading of its requests.
     */
    if (!content && !connection->has_replied &&
        backlog_bytes(connection) + connection->held_bytes >= MAX_BACKLOG_BYTES / 4) {
        connection->has_dropped_refusal = true;
        return true;
    }
    connection->has_replied |= content != NULL;
    bool is_in_order = connection->role == CLIENT && connection->framing == MANXFLOW_LENGTH;
    if (is_in_order && (int32_t)(tag - connection->frames_out) > 0)
        return hold(connection, tag, content);
    if (!encode_frame(&connection->filling, head_size(connection), tag, content))
        return false;
    connection->frames_out += is_in_order && tag == connection->frames_out;
    release_held(connection);
    return true;
}

void frames_free(struct connection *connection)
{
    while (connection->held)
        drop_first_held(connection);
    buffer_free(&connection->filling);
    buffer_free(&connection->sending);
}
