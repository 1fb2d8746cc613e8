/* setenv never frees what it replaces, so each entry is handed to putenv once and rewritten. */
#include "environment.h"

#include <stdlib.h>
#include <string.h>

const char *const variable_names[VARIABLES] = {"__OW_ACTIVATION_ID", "__OW_DEADLINE"};

static char entries[VARIABLES][64];
static char *values[VARIABLES];

void environment_define(void)
{
    for (int i = 0; i < VARIABLES; i++) {
        values[i] = stpcpy(stpcpy(entries[i], variable_names[i]), "=");
        putenv(entries[i]);
    }
}

/* Two buffers alternate, as the environment points into the last until all is replaced. */
static void assign_own_variables(const struct call *call)
{
    static char copies[2][MAX_VARIABLES_BYTES];
    static int turn;
    char *copy = memcpy(copies[turn ^= 1], call->variables, call->variables_length);
    for (char *entry = copy; entry < copy + call->variables_length; entry += strlen(entry) + 1)
        putenv(entry);
}

void environment_assign(const struct call *call)
{
    if (call->variables_length > 0 && call->variables_length <= MAX_VARIABLES_BYTES)
        assign_own_variables(call);
    memcpy(values[ACTIVATION_ID], call->activation_id, ACTIVATION_ID_CHARS);
    char digits[21] = {0};
    size_t first = sizeof digits - 1;
    uint64_t number = call->deadline_epoch_ms;
    do {
        digits[--first] = (char)('0' + number % 10);
        number /= 10;
    } while (number > 0);
    memcpy(values[DEADLINE], digits + first, sizeof digits - first);
}

const char *environment_value(enum variable variable)
{
    return values[variable];
}
