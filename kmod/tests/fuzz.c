// SPDX-License-Identifier: GPL-2.0
/*
 * fuzz lend|tile SEED COUNT TID...: sends the device requests that are valid or wrong in one known
 * way, and checks each answer, between requests that are pure noise. The threads given are fair
 * game.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz.h"

#define THREADS 2

int controller, observer;
static const struct target *target;
static size_t mapping_bytes;
static struct victim victims[MAX_VICTIMS];
static unsigned int victim_count, request_count;
static _Atomic unsigned int accepted, refused;
static _Thread_local unsigned short seed[3];
static char *page_end; /* unmapped memory starts here */

uint32_t below(uint32_t limit)
{
	return (uint32_t)jrand48(seed) % limit;
}

uint32_t at_least(uint32_t least)
{
	return below(2) ? least : least + below(UINT32_MAX - least);
}

uint64_t bad_address(void)
{
	const uint64_t addresses[] = {0, -1, 0xffffffff81000000, (uintptr_t)page_end - 4};

	return addresses[below(4)];
}

struct victim some_thread(void)
{
	/* No task has a start time this late, so the strangers are never taken. */
	struct victim stranger = {1 + below(2000), at_least(1U << 31)};

	return below(4) ? stranger : victims[below(victim_count)];
}

void expect(int file, unsigned long command, void *request, int error)
{
	int got = ioctl(file, command, request) < 0 ? errno : 0;

	if (got != error)
		errx(1, "request %#lx: expected errno %d, got %d", command, error, got);
	if (error)
		refused++;
	else
		accepted++;
}

static void try_noise(void)
{
	const unsigned long *commands = target->commands;
	uint32_t noise[8];

	for (int i = 0; i < 8; i++)
		noise[i] = below(2) ? below(4) : at_least(0);
	ioctl(controller, commands[below(3)], noise);
	expect(controller, commands[below(3)], (void *)bad_address(), EFAULT);
	expect(controller, commands[2] + 1 + below(0x80), noise, ENOTTY);
}

static void try_mapping(void)
{
	size_t pages = (mapping_bytes + 4095) / 4096;
	size_t bytes = 4096 * (1 + below(pages + 1));
	int protection = PROT_READ | (below(4) ? 0 : PROT_WRITE);
	off_t offset = below(4) ? 0 : 4096L * at_least(1);
	void *map = mmap(NULL, bytes, protection, MAP_SHARED, controller, offset);

	if ((map != MAP_FAILED) != (bytes <= 4096 * pages && protection == PROT_READ && !offset))
		errx(1, "mapping %zu bytes at %ld with protection %d", bytes, offset, protection);
	if (map == MAP_FAILED)
		return;
	if (mprotect(map, bytes, PROT_WRITE) == 0)
		errx(1, "the mapping became writable");
	munmap(map, bytes);
}

static void *fuzz(void *thread_seed)
{
	void (*const tries[])(void) = {target->tries[0], target->tries[1], try_noise, try_mapping};

	memcpy(seed, &thread_seed, sizeof(seed));
	for (unsigned int i = 0; i < request_count; i++)
		tries[below(4)]();
	return NULL;
}

static struct victim identify(const char *tid)
{
	struct victim thread = {.tid = atoi(tid)};
	char text[1024], *field;
	FILE *file;

	snprintf(text, sizeof(text), "/proc/%s/stat", tid);
	file = fopen(text, "r");
	if (!file || !fgets(text, sizeof(text), file))
		err(1, "thread %s", tid);
	fclose(file);
	field = strrchr(text, ')');
	for (int i = 2; i < 22; i++)
		field = strchr(field + 1, ' ');
	thread.start_ticks = strtoull(field, NULL, 10);
	return thread;
}

int main(int count, char **arguments)
{
	pthread_t threads[THREADS];

	if (count < 5 || count > 4 + MAX_VICTIMS)
		errx(2, "usage: fuzz lend|tile SEED COUNT TID...");
	target = strcmp(arguments[1], "tile") ? &lend_target : &tile_target;
	request_count = atoi(arguments[3]) / THREADS;
	for (int i = 4; i < count; i++)
		victims[victim_count++] = identify(arguments[i]);
	page_end = (char *)mmap(NULL, 8192, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 4096;
	controller = open(target->device, O_RDWR);
	observer = open(target->device, O_RDONLY);
	if (mprotect(page_end, 4096, PROT_NONE) || controller < 0 || observer < 0)
		err(1, "cannot start");
	mapping_bytes = target->prepare();

	for (long i = 0; i < THREADS; i++)
		if (pthread_create(&threads[i], NULL, fuzz, (void *)(atol(arguments[2]) << 8 | i)))
			errx(1, "cannot start a thread");
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	printf("{\"accepted\": %u, \"refused\": %u}\n", accepted, refused);
	return 0;
}
