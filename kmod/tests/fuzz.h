/* SPDX-License-Identifier: GPL-2.0 */
/* What the fuzzer's files share. */
#ifndef FUZZ_H
#define FUZZ_H

#include <stdint.h>

#define MAX_VICTIMS 16

struct victim {
	int32_t tid;
	uint64_t start_ticks;
};

struct target {
	const char *device;
	/* The highest is last. */
	unsigned long commands[3];
	/* Asks the observer about the device, and returns the size of its mapping. */
	unsigned long (*prepare)(void);
	void (*tries[2])(void);
};

extern const struct target lend_target, tile_target;
extern int controller, observer;

uint32_t below(uint32_t limit);
uint32_t at_least(uint32_t least);
uint64_t bad_address(void);
/* One that is fair game, or one that does not exist. */
struct victim some_thread(void);
void expect(int file, unsigned long command, void *request, int error);

#endif
