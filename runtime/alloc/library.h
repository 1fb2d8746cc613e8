/*
 * libmanx_tcmalloc.so is Google's TCMalloc, with what it needs to be preloaded into any program.
 *
 * These files reach into the private members of one pinned version, with -fno-access-control.
 */
#pragma once

#include <pthread.h>

#include <tcmalloc/cpu_cache.h>
#include <tcmalloc/static_vars.h>

namespace manx
{
namespace tc = tcmalloc::tcmalloc_internal;

/* Held by the background thread unless it is asleep, and across a fork. */
extern pthread_mutex_t background_lock;

void restart_in_child();
void guard_forks();

/* True if the environment asks for reports; see tools/cli/src/commands/alloc/reading.rs. */
bool begin_reports();
void report(unsigned long background_rounds, bool is_last);
} // namespace manx
