/* What belongs to one process, and must not pass to its children. */
#ifndef FLOW_PROCESS_H
#define FLOW_PROCESS_H

#include <pthread.h>
#include <semaphore.h>

#include "base.h"

/* Call it once before the others. Later calls cost little. */
bool process_prepare(manxflow_error *error);
/* Differs from that of every ancestor. */
uint64_t process_generation(void);
/* Never 0, and never the same twice. */
uint64_t next_unique_id(void);
void process_next_nonce(uint8_t nonce[NONCE_BYTES]);
/* Starts a thread that takes none of the program's signals, but for its own faults. */
bool thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* sem_wait, which a signal does not interrupt. */
static inline void semaphore_wait(sem_t *semaphore)
{
    while (sem_wait(semaphore))
        continue;
}

/* Guards every flow's traces and keys. A fork waits for it, so a child finds them whole. */
extern pthread_mutex_t definitions_lock;
/* Held while a child makes a flow's threads and devices anew. */
extern pthread_mutex_t rebuild_lock;

#endif
