/* The condition of an `if`: clauses of [not] PATH [TEST VALUE]. `and` binds tighter than `or`. */
#include "trace.h"

#define TEST_NAMES "==, !=, <, <=, >, >=, &"

enum test { EQUAL, UNEQUAL, BELOW, AT_MOST, ABOVE, AT_LEAST, SHARES_BITS, IS_TRUE };

static bool is_connective(const char *word)
{
    return !strcmp(word, "and") || !strcmp(word, "or");
}

static void read_literal(struct clause *clause, const char *word)
{
    clause->text = span_of(word);
    char *end;
    uint64_t bits = strtoull(word, &end, 16);
    if (!strcmp(word, "true") || !strcmp(word, "false"))
        clause->number = (manxflow_value){MANXFLOW_INT, .integer = *word == 't'};
    else if (!strncmp(word, "0x", 2) && !*end)
        clause->number = (manxflow_value){MANXFLOW_UINT, .natural = bits};
    else
        number_read(clause->text, &clause->number);
}

static bool read_clause(struct clause *clause, char ***rest, manxflow_error *error)
{
    char **word = *rest;
    if ((clause->is_negated = *word && !strcmp(*word, "not")))
        word++;
    if (!*word || !**word)
        return refuse(error, MANXFLOW_INVALID, "a field's name is missing");
    clause->path = *word++;
    if (strpbrk(clause->path, "=<>!"))
        return refuse(error, MANXFLOW_INVALID, "a test needs spaces around it, as in `kind == 3`");
    if (*clause->path == '@' && strcmp(clause->path, "@size") && strcmp(clause->path, "@method"))
        return refuse(error, MANXFLOW_INVALID, "`%s` is not @size or @method", clause->path);
    clause->test = IS_TRUE;
    if (*word && !is_connective(*word)) {
        if (!read_choice("a test", *word++, TEST_NAMES, &clause->test, error))
            return false;
        if (!*word)
            return refuse(error, MANXFLOW_INVALID, "there is nothing to compare with");
        read_literal(clause, *word++);
    }
    bool is_integer = clause->number.kind == MANXFLOW_INT || clause->number.kind == MANXFLOW_UINT;
    if (!is_integer && (clause->test == SHARES_BITS ||
                        (clause->test != IS_TRUE && !strcmp(clause->path, "@size"))))
        return refuse(error, MANXFLOW_INVALID, "`%s` is not a whole number", word[-1]);
    *rest = word;
    return !*word || is_connective(*word) ||
           refuse(error, MANXFLOW_INVALID, "`%s` is not `and` or `or`", *word);
}

bool condition_read(struct step *step, manxflow_error *error)
{
    if (!(step->clauses = calloc(step->options.argument_count + 1, sizeof(*step->clauses))))
        return no_memory(error);
    for (char **word = step->words; *word;) {
        struct clause *clause = &step->clauses[step->count++];
        clause->starts_alternative = !strcmp(*word++, "or");
        if (!read_clause(clause, &word, error))
            return false;
    }
    return true;
}

bool condition_needs_message(const struct step *step)
{
    for (size_t i = 0; i < step->count; i++)
        if (*step->clauses[i].path != '@')
            return true;
    return false;
}

/* False if the two cannot be compared. Absent and null count as zero or empty, as in protobuf. */
static bool compare(manxflow_value value, const struct clause *clause, int *order)
{
    bool is_missing = value.kind <= MANXFLOW_NULL;
    /* Numbers often come in quotes, and "1000" must not pass for less than 500. */
    manxflow_value number;
    if (value.kind == MANXFLOW_TEXT && clause->number.kind && clause->test >= BELOW &&
        number_read(value_span(value), &number))
        value = number;
    if (value.kind == MANXFLOW_TEXT || value.kind == MANXFLOW_BYTES ||
        (is_missing && !clause->number.kind)) {
        size_t shared = min(value.size, clause->text.size);
        *order = shared ? memcmp(value.data, clause->text.data, shared) : 0;
        *order = *order ?: (value.size > shared) - (clause->text.size > shared);
        return true;
    }
    if (value.kind >= MANXFLOW_LIST || !clause->number.kind)
        return false;
    long double one = value_exactly(value), other = value_exactly(clause->number);
    *order = (one > other) - (one < other);
    return *order || one == other;
}

static bool passes(manxflow_value value, const void *context)
{
    const struct clause *clause = context;
    if (clause->test == IS_TRUE)
        return value_is_true(value);
    if (clause->test == SHARES_BITS)
        return value.kind < MANXFLOW_REAL && value.natural & clause->number.natural;
    int order;
    if (!compare(value, clause, &order))
        return clause->test == UNEQUAL;
    const bool outcomes[] = {
        [EQUAL] = (order == 0),   [UNEQUAL] = (order != 0), [BELOW] = (order < 0),
        [AT_MOST] = (order <= 0), [ABOVE] = (order > 0),    [AT_LEAST] = (order >= 0),
    };
    return outcomes[clause->test];
}

static bool is_met(const struct clause *clause, struct span data, const char *method,
                   manxflow_error *error)
{
    if (*clause->path != '@')
        return message_any(data.data, clause->path, passes, clause, error);
    if (!strcmp(clause->path, "@size"))
        return passes((manxflow_value){MANXFLOW_INT, .size = data.size}, clause);
    return passes((manxflow_value){MANXFLOW_TEXT, .size = strlen(method), .data = method}, clause);
}

bool condition_holds(const struct step *step, struct span data, const char *method,
                     manxflow_error *error)
{
    bool holds = true;
    for (const struct clause *clause = step->clauses; clause < step->clauses + step->count;
         clause++) {
        if (clause->starts_alternative && holds)
            break;
        holds = (holds || clause->starts_alternative) &&
                is_met(clause, data, method, error) != clause->is_negated;
    }
    return holds;
}
