/* Refuses paths that could never name a field, since a step would then do nothing in silence. */
#include "trace.h"

/* The paths that one step uses. */
struct uses {
    size_t count;
    struct use {
        const char *path;
        bool is_single; /* The step needs one field, so a wildcard means nothing to it. */
        bool is_made;   /* The step puts a value there that no schema describes. */
    } each[MAX_WORDS];
};

static void add_use(struct uses *uses, const char *path, bool is_single, bool is_made)
{
    if (path)
        uses->each[uses->count++] = (struct use){path, is_single, is_made};
}

static bool runs(const struct step *step, stage_run *run)
{
    return step->op == STAGE && step->stage->run == run;
}

static void list_uses(const struct step *step, struct uses *uses)
{
    const struct options *options = &step->options;
    uses->count = 0;
    add_use(uses, options->field, step->op == FAIL, runs(step, run_parse));
    add_use(uses, options->flag, false, true);
    add_use(uses, options->by, true, false);
    for (size_t i = 0; step->op == IF && i < step->count; i++)
        if (*step->clauses[i].path != '@')
            add_use(uses, step->clauses[i].path, false, false);
    bool is_single = runs(step, run_take) || runs(step, run_wrap);
    if (is_single || runs(step, run_set) || runs(step, run_drop))
        for (size_t i = 0; i < options->argument_count; i++)
            add_use(uses, options->arguments[i], is_single,
                    runs(step, run_set) || runs(step, run_wrap));
}

bool step_check_paths(const struct step *step, manxflow_error *error)
{
    struct uses uses;
    list_uses(step, &uses);
    for (const struct use *use = uses.each; use < uses.each + uses.count; use++) {
        if (!path_check(use->path, error))
            return false;
        if (use->is_single && path_has_wildcard(use->path))
            return refuse(error, MANXFLOW_INVALID, "it needs one field, and `%s` has a wildcard",
                          use->path);
        if (!strcmp(use->path, "@size") || !strcmp(use->path, "@method"))
            return refuse(error, MANXFLOW_INVALID, "`%s` is not a field; only `if` can test it",
                          use->path);
    }
    return true;
}

/* What `parse http` makes, described as if it had a schema. */
static struct pb_field header_fields[] = {{.kind = PB_STRING}, {.kind = PB_STRING}};
static const struct pb_type header = {
    .fields = header_fields, .field_count = COUNT(header_fields), .is_map_entry = true};
static struct pb_field response_fields[] = {
    {.name = PB_NAME("status"), .kind = PB_UINT32},
    {.name = PB_NAME("headers"), .kind = PB_MESSAGE, .is_repeated = true, .type = &header},
    {.name = PB_NAME("body"), .kind = PB_BYTES},
    {.name = PB_NAME("compressed"), .kind = PB_BOOL},
};
static const struct pb_type response = {
    .name = "an HTTP response", .fields = response_fields, .field_count = COUNT(response_fields)};
/* For a message that may have any fields. */
static const struct pb_type untyped;

static const struct pb_field *field_in(const struct pb_type *type, struct name name,
                                       manxflow_error *error)
{
    struct span suggestion = {0};
    for (const struct pb_field *field = type->fields; field < type->fields + type->field_count;
         field++) {
        if (name_is(name, field->name))
            return field;
        if (name_is(name, field->json_name))
            suggestion = field->name;
    }
    refuse(error, MANXFLOW_INVALID, "%s has no field `%.*s`%s%.*s", type->name, (int)name.text.size,
           name.text.data, suggestion.size ? "; its name here is " : "", (int)suggestion.size,
           suggestion.size ? (const char *)suggestion.data : "");
    return NULL;
}

static bool is_item_of(const struct pb_field *field, struct name name, manxflow_error *error)
{
    size_t index;
    for (size_t i = 0; field->type == &header && i < name.text.size; i++)
        if (name.text.data[i] >= 'A' && name.text.data[i] <= 'Z')
            return refuse(error, MANXFLOW_INVALID, "a header's name is in lower case here");
    return pb_is_map(field) || name.is_wildcard || name_is_index(name, &index) ||
           refuse(error, MANXFLOW_INVALID, "`%.*s` is a list; put `*` or an index after it",
                  (int)field->name.size, field->name.data);
}

static bool is_in_type(const struct pb_type *type, const char *path, manxflow_error *error)
{
    while (*path) {
        struct name name = path_take(&path);
        if (name.is_wildcard || (!*path && name_is(name, span_of(UNKNOWN_FIELDS))))
            return true;
        const struct pb_field *field = field_in(type, name, error);
        if (!field || (field->is_repeated && *path && !is_item_of(field, path_take(&path), error)))
            return false;
        const struct pb_field *value = pb_is_map(field) ? &field->type->fields[1] : field;
        if (*path && value->kind != PB_MESSAGE)
            return refuse(error, MANXFLOW_INVALID, "`%.*s` holds nothing that has fields",
                          (int)field->name.size, field->name.data);
        type = value->type;
    }
    return true;
}

/* Whether two paths may name the same field, or one may name something inside the other's. */
static bool overlap(const char *one, const char *other)
{
    while (*one && *other) {
        struct name first = path_take(&one), second = path_take(&other);
        if (!first.is_wildcard && !second.is_wildcard && !first.has_escapes &&
            !name_is(second, first.text))
            return false;
    }
    return true;
}

static bool is_made_by(const struct step *first, const struct step *last, const char *path)
{
    struct uses uses;
    for (const struct step *step = last; step >= first; step--) {
        list_uses(step, &uses);
        for (const struct use *use = uses.each; use < uses.each + uses.count; use++)
            if (use->is_made && overlap(use->path, path) &&
                (step < last || use->path != step->options.field))
                return true;
    }
    return false;
}

static const struct pb_type *type_after(const struct step *step, const struct pb_type *before)
{
    const struct options *options = &step->options;
    if (runs(step, run_wrap))
        return &untyped;
    if (!runs(step, run_parse) || options->field)
        return before;
    if (options->format == PROTOBUF)
        return options->type ?: &pb_envelope;
    return options->format == HTTP ? &response : &untyped;
}

static void merge_type(const struct pb_type **known, const struct pb_type *type)
{
    *known = !*known || *known == type ? type : &untyped;
}

/* Every jump is forwards, so one pass finds the type of a step's message on all ways to it. */
bool trace_check_fields(const manxflow_trace *trace, manxflow_error *error)
{
    const struct pb_type *types[MAX_STEPS + 1] = {&untyped};
    struct uses uses;
    for (size_t i = 0; i < trace->step_count; i++) {
        const struct step *step = &trace->steps[i];
        if (!types[i])
            continue;
        list_uses(step, &uses);
        for (size_t j = 0; j < uses.count && types[i] != &untyped; j++) {
            manxflow_error cause;
            if (!is_in_type(types[i], uses.each[j].path, &cause) &&
                !is_made_by(trace->steps, step, uses.each[j].path))
                return refuse(error, MANXFLOW_INVALID, "%s: %s", step->location, cause.text);
        }
        const struct pb_type *type = type_after(step, types[i]);
        if (step->op == IF || step->op == JUMP || step->op == FORK)
            merge_type(&types[i + step->skip], type);
        if (step->op != JUMP && step->op != END && step->op != FAIL && !step->routes)
            merge_type(&types[i + 1], type);
    }
    return true;
}
