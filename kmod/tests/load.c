// SPDX-License-Identifier: GPL-2.0
/*
 * Runs in a guest: `load KIND [COUNT]`. The Harvest kinds run until they are killed. The Primary
 * kinds repeat something COUNT times, and most print what they measured as JSON.
 */
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <linux/vhost.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "common.h"

#define US 1000ULL
#define MS 1000000ULL

/* Where the guest's clock counts instructions, this also takes that many nanoseconds. */
static void compute(unsigned long long instructions)
{
	unsigned long long turns = instructions / 50;

	__asm__ volatile("1: .rept 48; nop; .endr; dec %0; jnz 1b" : "+r"(turns) : : "cc");
}

/* The same sequence in every run, and out of step with the scheduler's tick. */
static unsigned long long between(unsigned long long least_ns, unsigned long long most_ns)
{
	return least_ns + random() % (most_ns - least_ns);
}

static struct timespec as_timespec(unsigned long long time_ns)
{
	return (struct timespec){time_ns / NS_PER_SECOND, time_ns % NS_PER_SECOND};
}

static void sleep_until(unsigned long long time_ns)
{
	struct timespec time = as_timespec(time_ns);

	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

static void print_list(const unsigned long long *numbers, int count)
{
	for (int i = 0; i < count; i++)
		printf("%s%llu", i ? ", " : "[", numbers[i]);
	puts("]");
}

static void spin(int unused __attribute__((unused)))
{
	for (;;)
		compute(MS);
}

/* Each call takes about ten million instructions. */
static void long_calls(int unused __attribute__((unused)))
{
	static char bytes[1 << 19];

	for (;;)
		MUST(getrandom(bytes, sizeof(bytes), GRND_INSECURE));
}

/* An io_uring worker polls an empty queue, and never leaves the kernel. */
static void kernel_worker(int unused __attribute__((unused)))
{
	/* On older kernels it would not inherit this thread's affinity. */
	struct io_uring_params settings = {.flags = IORING_SETUP_SQPOLL | IORING_SETUP_SQ_AFF,
					   .sq_thread_cpu = sched_getcpu(),
					   .sq_thread_idle = 3600000};
	int ring = MUST(syscall(SYS_io_uring_setup, 8, &settings));

	/* It starts by going to sleep, and a wake before that is lost. */
	for (unsigned long long pause_ns = MS;; pause_ns *= 2) {
		sleep_until(now_ns() + pause_ns);
		MUST(syscall(SYS_io_uring_enter, ring, 0, 0, IORING_ENTER_SQ_WAKEUP, NULL, 0));
	}
}

/* Starts many processes and says so. They spin once their input has ended. */
static void crowd(int count)
{
	char byte;

	while (count && MUST(fork()))
		count--;
	if (!count)
		dprintf(STDOUT_FILENO, "started\n");
	MUST(read(STDIN_FILENO, &byte, 1));
	spin(0);
}

/* Long requests. Prints the percentage of their time that went to anything but their own code. */
static void bursts(int count)
{
	const unsigned long long burst_ns = 20 * MS;
	unsigned long long took_ns = 0;

	for (int i = 0; i < count; i++) {
		unsigned long long due_ns = now_ns() + between(1 * MS, 5 * MS);

		sleep_until(due_ns);
		compute(burst_ns);
		took_ns += now_ns() - due_ns;
	}
	printf("%f\n", 100 - 100.0 * count * burst_ns / took_ns);
}

/* Short requests. Prints how long after its timer each one began. */
static void requests(int count)
{
	unsigned long long late_ns[count];

	for (int i = 0; i < count; i++) {
		unsigned long long due_ns = now_ns() + between(100 * US, 500 * US);

		sleep_until(due_ns);
		late_ns[i] = now_ns() - due_ns;
		compute(100 * US);
	}
	print_list(late_ns, count);
}

/* Before Linux 6.4 the worker is a kernel thread, which does not inherit its owner's affinity. */
static void bring_vhost_worker_here(void)
{
	char command[100];

	snprintf(command, sizeof(command),
		 "for id in $(pidof vhost-%d); do taskset -pc %d $id; done >/dev/null", getpid(),
		 sched_getcpu());
	MUST(system(command));
}

/*
 * Wakes a vhost worker from interrupts, as arriving packets do, while this thread sleeps. Each
 * interrupt is a timer's, whose asynchronous poll has a kernel thread signal the queue's eventfd.
 * Prints when the interrupts were due.
 */
static void vhost_wakes(int count)
{
	int device = MUST(open("/dev/vhost-net", O_RDWR));
	struct vhost_vring_file kick = {.fd = MUST(eventfd(0, 0))};
	unsigned long long due_ns[count], last_ns;
	aio_context_t context = 0;

	MUST(ioctl(device, VHOST_SET_OWNER));
	bring_vhost_worker_here();
	MUST(ioctl(device, VHOST_SET_VRING_KICK, &kick));
	MUST(syscall(SYS_io_setup, count, &context));
	/* All must be set before the first fires. A slow guest takes far longer over a system call.
	 */
	last_ns = now_ns();
	close(MUST(timerfd_create(CLOCK_MONOTONIC, 0)));
	last_ns += 30 * MS + 4 * count * (now_ns() - last_ns);
	for (int i = 0; i < count; i++)
		due_ns[i] = last_ns += between(200 * US, MS);
	for (int i = 0; i < count; i++) {
		struct itimerspec timer = {.it_value = as_timespec(due_ns[i])};
		struct iocb poll = {.aio_lio_opcode = IOCB_CMD_POLL,
				    .aio_fildes = MUST(timerfd_create(CLOCK_MONOTONIC, 0)),
				    .aio_buf = POLLIN,
				    .aio_flags = IOCB_FLAG_RESFD,
				    .aio_resfd = kick.fd};

		MUST(timerfd_settime(poll.aio_fildes, TFD_TIMER_ABSTIME, &timer, NULL));
		MUST(syscall(SYS_io_submit, context, 1, &(struct iocb *){&poll}));
	}
	sleep_until(last_ns + 10 * MS);
	print_list(due_ns, count);
}

static int compare(const void *left, const void *right)
{
	return *(const int *)left - *(const int *)right;
}

/*
 * Passes a byte to and fro with whatever echoes its output to its input. Prints, to standard error,
 * the median time of a round trip: two wakes and two switches.
 */
static void round_trips(int count)
{
	int took_ns[count];
	char byte = 0;

	for (int i = 0; i < count; i++) {
		unsigned long long began_ns = now_ns();

		MUST(write(STDOUT_FILENO, &byte, 1));
		MUST(read(STDIN_FILENO, &byte, 1));
		took_ns[i] = now_ns() - began_ns;
	}
	qsort(took_ns, count, sizeof(*took_ns), compare);
	fprintf(stderr, "%d\n", took_ns[count / 2]);
}

static void echo(int unused __attribute__((unused)))
{
	char byte;

	while (read(STDIN_FILENO, &byte, 1) == 1)
		MUST(write(STDOUT_FILENO, &byte, 1));
}

/*
 * Pins a thread to CPU 2 and then widens it to 1 and 2, again and again, as its owner might. Counts
 * the times that its affinity is not what was last set.
 */
static void repin(int tid)
{
	unsigned long long strange = 0;

	for (int turn = 0; turn < 200; turn++) {
		unsigned long wanted = turn % 2 ? 0x6 : 0x4;
		unsigned long long until_ns = now_ns() + 20 * MS;

		MUST(sched_setaffinity(tid, sizeof(wanted), (cpu_set_t *)&wanted));
		while (now_ns() < until_ns) {
			cpu_set_t found;

			MUST(sched_getaffinity(tid, sizeof(found), &found));
			strange += memcmp(&found, &wanted, sizeof(wanted)) != 0;
		}
	}
	printf("{\"strange\": %llu}\n", strange);
}

static const struct kind {
	const char *name;
	void (*run)(int count);
} kinds[] = {
	{"spin", spin},
	{"long-calls", long_calls},
	{"kernel-worker", kernel_worker},
	{"crowd", crowd},
	{"bursts", bursts},
	{"requests", requests},
	{"vhost-wakes", vhost_wakes},
	{"round-trips", round_trips},
	{"echo", echo},
	{"repin", repin},
};

int main(int count, char **words)
{
	prctl(PR_SET_TIMERSLACK, 1);
	for (size_t i = 0; count > 1 && i < sizeof(kinds) / sizeof(*kinds); i++) {
		if (!strcmp(words[1], kinds[i].name)) {
			kinds[i].run(count > 2 ? atoi(words[2]) : 1);
			return 0;
		}
	}
	errx(2, "usage: load KIND [COUNT]");
}
