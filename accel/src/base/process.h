/* State that a child of fork() must not inherit, and helpers for threads. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "base.h"

/* Must be called before the other functions. Only the first call does any work. */
bool process_prepare(manxflow_error *error);
/* Identifies this process: it differs from the generation of every ancestor. */
uint64_t process_generation(void);
/* Never returns 0, and never the same value twice. */
uint64_t next_unique_id(void);
void process_next_nonce(uint8_t nonce[NONCE_BYTES]);
/* Starts a thread with signals blocked, except those that its own faults raise. */
bool thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* sem_wait, which a signal does not interrupt. */
static inline void semaphore_wait(sem_t *semaphore)
{
    while (sem_wait(semaphore))
        continue;
}

/* Guards every flow's traces and keys. fork() takes it, so a child never sees half an update. */
extern pthread_mutex_t definitions_lock;
/* Held while a child of fork() makes its own runtime for a flow. */
extern pthread_mutex_t rebuild_lock;
