/* Offloading stages to devices. If a device fails a stage, the CPU runs that stage again. */
#pragma once

#include "driver.h"
#include "jobs/jobs.h"

#define NEVER SIZE_MAX
#define HANG_TIMEOUT_NS 10000000000

struct slot {
    struct task task;
    struct job *job;
    uint64_t started_ns;
};

/* Takes a job back from a device. Without `has_output`, the CPU has to run the stage. */
typedef void offload_callback(struct job *job, bool has_output);

struct device {
    const struct driver *driver;
    offload_callback *done; /* Called on the poller's thread. */
    struct device_info info;
    size_t from_bytes[KINDS]; /* The least input for which the device is chosen. */
    bool misses_truncation;   /* It accepts a cut stream, so it gets only gzip. */
    pthread_mutex_t lock;     /* Guards the fields below. */
    void *handle;             /* NULL unless it is open. */
    pthread_cond_t has_work;
    pthread_t poller;
    bool has_poller, is_stopping, has_hung;
    uint32_t busy; /* A bit for each slot that is in use. */
    uint64_t backoff_ns, retry_at_ns;
    uint64_t outcomes[OUTCOMES];
    struct slot slots[SLOTS];
};

/* setup.c. A device that cannot be opened is no error; this fails only for lack of memory. */
bool devices_open(struct runtime *runtime, offload_callback *done);
bool devices_have_backend(struct runtime *runtime, enum backend backend, manxflow_error *error);
void devices_close(struct runtime *runtime);
void devices_report(struct runtime *runtime, struct buffer *out);

/* self_test.c. Withdraws the kinds of stage that the device gets wrong, and sets from_bytes. */
void device_self_test(struct device *device, const struct settings *settings);

/* offload.c. True if a device has taken the job. */
bool devices_try_offload(struct job *job);

/* task.c */
/* The kind that a device needs for this step, or CPU_ONLY. */
enum kind task_kind(const struct step *step);
/* Describes the job's next `task->count` steps. False if a device cannot be given them. */
bool task_fill(struct task *task, struct job *job);
/* Moves the job to the task's last step, with its output. False if that cannot be trusted. */
bool task_apply(const struct task *task, struct job *job);
