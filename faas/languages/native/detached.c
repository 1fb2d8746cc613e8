/* Sends the frames of detached calls. The dispatcher's detached.rs defines them. */
#include "ring.h"

#include <errno.h>
#include <poll.h>
#include <string.h>

/* An event loop makes the socket non-blocking, but a frame must go whole. */
static void send_all(int socket, const void *start, size_t length)
{
    for (const char *bytes = start; length > 0;) {
        ssize_t sent = send(socket, bytes, length, MSG_NOSIGNAL);
        if (sent >= 0) {
            bytes += sent;
            length -= (size_t)sent;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = socket, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return;
        }
    }
}

bool detached_send(int socket, const char *activation_id, uint32_t kind, const char *bytes,
                   size_t length)
{
    size_t most = ring_max_result_bytes();
    if (most == 0)
        return false;
    while ((kind == FRAME_STDOUT || kind == FRAME_STDERR) && length > most) {
        detached_send(socket, activation_id, kind, bytes, most);
        bytes += most;
        length -= most;
    }
    struct {
        char activation_id[ACTIVATION_ID_CHARS];
        uint32_t kind, length;
        char start[4056];
    } frame;
    memcpy(frame.activation_id, activation_id, ACTIVATION_ID_CHARS);
    frame.kind = kind;
    frame.length = length > UINT32_MAX ? UINT32_MAX : (uint32_t)length;
    size_t body = length <= most ? length : 0;
    size_t first = body < sizeof frame.start ? body : sizeof frame.start;
    memcpy(frame.start, bytes, first);
    send_all(socket, &frame, sizeof frame - sizeof frame.start + first);
    send_all(socket, bytes + first, body - first);
    return true;
}
