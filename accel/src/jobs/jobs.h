/* Jobs, their tenants and the queues that they wait in. Nothing here runs a step. */
#pragma once

#include "state.h"

static inline void job_list_append(struct job_list *list, struct job *job)
{
    job->next = NULL;
    *(list->first ? &list->last->next : &list->first) = job;
    list->last = job;
}

/* outbound.c */
/* The network's thread sends the job's data, or a refusal to its client if the job has failed. */
void outbound_push(struct outbound_queue *queue, struct job *job);
void outbound_wake(struct outbound_queue *queue);
/* Marks the calling thread as the queue's consumer, whose own pushes need not wake it. */
void outbound_set_consumer(struct outbound_queue *queue);

/* tenant.c */
/* Makes the tenant on its first use. */
struct tenant *tenant_numbered(struct runtime *runtime, uint32_t number, manxflow_error *error);
/* As tenant_numbered, but first checks that the trace can take bytes from the network. */
struct tenant *tenant_for_inbound(struct runtime *runtime, const manxflow_trace *trace,
                                  uint32_t number, manxflow_error *error);
/* If this is false, the network's thread is woken once the tenant has room again. */
bool tenant_admits_inbound(struct runtime *runtime, struct tenant *tenant);
/* Adds a job to its tenant's `active`. */
void job_count(struct job *job);
/* Takes a job out of its tenant's `active` and inbound_bytes. */
void job_uncount(struct job *job);
/* Takes it out of inbound_bytes only, for a job that now waits on the network. */
void job_uncount_bytes(struct job *job);

/* job.c */
/* The job does not yet count towards its tenant's limit. */
struct job *job_new(struct runtime *runtime, struct tenant *tenant, const struct step *step);
/* A counted job, with its own copy of data from the network. */
struct job *job_new_inbound(struct runtime *runtime, struct tenant *tenant,
                            const manxflow_trace *trace, struct span data);
/* Returns the job to its tenant's pool, or frees it if the pools are full. */
void job_recycle(struct job *job);
/* Frees a tenant, which may be NULL, with its pool. */
void tenant_free(struct tenant *tenant);
/* Empties and returns the buffer that does not hold the job's data. */
struct buffer *job_spare(struct job *job);
/* Makes the spare buffer's contents the job's data. */
void job_swap(struct job *job);
bool job_copy_in(struct job *job, struct span data);
/* Puts the current step's location in front of the job's error. */
void job_prefix_error(struct job *job);

/* results.c */
void results_init(struct result_queue *queue);
void results_free(struct result_queue *queue);
/* Ends a job or a fork. The last of them to end delivers the job's result. */
void job_finish(struct job *job);
/* Notes that the job or one of its forks has ended. True for the last. */
bool job_join(struct job *job);
void job_make_result(struct job *job);
/* The result queue for a `balance` step: by the hash of `by`, or else a lightly loaded one. */
uint32_t results_choose(struct runtime *runtime, const manxflow_value *by);
/* The oldest result, or NULL after the timeout. A negative timeout waits for ever. */
manxflow_result *results_take(struct result_queue *queue, int timeout_ms);
void result_release(struct job *job);
/* Between these calls this thread briefly delays waking workers, so that they wake to a batch. */
void results_defer_wakes(void);
void results_flush_wakes(void);

/* engine.c */
/* The engine's threads call `run` on each job that they take. */
bool engine_init(struct engine_queue *engine, struct runtime *runtime, job_runner *run);
/* False if the queue is full, in which case the caller still owns the job. */
bool engine_try_enqueue(struct engine_queue *engine, struct job *job, bool may_overflow);
void engine_stop(struct engine_queue *engine);
void engine_free(struct engine_queue *engine);
