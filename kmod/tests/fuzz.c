// SPDX-License-Identifier: GPL-2.0
/*
 * fuzz SEED COUNT [TID]...: sends the device requests that are valid or wrong in one known way, and
 * checks each answer, between requests that are pure noise. The threads given are fair game.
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

#include "../uapi/manx_lend.h"

#define MAX_VICTIMS 16
#define THREADS 2

static int controller, observer;
static struct manx_lend_info info;
static struct manx_lend_thread victims[MAX_VICTIMS];
static unsigned int victim_count, request_count;
static _Atomic unsigned int accepted, refused;
static _Thread_local unsigned short seed[3];
static char *page_end; /* unmapped memory starts here */

static uint32_t below(uint32_t limit)
{
	return (uint32_t)jrand48(seed) % limit;
}

static uint32_t at_least(uint32_t least)
{
	return below(2) ? least : least + below(UINT32_MAX - least);
}

static uint64_t bad_address(void)
{
	const uint64_t addresses[] = {0, -1, 0xffffffff81000000, (uintptr_t)page_end - 4};

	return addresses[below(4)];
}

static void expect(int file, unsigned long command, void *request, int error)
{
	int got = ioctl(file, command, request) < 0 ? errno : 0;

	if (got != error)
		errx(1, "request %#lx: expected errno %d, got %d", command, error, got);
	if (error)
		refused++;
	else
		accepted++;
}

static void try_policies(void)
{
	struct manx_lend_policy listed[MAX_VICTIMS];
	struct manx_lend_policies request = {MANX_LEND_ABI, 1 + below(3), (uintptr_t)listed};
	struct manx_lend_policy *last = &listed[request.count - 1];
	int error = EINVAL;

	for (unsigned int i = 0; i < request.count; i++)
		listed[i] = (struct manx_lend_policy){below(info.cores), below(3),
						      below(8) & info.supported_flags, below(2000)};
	switch (below(14)) {
	case 0:
		last->cpu = at_least(info.cores);
		break;
	case 1:
		last->mode = at_least(MANX_LEND_KEEP + 1);
		break;
	case 2:
		last->flags |= 8U << below(29);
		break;
	case 3:
		last->threshold_us = at_least(MANX_LEND_MAX_THRESHOLD_US + 1);
		break;
	case 4:
		request.abi = at_least(MANX_LEND_ABI + 1), error = EPROTO;
		break;
	case 5:
		request.count = at_least(info.cores + 1), error = E2BIG;
		break;
	case 6:
		request.policies = bad_address(), error = EFAULT;
		break;
	case 7:
		expect(observer, MANX_LEND_SET_POLICIES, &request, EBADF);
		return;
	default:
		error = 0;
	}
	expect(controller, MANX_LEND_SET_POLICIES, &request, error);
}

static void try_harvest(void)
{
	struct manx_lend_thread listed[MAX_VICTIMS];
	struct manx_lend_harvest request = {MANX_LEND_ABI, 1 + below(MAX_VICTIMS),
					    (uintptr_t)listed, below(2) ? 0 : jrand48(seed)};
	struct manx_lend_thread *last = &listed[request.count - 1];
	int error = EINVAL;

	/* No task has a start time this late, so the strangers are never taken. */
	for (unsigned int i = 0; i < request.count; i++) {
		struct manx_lend_thread stranger = {1 + below(2000), 0, at_least(1U << 31)};

		listed[i] = below(4) ? stranger : victims[below(victim_count)];
	}
	switch (below(10)) {
	case 0:
		last->tid = -(int)below(1U << 31);
		break;
	case 1:
		last->reserved = at_least(1);
		break;
	case 2:
		request.abi = 0, error = EPROTO;
		break;
	case 3:
		request.count = at_least(MANX_LEND_MAX_THREADS + 1), error = E2BIG;
		break;
	case 4:
		request.threads = bad_address(), error = EFAULT;
		break;
	case 5:
		expect(observer, MANX_LEND_SET_HARVEST, &request, EBADF);
		return;
	default:
		error = 0;
	}
	expect(controller, MANX_LEND_SET_HARVEST, &request, error);
}

static void try_noise(void)
{
	const unsigned long commands[] = {MANX_LEND_GET_INFO, MANX_LEND_SET_POLICIES,
					  MANX_LEND_SET_HARVEST};
	uint32_t noise[8];

	for (int i = 0; i < 8; i++)
		noise[i] = below(2) ? below(4) : at_least(0);
	ioctl(controller, commands[below(3)], noise);
	expect(controller, commands[below(3)], (void *)bad_address(), EFAULT);
	expect(controller, _IOW(MANX_LEND_MAGIC, 0x43 + below(0x80), noise), noise, ENOTTY);
}

static void try_mapping(void)
{
	size_t pages = ((size_t)info.cores * info.stats_stride + 4095) / 4096;
	size_t bytes = 4096 * (1 + below(pages + 1));
	int protection = PROT_READ | (below(4) ? 0 : PROT_WRITE);
	off_t offset = below(4) ? 0 : 4096L * at_least(1);
	void *map = mmap(NULL, bytes, protection, MAP_SHARED, controller, offset);

	if ((map != MAP_FAILED) != (bytes <= 4096 * pages && protection == PROT_READ && !offset))
		errx(1, "mapping %zu bytes at %ld with protection %d", bytes, offset, protection);
	if (map == MAP_FAILED)
		return;
	if (mprotect(map, bytes, PROT_WRITE) == 0)
		errx(1, "the statistics became writable");
	munmap(map, bytes);
}

static void *fuzz(void *thread_seed)
{
	void (*const tries[])(void) = {try_policies, try_harvest, try_noise, try_mapping};

	memcpy(seed, &thread_seed, sizeof(seed));
	for (unsigned int i = 0; i < request_count; i++)
		tries[below(4)]();
	return NULL;
}

static struct manx_lend_thread identify(const char *tid)
{
	struct manx_lend_thread thread = {.tid = atoi(tid)};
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

	if (count < 4 || count > 3 + MAX_VICTIMS)
		errx(2, "usage: fuzz SEED COUNT TID...");
	request_count = atoi(arguments[2]) / THREADS;
	for (int i = 3; i < count; i++)
		victims[victim_count++] = identify(arguments[i]);
	page_end = (char *)mmap(NULL, 8192, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 4096;
	controller = open("/dev/manx_lend", O_RDWR);
	observer = open("/dev/manx_lend", O_RDONLY);
	if (mprotect(page_end, 4096, PROT_NONE) || controller < 0 || observer < 0 ||
	    ioctl(observer, MANX_LEND_GET_INFO, &info))
		err(1, "cannot start");

	for (long i = 0; i < THREADS; i++)
		if (pthread_create(&threads[i], NULL, fuzz, (void *)(atol(arguments[1]) << 8 | i)))
			errx(1, "cannot start a thread");
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	printf("{\"accepted\": %u, \"refused\": %u}\n", accepted, refused);
	return 0;
}
