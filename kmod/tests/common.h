/* SPDX-License-Identifier: GPL-2.0 */
/* Small things that the test programs share. */
#ifndef COMMON_H
#define COMMON_H

#include <err.h>
#include <time.h>

#define NS_PER_SECOND 1000000000ULL

/* Ends the program if a system call fails. */
#define MUST(call) must(call, #call)
static inline int must(int result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static inline unsigned long long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

#endif
