/* At start-up, checks each device's results, and finds the size from which it beats the CPU. */
#include <sched.h>

#include "devices.h"
#include "stages/sample.h"

#define CHECKED_BYTES 16384
#define ATTEMPTS 3

struct self_test {
    struct device *device;
    struct sample *sample;
    struct buffer out;
    bool misses_end; /* It does not report where a deflate stream ended. */
};

static enum outcome attempt(struct self_test *test, size_t size, uint64_t *best_ns)
{
    struct device *device = test->device;
    struct sample *sample = test->sample;
    struct task *task = &device->slots[0].task;
    *task = (struct task){.count = 1, .kinds = {sample->kind}, .keys = {sample->key}};
    task->is_narrow_window = sample->kind == INFLATE;
    task->in = (struct span){sample->in.data, size};
    task->out = test->out.data;
    task->room = test->out.capacity;
    process_next_nonce(task->nonce);
    uint64_t start = now_ns();
    enum outcome outcome =
        device->has_hung ? BROKEN : device->driver->start(device->handle, 0, task);
    while (outcome == UNDER_WAY && now_ns() - start < HANG_TIMEOUT_NS)
        if ((outcome = device->driver->poll(device->handle, 0, task)) == UNDER_WAY)
            sched_yield();
    device->has_hung |= outcome == UNDER_WAY;
    test->out.size = outcome == DONE ? min(task->produced, task->room) : 0;
    if (outcome == DONE)
        *best_ns = min(*best_ns, now_ns() - start);
    return outcome;
}

static bool is_right(struct self_test *test, uint64_t *best_ns)
{
    size_t size = test->sample->in.size;
    enum kind kind = test->sample->kind;
    bool must_refuse_half =
        kind == CHECK_CRC || kind == INFLATE || kind == UNZSTD || kind == DECRYPT;
    for (int round = 0; round < ATTEMPTS; round++)
        if (attempt(test, size, best_ns) == DONE &&
            !sample_is_result(test->sample, buffer_span(&test->out)))
            return false;
    test->misses_end = kind == INFLATE && !test->device->slots[0].task.consumed;
    bool takes_half = must_refuse_half && attempt(test, size / 2, &(uint64_t){0}) == DONE;
    test->device->misses_truncation |= takes_half && kind == INFLATE;
    return *best_ns != UINT64_MAX && (!takes_half || kind == INFLATE);
}

/* Whether the device is correct at this size and, if that is asked, faster than the CPU. */
static bool passes(struct device *device, enum kind kind, size_t size, bool must_be_faster)
{
    struct self_test test = {device, sample_new(kind, size), {.limit = SIZE_MAX}, false};
    uint64_t best_ns = UINT64_MAX;
    bool has_passed = test.sample && buffer_reserve(&test.out, size + size / 8 + 1024);
    if (has_passed)
        memset(test.out.data, 0, test.out.capacity);
    has_passed = has_passed && is_right(&test, &best_ns) &&
                 (!must_be_faster || (!test.misses_end && best_ns < sample_cpu_ns(test.sample)));
    if (!device->has_hung) {
        sample_free(test.sample);
        buffer_free(&test.out);
    }
    return has_passed;
}

static size_t break_even_size(struct device *device, enum kind kind)
{
    static const size_t sizes[] = {16 << 10, 128 << 10, 2 << 20};
    for (size_t i = 0; i < COUNT(sizes); i++)
        if (passes(device, kind, sizes[i], true))
            return sizes[i];
    return NEVER;
}

void device_self_test(struct device *device, const struct settings *settings)
{
    /* A software device cannot beat calling the CPU's codec directly, so it is not timed. */
    bool is_measured = device->info.is_hardware && settings->backend == ON_AUTO;
    for (enum kind kind = COPY; kind < GZIP; kind++) {
        if (!(device->info.kinds & 1u << kind))
            continue;
        if (!passes(device, kind, CHECKED_BYTES, false)) {
            device->info.kinds &= ~(1u << kind);
            size_t used = strlen(device->info.text);
            snprintf(device->info.text + used, sizeof(device->info.text) - used,
                     "; its %s failed a trial", kind_stage_name(kind));
        } else if (settings->offload_bytes != MEASURED) {
            device->from_bytes[kind] = settings->offload_bytes;
        } else {
            device->from_bytes[kind] = is_measured ? break_even_size(device, kind) : NEVER;
        }
    }
}
