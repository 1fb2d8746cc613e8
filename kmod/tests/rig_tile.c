// SPDX-License-Identifier: GPL-2.0
/* The rig's commands for /dev/manx_tile. */
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../uapi/manx_tile.h"
#include "rig.h"

static int device = -1;

static void open_device(void)
{
	device = open("/dev/manx_tile", O_RDWR | O_CLOEXEC);
	reply(device < 0 ? -1 : 0);
}

void tile_quit(void)
{
	close(device);
	device = -1;
}

static void close_device(void)
{
	tile_quit();
	reply(0);
}

/* tile-policies COUNT (CPU LEADER WAYS FLAGS)... */
static void set_policies(void)
{
	struct manx_tile_policy listed[MAX_LISTED];
	struct manx_tile_list list = {MANX_TILE_ABI, number(), (uintptr_t)listed, 0};

	for (unsigned int i = 0; i < list.count; i++) {
		listed[i].cpu = number();
		listed[i].leader = number();
		listed[i].ways = number();
		listed[i].flags = number();
	}
	reply(ioctl(device, MANX_TILE_SET_POLICIES, &list));
}

/* tile-threads COUNT (TID START_TICKS FUNCTION WAYS CODE_WAYS)... */
static void set_threads(void)
{
	struct manx_tile_thread listed[MAX_LISTED] = {0};
	struct manx_tile_list list = {MANX_TILE_ABI, number(), (uintptr_t)listed, 0};

	for (unsigned int i = 0; i < list.count; i++) {
		listed[i].tid = number();
		listed[i].start_ticks = number();
		listed[i].function = number();
		listed[i].ways = number();
		listed[i].code_ways = number();
	}
	reply(ioctl(device, MANX_TILE_SET_THREADS, &list));
}

static void print_core(const struct manx_tile_core *core)
{
	__u64 written = core->events_written;
	__u64 first = written < MANX_TILE_EVENTS ? 0 : written - MANX_TILE_EVENTS + 1;

	printf("\"class_id\": %u, \"switches\": %llu, \"mask_writes\": %llu, "
	       "\"lost_classes\": %llu, \"states\": [",
	       core->class_id, core->switches, core->mask_writes, core->lost_classes);
	for (unsigned int i = 0; i < core->count; i++)
		printf("%s[%llu, %u, %u]", i ? ", " : "", core->states[i].function,
		       core->states[i].tile, core->states[i].held);
	printf("], \"events\": [");
	for (__u64 n = first; n < written; n++) {
		const struct manx_tile_event *event = &core->events[n % MANX_TILE_EVENTS];

		printf("%s[%d, %llu, %u, %llu]", n > first ? ", " : "", event->tid, event->function,
		       event->kind, event->time_ns);
	}
	printf("]");
}

/* tile-core CPU: as an observer, so that it works beside an agent. */
static void show_core(void)
{
	int observer = open("/dev/manx_tile", O_RDONLY);
	struct manx_tile_info info;
	size_t bytes;
	char *map;

	if (observer < 0 || ioctl(observer, MANX_TILE_GET_INFO, &info) < 0)
		err(1, "cannot ask the device");
	bytes = (size_t)info.cores * info.core_stride;
	map = mmap(NULL, bytes, PROT_READ, MAP_SHARED, observer, 0);
	if (map == MAP_FAILED)
		err(1, "mmap");
	printf("{\"registers\": %u, ", info.registers);
	print_core((const void *)(map + number() * info.core_stride));
	printf("}");
	munmap(map, bytes);
	close(observer);
}

const struct command tile_commands[] = {
	{"tile-open", open_device},	 {"tile-close", close_device},
	{"tile-policies", set_policies}, {"tile-threads", set_threads},
	{"tile-core", show_core},	 {NULL, NULL},
};
