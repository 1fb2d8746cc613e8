/* Room in the output buffer, for codecs that do not know how much they will write. */
#include "stage.h"

static size_t room_allowed(const struct buffer *out)
{
    return out->limit - min(out->size, out->limit);
}

size_t work_room(const struct work *work)
{
    return min(work->out->capacity - work->out->size, room_allowed(work->out));
}

bool work_make_room(struct work *work, size_t wanted)
{
    return buffer_reserve(work->out, min(wanted, room_allowed(work->out))) ||
           no_memory(work->error);
}

bool work_grow_room(struct work *work)
{
    if (work_room(work) < room_allowed(work->out))
        return work_make_room(work, 4 * work_room(work) + 4096);
    work->out->status = MANXFLOW_TOO_LARGE;
    return buffer_check(work->out, work->error);
}
