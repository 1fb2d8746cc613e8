// SPDX-License-Identifier: GPL-2.0
/* Runs in a guest, with machines and the device at a test's command: a line in, a JSON line out. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../uapi/manx_lend.h"
#include "common.h"
#include "rig.h"
#include "vm.h"

#define TIMEOUT_NS 20000000000ULL

static struct vm vms[MAX_VMS];
static unsigned int vm_count;
static int device = -1;

static char *word(void)
{
	return strtok(NULL, " \n");
}

long long number(void)
{
	const char *text = word();

	if (!text)
		errx(1, "a number is missing");
	return strtoll(text, NULL, 0);
}

static struct vm *named_vm(void)
{
	return &vms[number()];
}

void reply(int result)
{
	printf("%d", result < 0 ? -errno : result);
}

static bool moves_from(volatile uint32_t *counter, uint32_t before)
{
	unsigned long long deadline_ns = now_ns() + TIMEOUT_NS;

	while (*counter == before && now_ns() < deadline_ns)
		usleep(200);
	return *counter != before;
}

/* start KIND RIVAL CPUS [CGROUP] */
static void start(void)
{
	struct vm_options options;

	options.kind = number();
	options.rival = number();
	options.cpus = number();
	options.cgroup = word();
	vms[vm_count] = vm_start(vm_count, &options);
	printf("[%u, %d, %d]", vm_count, vms[vm_count].pid, vms[vm_count].counters->tid);
	vm_count++;
}

static void show(void)
{
	const struct vm *vm = named_vm();
	volatile struct vm_counters *counters = vm->counters;

	printf("{\"progress\": %u, \"wakes\": %u, \"served\": %u, \"overlaps\": %u, "
	       "\"signals\": %u, \"is_paused\": %u, \"is_preempted\": %u, \"steal_ns\": %llu}",
	       counters->progress, counters->wakes, counters->served, counters->overlaps,
	       counters->signals, counters->is_paused, vm->steal->preempted & KVM_VCPU_PREEMPTED,
	       vm->steal->steal);
}

/* busy VM 0|1: returns once the server is inside a request that lasts, or has left it. */
static void busy(void)
{
	struct vm *vm = named_vm();
	bool is_busy = number();
	volatile uint32_t *counter = is_busy ? &vm->counters->wakes : &vm->counters->served;
	uint32_t before = *counter;

	vm->counters->stays_busy = is_busy;
	if (is_busy)
		vm_request(vm);
	reply(moves_from(counter, before));
}

/* cycles SERVER SPINNER COUNT: waits for a loan, sends a request, and waits for its end. */
static void cycles(void)
{
	struct vm *server = named_vm();
	struct vm *spinner = named_vm();
	unsigned long long least_wait_ns = -1;
	long long count = number(), done;

	for (done = 0; done < count; done++) {
		uint32_t served = server->counters->served;
		unsigned long long sent_ns = now_ns();

		vm_request(server);
		if (!moves_from(&server->counters->served, served) ||
		    !moves_from(&spinner->counters->progress, spinner->counters->progress))
			break;
		if (now_ns() - sent_ns < least_wait_ns)
			least_wait_ns = now_ns() - sent_ns;
	}
	printf("{\"done\": %lld, \"shortest_ns\": %llu}", done, least_wait_ns);
}

/* signal VM NUMBER WANTS_PAUSE */
static void send_signal(void)
{
	struct vm *vm = named_vm();
	int signal_number = number();

	vm->counters->wants_pause = number();
	reply(tgkill(vm->pid, vm->counters->tid, signal_number));
}

static void reap(void)
{
	reply(waitpid(named_vm()->pid, NULL, WNOHANG));
}

static void cookie(void)
{
	uint64_t value;

	if (prctl(PR_SCHED_CORE, PR_SCHED_CORE_GET, number(), PR_SCHED_CORE_SCOPE_THREAD, &value))
		reply(-1);
	else
		printf("%lu", value);
}

static void open_device(void)
{
	device = open("/dev/manx_lend", O_RDWR);
	reply(device < 0 ? -1 : 0);
}

static void close_device(void)
{
	reply(close(device));
}

/* policies COUNT (CPU MODE FLAGS THRESHOLD_US)... */
static void set_policies(void)
{
	struct manx_lend_policy listed[MAX_LISTED];
	struct manx_lend_policies request = {MANX_LEND_ABI, number(), (uintptr_t)listed};

	for (unsigned int i = 0; i < request.count; i++) {
		listed[i].cpu = number();
		listed[i].mode = number();
		listed[i].flags = number();
		listed[i].threshold_us = number();
	}
	reply(ioctl(device, MANX_LEND_SET_POLICIES, &request));
}

/* harvest COUNT (TID START_TICKS)... */
static void set_harvest(void)
{
	struct manx_lend_thread listed[MAX_LISTED] = {0};
	struct manx_lend_harvest request = {MANX_LEND_ABI, number(), (uintptr_t)listed, 0};

	for (unsigned int i = 0; i < request.count; i++) {
		listed[i].tid = number();
		listed[i].start_ticks = number();
	}
	reply(ioctl(device, MANX_LEND_SET_HARVEST, &request));
}

static void print_histogram(const char *name, const __u64 *buckets)
{
	printf(", \"%s\": [", name);
	for (int i = 0; i < MANX_LEND_BUCKETS; i++)
		printf("%s%llu", i ? ", " : "", buckets[i]);
	printf("]");
}

/* stats CPU: as an observer, so that it works beside an agent. */
static void stats(void)
{
	int observer = open("/dev/manx_lend", O_RDONLY);
	struct manx_lend_stats core;
	struct manx_lend_info info;
	size_t bytes;
	char *map;

	if (observer < 0 || ioctl(observer, MANX_LEND_GET_INFO, &info) < 0)
		err(1, "cannot ask the device");
	bytes = (size_t)info.cores * info.stats_stride;
	map = mmap(NULL, bytes, PROT_READ, MAP_SHARED, observer, 0);
	if (map == MAP_FAILED)
		err(1, "mmap");
	memcpy(&core, map + number() * info.stats_stride, sizeof(core));
	munmap(map, bytes);
	close(observer);

	printf("{\"occupant\": %u, \"tid\": %d, \"mode\": %u, \"lent_ns\": %llu, \"loans\": %llu, "
	       "\"reclaims\": %llu, \"holds\": %llu, \"moves\": %llu, \"graces\": %llu, "
	       "\"flushes\": %llu, \"barriers\": %llu",
	       core.occupant, core.tid, core.mode, core.lent_ns, core.loans, core.reclaims,
	       core.holds, core.moves, core.graces, core.flushes, core.barriers);
	print_histogram("idle", core.idle_histogram);
	print_histogram("reclaim", core.reclaim_histogram);
	printf("}");
}

static void quit(void)
{
	for (unsigned int i = 0; i < vm_count; i++)
		if (waitpid(vms[i].pid, NULL, WNOHANG) == 0 && kill(vms[i].pid, SIGKILL) == 0)
			waitpid(vms[i].pid, NULL, 0);
	close(device);
	tile_quit();
	puts("0");
	exit(0);
}

static const struct command commands[] = {
	{"start", start},
	{"show", show},
	{"busy", busy},
	{"cycles", cycles},
	{"signal", send_signal},
	{"reap", reap},
	{"open", open_device},
	{"close", close_device},
	{"policies", set_policies},
	{"harvest", set_harvest},
	{"stats", stats},
	{"quit", quit},
	{"cookie", cookie},
	{NULL, NULL},
};

static const struct command *find(const struct command *command, const char *name)
{
	while (command->name && strcmp(command->name, name))
		command++;
	return command->name ? command : NULL;
}

int main(void)
{
	char line[4096];

	while (fgets(line, sizeof(line), stdin)) {
		const char *name = strtok(line, " \n");
		const struct command *command = find(commands, name) ?: find(tile_commands, name);

		if (!command)
			errx(1, "unknown command %s", name);
		command->run();
		puts("");
		fflush(stdout);
	}
	return 0;
}
