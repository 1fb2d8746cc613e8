/* Signal settings that interpreters do not expose. */
#include "ring.h"

#include <signal.h>

EXPORTED void manx_ignore_stopped_children(void)
{
    struct sigaction action;
    sigaction(SIGCHLD, NULL, &action);
    action.sa_flags |= SA_NOCLDSTOP;
    sigaction(SIGCHLD, &action, NULL);
}
