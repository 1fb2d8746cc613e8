/* The public call that reports a flow's thresholds, counters and devices, as JSON. */
#include <inttypes.h>

#include "api.h"
#include "devices/devices.h"

static void add_engine(struct buffer *out, struct runtime *runtime, enum engine index)
{
    static const char *const names[] = {ENGINE_NAMES};
    struct engine_queue *engine = &runtime->engines[index];
    pthread_mutex_lock(&engine->lock);
    buffer_print(out,
                 "%s\"%s\":{\"inline_bytes\":%zu,\"threads\":%u,\"queued\":%" PRIu64
                 ",\"overflowed\":%" PRIu64 ",\"full\":%" PRIu64 "}",
                 index ? "," : "", names[index], runtime->flow->inline_bytes[index],
                 engine->threads, engine->queued, engine->overflowed, engine->refused);
    pthread_mutex_unlock(&engine->lock);
}

char *manxflow_report(manxflow *flow)
{
    struct runtime *runtime = runtime_of(flow, NULL);
    if (!runtime)
        return NULL;
    struct buffer out = {.limit = SIZE_MAX};
    buffer_print(&out,
                 "{\"workers\":%" PRIu64 ",\"max_bytes\":%" PRIu64 ",\"hand_off_ns\":%" PRIu64
                 ",\"engines\":{",
                 flow->settings.workers, flow->settings.max_bytes, flow->hand_off_ns);
    for (enum engine engine = 0; engine < ENGINES; engine++)
        add_engine(&out, runtime, engine);
    buffer_add_text(&out, "},\"devices\":");
    devices_report(runtime, &out);
    buffer_print(&out, ",\"failed_forks\":%" PRIu64 ",\"dropped_packets\":%" PRIu64 "}",
                 runtime->failed_forks, runtime->dropped_packets);
    buffer_add_byte(&out, '\0');
    if (out.status)
        buffer_free(&out);
    return (char *)out.data;
}
