/* Builds a draft's traces a step at a time, from each step's words. */
#include <stdio.h>

#include "trace.h"

/* The steps that are not stages. `options` is as a stage's. */
static const struct control {
    const char *name;
    enum op op;
    const char *options;
    size_t max_arguments;
} controls[] = {
    {"if", IF, NULL, MAX_WORDS},
    {"else", JUMP, NULL, 0},
    {"end", JUMP, NULL, 0},
    {"fork", FORK, NULL, 1},
    {"link", LINK, NULL, 1},
    {"dispatch", DISPATCH, NULL, MAX_WORDS},
    {"fail", FAIL, "field", 1},
    {"send", SEND, "to, timeout-ms", 0},
    {"receive", RECEIVE, "timeout-ms", 0},
    {"balance", BALANCE, "by", 0},
};

manxflow_trace *trace_named(manxflow_trace *list, const char *name)
{
    while (list && strcmp(list->name, name))
        list = list->next;
    return list;
}

bool draft_begin_trace(struct draft *draft, const char *name, manxflow_error *error)
{
    if (!*name || strlen(name) > MAX_NAME)
        return refuse(error, MANXFLOW_INVALID, "a trace's name has 1 to %d bytes", MAX_NAME);
    if (++draft->trace_count > MAX_TRACES)
        return refuse(error, MANXFLOW_INVALID, "a flow has at most %d traces", MAX_TRACES);
    if (trace_named(draft->first, name))
        return refuse(error, MANXFLOW_INVALID, "there is already a trace named %s", name);
    manxflow_trace *trace = calloc(1, sizeof(*trace));
    if (!trace || !(trace->name = strdup(name))) {
        free(trace);
        return no_memory(error);
    }
    *(draft->last ? &draft->last->next : &draft->first) = trace;
    draft->last = trace;
    return true;
}

bool draft_end_trace(struct draft *draft, manxflow_error *error)
{
    manxflow_trace *trace = draft->last;
    if (!trace->step_count)
        return refuse(error, MANXFLOW_INVALID, "trace %s has no steps", trace->name);
    return !draft->depth || refuse(error, MANXFLOW_INVALID, "%s: it has no `end`",
                                   trace->steps[draft->open[draft->depth - 1]].location);
}

static bool takes_at_most(const struct step *step, size_t arguments, manxflow_error *error)
{
    return step->options.argument_count <= arguments ||
           refuse(error, MANXFLOW_INVALID, "`%s` is one word too many",
                  step->options.arguments[arguments]);
}

static bool open_block(struct draft *draft, manxflow_error *error)
{
    if (draft->depth == MAX_NESTING)
        return refuse(error, MANXFLOW_INVALID, "blocks nest at most %d deep", MAX_NESTING);
    draft->open[draft->depth++] = draft->last->step_count - 1;
    return true;
}

static bool close_block(struct draft *draft, struct step *step, bool is_else, manxflow_error *error)
{
    struct step *opening = draft->depth ? &draft->last->steps[draft->open[--draft->depth]] : NULL;
    if (!opening || (is_else && opening->op != IF))
        return refuse(error, MANXFLOW_INVALID, "it belongs to no `if`%s",
                      is_else ? "" : " or `fork`");
    opening->skip = (uint32_t)(step - opening) + 1;
    step->op = opening->op == FORK ? END : JUMP;
    step->skip = 1;
    return !is_else || open_block(draft, error);
}

static bool read_routes(struct step *step, manxflow_error *error)
{
    struct options *options = &step->options;
    if (!(step->routes = calloc(options->argument_count + 1, sizeof(*step->routes))))
        return no_memory(error);
    for (size_t i = 0; i < options->argument_count; i++) {
        char *word = (char *)options->arguments[i], *sign = strrchr(word, '=');
        if (step->op == LINK) {
            step->routes[step->count++].name = word;
        } else if (!i && value_of(word, "by")) {
            options->by = value_of(word, "by");
        } else if (sign) {
            *sign = '\0';
            for (size_t earlier = options->by != NULL; earlier < i; earlier++)
                if (!strcmp(options->arguments[earlier], word))
                    return refuse(error, MANXFLOW_INVALID, "`%s` is given twice", word);
            step->routes[step->count++] =
                (struct route){strcmp(word, "*") ? word : NULL, sign + 1, NULL};
        } else {
            return refuse(error, MANXFLOW_INVALID, "`%s` is not VALUE=TRACE", word);
        }
    }
    return step->count || refuse(error, MANXFLOW_INVALID, "it names no trace");
}

static bool read_control(struct draft *draft, struct step *step, const struct control *control,
                         manxflow_error *error)
{
    step->op = control->op;
    if (!options_read(step, control->options, draft, error) ||
        !takes_at_most(step, control->max_arguments, error))
        return false;
    switch (step->op) {
    case IF:
        return condition_read(step, error) && open_block(draft, error);
    case JUMP:
        return close_block(draft, step, !strcmp(control->name, "else"), error);
    case FORK:
        step->is_detached = step->options.argument_count;
        if (step->is_detached && strcmp(step->options.arguments[0], "detached"))
            return refuse(error, MANXFLOW_INVALID, "only `detached` may follow `fork`");
        return open_block(draft, error);
    case LINK:
    case DISPATCH:
        return read_routes(step, error);
    default:
        return true;
    }
}

static bool read_step(struct draft *draft, struct step *step, manxflow_error *error)
{
    if (strlen(step->line) > 2 * MAX_LINE_BYTES)
        return refuse(error, MANXFLOW_INVALID, "it is too long");
    if (!is_utf8(span_of(step->line)))
        return refuse(error, MANXFLOW_INVALID, "it is not UTF-8 text; save it as UTF-8");
    for (size_t i = 0; i < COUNT(controls); i++)
        if (!strcmp(step->words[0], controls[i].name))
            return read_control(draft, step, &controls[i], error);
    if ((step->stage = stage_named(step->words[0]))) {
        step->op = STAGE;
        return options_read(step, step->stage->options, draft, error) &&
               (step->stage->prepare ? step->stage->prepare(&step->options, error)
                                     : takes_at_most(step, 0, error));
    }
    struct buffer names = {.limit = SIZE_MAX};
    stage_add_names(&names);
    for (size_t i = 0; i < COUNT(controls); i++)
        buffer_print(&names, ", %s", controls[i].name);
    refuse(error, MANXFLOW_INVALID, "there is no such step; there are %.*s", (int)names.size,
           names.data);
    buffer_free(&names);
    return false;
}

static char *location_of(const struct draft *draft, const char *text, size_t line)
{
    enum { SHOWN = 80 };
    int shown = (int)min(strlen(text), SHOWN);
    while (shown && (text[shown] & 0xc0) == 0x80)
        shown--;
    const char *more = text[shown] ? "..." : "";
    char *location;
    int size = draft->file && *draft->file
                   ? asprintf(&location, "%s:%zu, `%.*s%s`", draft->file, line, shown, text, more)
                   : asprintf(&location, "trace %s, step %zu, `%.*s%s`", draft->last->name,
                              draft->last->step_count, shown, text, more);
    return size < 0 ? NULL : location;
}

bool draft_add_step(struct draft *draft, const char *const *words, size_t line,
                    manxflow_error *error)
{
    manxflow_trace *trace = draft->last;
    size_t word_count = 0;
    while (words[word_count])
        word_count++;
    if (trace->step_count == MAX_STEPS || !word_count || word_count > MAX_WORDS)
        return refuse(error, MANXFLOW_INVALID,
                      "trace %s: a trace has at most %d steps, of 1 to %d words", trace->name,
                      MAX_STEPS, MAX_WORDS);
    struct step *steps = reallocarray(trace->steps, trace->step_count + 2, sizeof(*steps));
    if (!steps)
        return no_memory(error);
    trace->steps = steps;
    struct step *step = &steps[trace->step_count++];
    step[0] = step[1] = (struct step){.op = END};
    if (!(step->words = words_copy(words)) || !(step->line = words_join(words)) ||
        !(step->location = location_of(draft, step->line, line)))
        return no_memory(error);
    return (read_step(draft, step, error) && step_check_paths(step, error)) ||
           prefix_error(error, "%s", step->location);
}

void draft_free(struct draft *draft)
{
    for (manxflow_trace *trace; (trace = draft->first); free(trace)) {
        draft->first = trace->next;
        for (size_t i = 0; i < trace->step_count; i++) {
            struct step *step = &trace->steps[i];
            buffer_free(&step->options.values);
            free(step->options.arguments);
            free(step->clauses);
            free(step->routes);
            free(step->line);
            free(step->location);
            free(step->words);
        }
        free(trace->steps);
        free(trace->name);
    }
    for (struct schema_file *file; (file = draft->schemas); free(file)) {
        draft->schemas = file->next;
        schema_free(&file->schema);
        free(file->path);
    }
}
