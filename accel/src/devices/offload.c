/* Giving work to devices, and taking it back. */
#include <sched.h>

#include "devices.h"

#define FIRST_BACKOFF_NS 1000000
#define MAX_BACKOFF_NS 10000000000

static bool is_chosen(const struct runtime *runtime, enum backend backend, const struct step *step,
                      size_t size)
{
    const struct device *device = &runtime->devices[backend];
    enum backend wanted = step->options.on ?: runtime->flow->settings.backend;
    enum kind kind = task_kind(step);
    return device->info.kinds & 1u << kind &&
           !(device->misses_truncation && step->stage->kind == INFLATE) &&
           (wanted == ON_AUTO ? size >= device->from_bytes[kind] : wanted == backend);
}

static bool can_fuse(const struct step *step)
{
    return step->op == STAGE && !step->options.field && task_kind(step) == step->stage->kind;
}

/* After each error in a row the back-off doubles, so a broken device does not delay every job. */
static void record_outcome(struct device *device, enum outcome outcome)
{
    device->outcomes[outcome]++;
    if (outcome == DONE)
        device->backoff_ns = 0;
    if (outcome == BROKEN) {
        device->backoff_ns = min(2 * device->backoff_ns + FIRST_BACKOFF_NS, MAX_BACKOFF_NS);
        device->retry_at_ns = now_ns() + device->backoff_ns;
    }
}

/* A device that has hung may yet write to its output, so that memory is never used again. */
static void abandon_output(struct job *job)
{
    struct buffer *out = job->work.out, old = *out;
    if (out == &job->destination)
        return;
    *out = (struct buffer){.limit = old.limit};
    buffer_add(out, old.data, old.size);
}

struct finished {
    struct job *job;
    struct task task;
    enum outcome outcome;
};

static bool take_finished(struct device *device, unsigned index, struct finished *finished)
{
    struct slot *slot = &device->slots[index];
    enum outcome outcome = device->driver->poll(device->handle, index, &slot->task);
    if (outcome == UNDER_WAY && now_ns() - slot->started_ns < HANG_TIMEOUT_NS)
        return false;
    if (outcome == UNDER_WAY) {
        device->has_hung = true;
        abandon_output(slot->job);
        outcome = BROKEN;
    }
    record_outcome(device, outcome);
    explicit_bzero(slot->task.keys, sizeof(slot->task.keys));
    *finished = (struct finished){slot->job, slot->task, outcome};
    device->busy &= ~(1u << index);
    return true;
}

static void *poll_device(void *argument)
{
    struct device *device = argument;
    pthread_mutex_lock(&device->lock);
    while (device->busy || !device->is_stopping) {
        if (!device->busy) {
            pthread_cond_wait(&device->has_work, &device->lock);
            continue;
        }
        bool has_progressed = false;
        for (unsigned index = 0; index < SLOTS; index++) {
            struct finished finished;
            if (!(device->busy & 1u << index) || !take_finished(device, index, &finished))
                continue;
            pthread_mutex_unlock(&device->lock);
            bool has_output = finished.outcome == DONE && task_apply(&finished.task, finished.job);
            device->done(finished.job, has_output);
            has_progressed = true;
            pthread_mutex_lock(&device->lock);
        }
        pthread_mutex_unlock(&device->lock);
        if (!has_progressed && device->driver->idle)
            device->driver->idle(device->handle);
        else if (!has_progressed)
            sched_yield();
        pthread_mutex_lock(&device->lock);
    }
    pthread_mutex_unlock(&device->lock);
    return NULL;
}

static bool start(struct device *device, struct job *job, const struct task *task)
{
    uint64_t now = now_ns();
    if (device->has_hung || now < device->retry_at_ns)
        return false;
    if (!device->has_poller &&
        !(device->has_poller = thread_start(&device->poller, "flow-device", poll_device, device)))
        return false;
    if (device->busy == UINT32_MAX) {
        record_outcome(device, FULL);
        return false;
    }
    unsigned index = (unsigned)__builtin_ctz(~device->busy);
    struct slot *slot = &device->slots[index];
    *slot = (struct slot){*task, job, now};
    enum outcome outcome = device->driver->start(device->handle, index, &slot->task);
    if (outcome != UNDER_WAY) {
        record_outcome(device, outcome);
        explicit_bzero(slot->task.keys, sizeof(slot->task.keys));
        return false;
    }
    if (!device->busy)
        pthread_cond_signal(&device->has_work);
    device->busy |= 1u << index;
    return true;
}

bool devices_try_offload(struct job *job)
{
    const struct step *step = job->step;
    size_t size = job->work.in.size;
    for (enum backend backend = ON_DSA; backend < BACKENDS; backend++) {
        struct device *device = &job->runtime->devices[backend];
        if (!is_chosen(job->runtime, backend, step, size))
            continue;
        struct task task;
        task.count = 1;
        while (task.count < device->driver->max_fused && !job->destination.data && can_fuse(step) &&
               can_fuse(step + task.count) &&
               is_chosen(job->runtime, backend, step + task.count, size))
            task.count++;
        bool is_started = task_fill(&task, job);
        if (is_started) {
            pthread_mutex_lock(&device->lock);
            is_started = start(device, job, &task);
            pthread_mutex_unlock(&device->lock);
        }
        explicit_bzero(task.keys, sizeof(task.keys));
        if (is_started)
            return true;
    }
    return false;
}
