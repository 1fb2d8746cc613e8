#include "run.h"

#include "devices/devices.h"

/* Points the stage at the field where the splice has stopped. */
static bool begin_field(struct job *job)
{
    const struct stage *stage = job->step->stage;
    const char *path = job->step->options.field;
    struct work *work = &job->work;
    struct span old = job->splice.old;
    if (stage->gives == BYTES)
        job->field_mark = begin_sized(work->out, MANXFLOW_BYTES);
    if (stage->takes == BYTES)
        return field_bytes(message_get(old.data, ""), path, &work->in, &job->error);
    work->in = old;
    return old.data || refuse(&job->error, MANXFLOW_CORRUPT, "the message has no `%s`", path);
}

static bool begin_stage(struct job *job)
{
    const struct step *step = job->step;
    if (job->has_next_field)
        return begin_field(job);
    bool is_last_copy = job->destination.data && step->stage->kind == COPY && step[1].op == END;
    job->work = (struct work){
        .in = job->data,
        .is_padded = job->is_padded,
        .out = is_last_copy ? &job->destination : job_spare(job),
        .options = &step->options,
        .keys = &job->runtime->flow->keys,
        .tenant = job->result.tenant,
        .rpc = &job->rpc,
        .error = &job->error,
    };
    if (is_last_copy && job->data.size > job->destination.capacity)
        return refuse(&job->error, MANXFLOW_TOO_LARGE, "%zu bytes do not fit a destination of %zu",
                      job->data.size, job->destination.capacity);
    if (!step->options.field)
        return true;
    if (!splice_begin(&job->splice, job->data, step->options.field, false, job->work.out,
                      &job->error))
        return false;
    return !job->splice.is_at_field || begin_field(job);
}

static bool end_field(struct job *job)
{
    const struct step *step = job->step;
    struct work *work = &job->work;
    if (work->is_narrowed)
        buffer_add(work->out, work->in.data, work->in.size);
    work->is_narrowed = false;
    if (step->stage->gives == BYTES)
        end_sized(work->out, job->field_mark);
    return splice_next(&job->splice, work->out, &job->error);
}

static bool keep_output(struct job *job)
{
    static const uint8_t truth[] = {MANXFLOW_BOOL, true};
    const struct options *options = &job->step->options;
    struct work *work = &job->work;
    if (!options->field && job->step->stage->gives)
        job->result.is_message = job->step->stage->gives == MESSAGE;
    if (work->is_narrowed) {
        job->data = work->in;
        return true;
    }
    if (!buffer_check(work->out, &job->error))
        return false;
    if (work->out == &job->destination) {
        job->data = buffer_span(work->out);
        return true;
    }
    job_swap(job);
    if (!options->flag)
        return true;
    if (!field_set(job->data, options->flag, (struct span){truth, sizeof(truth)}, job_spare(job),
                   &job->error))
        return false;
    job_swap(job);
    return true;
}

static void leave_stage(struct job *job)
{
    if (keep_output(job))
        job->step++;
}

/* Accepts a stage's output. The job stays at the step while a wildcard has more fields. */
static void end_stage(struct job *job)
{
    bool is_on_field = job->step->options.field;
    job->is_prepared = job->was_refused = false;
    if (is_on_field && !end_field(job))
        return;
    job->has_next_field = is_on_field && job->splice.is_at_field;
    if (!job->has_next_field)
        leave_stage(job);
}

static bool is_handed_off(struct job *job, enum engine current)
{
    struct runtime *runtime = job->runtime;
    enum engine engine = job->step->stage->engine;
    size_t threshold = runtime->flow->inline_bytes[engine];
    if (job->is_awaited || job->was_refused || engine == current ||
        job->work.in.size + job->backlog < threshold)
        return false;
    /* An engine with an empty queue keeps the job: it would only wake another and go to sleep. */
    if (current != NO_ENGINE && threshold &&
        !atomic_load_explicit(&runtime->engines[current].size, memory_order_relaxed))
        return false;
    job->backlog = 0;
    return engine_try_enqueue(&runtime->engines[engine], job, current != NO_ENGINE);
}

/* False if the job has been passed on. */
static bool do_stage(struct job *job, enum engine current)
{
    const struct stage *stage = job->step->stage;
    if (!job->is_prepared) {
        if (!begin_stage(job))
            return true;
        if (job->step->options.field && !job->splice.is_at_field) {
            leave_stage(job);
            return true;
        }
        job->is_prepared = true;
        if (job->runtime->offloaded_kinds & 1u << stage->kind && devices_try_offload(job))
            return false;
    }
    if (is_handed_off(job, current))
        return false;
    job->work.scratch = scratch_for(job->tenant->unique_id);
    if (stage->run(&job->work))
        end_stage(job);
    return true;
}

static void start_fork(struct job *job, enum engine current)
{
    struct job *fork = job_new(job->runtime, job->tenant, job->step + 1);
    if (!fork) {
        no_memory(&job->error);
        return;
    }
    fork->is_fork = true;
    fork->result = job->result;
    fork->rpc = job->rpc;
    fork->priority = job->priority;
    fork->deadline_ns = job->deadline_ns;
    fork->buffers[0].limit = fork->buffers[1].limit = job->buffers[0].limit;
    job_copy_in(fork, job->data);
    if (job->step->is_detached)
        job_count(fork);
    else
        (fork->parent = job->parent ?: job)->forks++;
    job_resume(fork, current);
}

static bool is_route_for(const struct route *route, manxflow_value value)
{
    manxflow_value number;
    if (value.kind == MANXFLOW_TEXT || value.kind == MANXFLOW_BYTES)
        return span_is(value_span(value), route->value);
    if (value.kind == MANXFLOW_BOOL)
        return !strcmp(route->value, value.integer ? "true" : "false");
    if (!value.kind)
        return !*route->value || !strcmp(route->value, "0") || !strcmp(route->value, "false");
    return value.kind >= MANXFLOW_INT && value.kind <= MANXFLOW_REAL &&
           number_read(span_of(route->value), &number) &&
           value_exactly(number) == value_exactly(value);
}

static void dispatch(struct job *job)
{
    const struct step *step = job->step;
    const char *method = job->rpc.method;
    manxflow_value value = {MANXFLOW_TEXT, .size = strlen(method), .data = method};
    if (step->options.by && !message_find(job->data.data, step->options.by, &value, &job->error))
        return;
    const struct route *chosen = NULL;
    for (const struct route *route = step->routes; route < step->routes + step->count; route++)
        if (route->value ? is_route_for(route, value) && !(chosen && chosen->value) : !chosen)
            chosen = route;
    if (chosen)
        job->step = chosen->trace->steps;
    else
        refuse(&job->error, MANXFLOW_FAILED, "it has no trace for this %s%s",
               step->options.by ?: "method: ", step->options.by ? "" : method);
}

static void fail(struct job *job)
{
    const struct options *options = &job->step->options;
    struct span reason = span_of(options->argument_count ? options->arguments[0] : "it failed");
    struct span given;
    if (options->field &&
        field_bytes(message_get(job->data.data, options->field), "", &given, NULL) && given.size)
        reason = given;
    refuse(&job->error, MANXFLOW_FAILED, "%.*s", (int)min(reason.size, 300), reason.data);
}

static void branch(struct job *job)
{
    bool holds = condition_holds(job->step, job->data, job->rpc.method, &job->error);
    if (!job->error.status)
        job->step += holds ? 1 : job->step->skip;
}

static void balance(struct job *job)
{
    const char *by = job->step->options.by;
    manxflow_value value;
    if (by && !message_find(job->data.data, by, &value, &job->error))
        return;
    job->queue = results_choose(job->runtime, by ? &value : NULL);
    job->step++;
}

/* A step that fails sets the job's error and leaves the job there, so that the error names it. */
bool job_advance(struct job *job, enum engine current)
{
    while (!job->error.status) {
        const struct step *step = job->step;
        switch (step->op) {
        case STAGE:
            if (!do_stage(job, current))
                return false;
            break;
        case IF:
            branch(job);
            break;
        case FORK:
            start_fork(job, current);
            job->step += step->skip;
            continue; /* A lack of memory for a fork is reported without a step. */
        case JUMP:
            job->step += step->skip;
            break;
        case LINK:
            job->step = step->routes->trace->steps;
            break;
        case DISPATCH:
            dispatch(job);
            break;
        case FAIL:
            fail(job);
            break;
        case SEND:
            if (job->runtime->outbound) {
                outbound_push(job->runtime->outbound, job);
                return false;
            }
            refuse(&job->error, MANXFLOW_DISCONNECTED, "the flow has no connections");
            break;
        case BALANCE:
            balance(job);
            break;
        case RECEIVE:
            /* The network's thread has already put the reply in the job. */
            job->step++;
            break;
        case END:
            return true;
        }
        if (job->error.status)
            job_prefix_error(job);
    }
    return true;
}

void job_resume(struct job *job, enum engine current)
{
    if (job->is_awaited)
        sem_post(&job->woken);
    else if (job_advance(job, current))
        job_finish(job);
}

void job_resume_offloaded(struct job *job, bool has_output)
{
    if (has_output)
        end_stage(job);
    if (job->error.status)
        job_prefix_error(job);
    job_resume(job, NO_ENGINE);
}
