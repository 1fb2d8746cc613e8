/* Refuses traces that could loop, meet data of the wrong shape, or wait for nothing. */
#include "trace.h"

static const char *shape_name(enum shape shape)
{
    return shape == BYTES ? "bytes" : "a message";
}

const struct step *receive_after(const struct step *send)
{
    const struct step *step = send + 1;
    while (step->op == JUMP || step->op == LINK)
        step = step->op == JUMP ? step + step->skip : step->routes->trace->steps;
    return step->op == RECEIVE && send->options.to ? step : NULL;
}

static enum shape needed_by(const struct step *step)
{
    if (step->options.field || step->options.by)
        return MESSAGE;
    if (step->op == IF)
        return condition_needs_message(step) ? MESSAGE : EITHER;
    if (step->op == STAGE)
        return step->stage->takes;
    return step->op == SEND || step->op == RECEIVE ? BYTES : EITHER;
}

static bool fits(const struct step *step, enum shape shapes, manxflow_error *error)
{
    enum shape needed = needed_by(step);
    const char *verb = shapes == EITHER ? "on one path gets" : "gets";
    if (shapes & ~needed)
        return refuse(error, MANXFLOW_INVALID, "it takes %s, and %s %s; %s", shape_name(needed),
                      verb, shape_name(shapes & ~needed),
                      needed == BYTES ? "`serialize` first, or name a field=" : "`parse` first");
    for (size_t i = 0; step->routes && i < step->count; i++) {
        const manxflow_trace *next = step->routes[i].trace;
        if (shapes & ~next->takes)
            return refuse(error, MANXFLOW_INVALID, "trace %s takes %s, and %s %s", next->name,
                          shape_name(next->takes), verb, shape_name(shapes & ~next->takes));
    }
    return true;
}

/*
 * Checks each step's input shape, and returns the index of the first that fails, or else the count
 * of steps. One pass is enough, because every jump is forwards.
 */
static size_t follow(const manxflow_trace *trace, enum shape input, manxflow_error *error)
{
    uint8_t shapes[MAX_STEPS + 1] = {input};
    for (size_t i = 0; i < trace->step_count; i++) {
        const struct step *step = &trace->steps[i];
        enum shape shape = shapes[i];
        bool is_block_end = step->op == JUMP || step->op == END;
        if (shape ? !fits(step, shape, error)
                  : !is_block_end && !refuse(error, MANXFLOW_INVALID, "it can never run")) {
            prefix_error(error, "%s", step->location);
            return i;
        }
        if (step->op == STAGE && !step->options.field && step->stage->gives)
            shape = step->stage->gives;
        if (step->op == IF || step->op == JUMP || step->op == FORK)
            shapes[i + step->skip] |= shape;
        if (!is_block_end && step->op != FAIL && !step->routes)
            shapes[i + 1] |= shape;
    }
    return trace->step_count;
}

static bool check_shapes(manxflow_trace *trace, manxflow_error *error)
{
    manxflow_error as_bytes, as_message;
    size_t bytes_reach = follow(trace, BYTES, &as_bytes);
    size_t message_reach = follow(trace, MESSAGE, &as_message);
    trace->takes = (bytes_reach == trace->step_count ? BYTES : 0) |
                   (message_reach == trace->step_count ? MESSAGE : 0);
    if (!trace->takes && error)
        *error = bytes_reach >= message_reach ? as_bytes : as_message;
    return trace->takes;
}

static bool starts_by_receiving(const struct step *step)
{
    while (step->op == LINK)
        step = step->routes->trace->steps;
    return step->op == RECEIVE;
}

/* At the start of a trace, `receive` stands for the data that the request came with. */
static bool check_waits(const manxflow_trace *trace, manxflow_error *error)
{
    for (const struct step *step = trace->steps + 1; step < trace->steps + trace->step_count;
         step++)
        if (starts_by_receiving(step) && !(step[-1].op == SEND && step[-1].options.to))
            return refuse(error, MANXFLOW_INVALID,
                          "%s: it waits for a reply, so it must come straight after `send to=`",
                          step->location);
    return true;
}

struct checking {
    struct draft *draft;
    const struct trace_store *store;
    manxflow_error *error;
};

static bool check(struct checking *checking, manxflow_trace *trace, unsigned depth);

static bool check_route(struct checking *checking, const struct step *step, struct route *route,
                        unsigned depth)
{
    route->trace = trace_named(checking->draft->first, route->name)
                       ?: store_find(checking->store, route->name);
    manxflow_error *error = checking->error;
    if (!route->trace)
        refuse(error, MANXFLOW_INVALID, "there is no trace named %s", route->name);
    else if (route->trace->progress == BEING_CHECKED)
        refuse(error, MANXFLOW_INVALID, "it makes a cycle, as trace %s leads here", route->name);
    else if (depth + route->trace->links >= MAX_LINKS)
        refuse(error, MANXFLOW_INVALID, "a request follows at most %d links", MAX_LINKS);
    else
        return check(checking, route->trace, depth + 1);
    return prefix_error(error, "%s", step->location);
}

static bool check(struct checking *checking, manxflow_trace *trace, unsigned depth)
{
    if (trace->progress == CHECKED)
        return true;
    trace->progress = BEING_CHECKED;
    for (const struct step *step = trace->steps; step < trace->steps + trace->step_count; step++) {
        unsigned forks = step->op == FORK;
        for (size_t i = 0; step->routes && i < step->count; i++) {
            if (!check_route(checking, step, &step->routes[i], depth))
                return false;
            const manxflow_trace *next = step->routes[i].trace;
            forks = forks > next->forks ? forks : next->forks;
            trace->links = trace->links > next->links ? trace->links : next->links + 1;
        }
        if ((trace->forks += forks) > MAX_FORKS)
            return refuse(checking->error, MANXFLOW_INVALID, "%s: a request has at most %d forks",
                          step->location, MAX_FORKS);
    }
    trace->progress = CHECKED;
    return check_waits(trace, checking->error) && check_shapes(trace, checking->error) &&
           trace_check_fields(trace, checking->error);
}

bool draft_check(struct draft *draft, const struct trace_store *store, manxflow_error *error)
{
    struct checking checking = {draft, store, error};
    for (manxflow_trace *trace = draft->first; trace; trace = trace->next)
        if (!check(&checking, trace, 0))
            return false;
    return true;
}
