/* The environment variables that change with every call. */
#ifndef MANX_ENVIRONMENT_H
#define MANX_ENVIRONMENT_H

#include "ring.h"

enum variable { ACTIVATION_ID, DEADLINE, VARIABLES };

extern const char *const variable_names[VARIABLES];

void environment_define(void);
void environment_assign(const struct call *call);
const char *environment_value(enum variable variable);

#endif
