/* The handler's loop, for a native action. */
#include "environment.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

/* Handlers are forks, so a generator that manx_init seeded would repeat itself in each. */
static void reseed(void)
{
    long seed;
    if (getrandom(&seed, sizeof seed, 0) == sizeof seed) {
        srandom((unsigned)seed);
        srand48(seed >> 32);
    }
}

static bool is_white(char character)
{
    return character == ' ' || character == '\n' || character == '\r' || character == '\t';
}

static void answer(const char *result)
{
    while (is_white(*result))
        result++;
    size_t length = strlen(result);
    while (length > 0 && is_white(result[length - 1]))
        length--;
    ring_reply(STATUS_RETURNED, result, length);
}

/* Returns only if the ring cannot be attached, with an errno. */
EXPORTED int manx_serve_library(const char *(*function)(const char *), int memory, int bell,
                                int output, int errors)
{
    int failure = ring_attach(memory, bell, (int[]){output, errors});
    if (failure != 0)
        return failure;
    environment_define();
    reseed();
    for (;;) {
        struct call call = ring_take();
        environment_assign(&call);
        call.payload[call.length] = '\0';
        const char *result = function(call.payload);
        answer(result == NULL ? "{}" : result);
    }
}
