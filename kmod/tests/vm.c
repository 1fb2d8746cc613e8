// SPDX-License-Identifier: GPL-2.0
#include "vm.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

#define RAM_BYTES 0x10000
#define CODE_ADDRESS 0x1000
#define IRQ 5
#define VECTOR (0x20 + IRQ)
#define TIMER_VECTOR 0x30
#define CPUID_X2APIC (1U << 21)

/* Real-mode code. %bx addresses the machine's counters, and %si its rival's. */
extern const char guest_spinner[], guest_server[], guest_interrupt[];
extern const char guest_ticker[], guest_tick[], guest_end[];
__asm__(".pushsection .rodata; .code16\n"
	"guest_spinner: incl (%bx); jmp guest_spinner\n"
	/* Sets up the interrupt controller, with only our line unmasked. */
	"guest_server: mov $0x11, %al; out %al, $0x20; mov $0x20, %al; out %al, $0x21\n"
	"   mov $4, %al; out %al, $0x21; mov $1, %al; out %al, $0x21\n"
	"   mov $0xdf, %al; out %al, $0x21; incl (%bx)\n"
	/* Requests are counted in memory, because the emulator may repeat an interrupt. */
	"1: cli; mov 20(%bx), %eax; cmp 8(%bx), %eax; jne 2f; sti; hlt; jmp 1b\n"
	"2: mov (%si), %edx; incl 4(%bx); mov $20000, %cx\n"
	"3: loop 3b\n"
	"4: incl (%bx); cmpl $0, 12(%bx); jne 4b\n"
	"   cmp (%si), %edx; je 5f; incl 16(%bx)\n"
	"5: incl 8(%bx); jmp 1b\n"
	"guest_interrupt: mov $0x20, %al; out %al, $0x20; iret\n"
	/* Masks the requests' line, and turns the x2APIC on, with a timer that fires every 10 ms.
	 */
	"guest_ticker: mov $0xff, %al; out %al, $0x21\n"
	"   mov $0x1b, %ecx; rdmsr; or $0xc00, %ax; wrmsr\n"
	"   mov $0x80f, %ecx; mov $0x1ff, %eax; wrmsr; mov $0x83e, %ecx; mov $0xb, %eax; wrmsr\n"
	"   mov $0x832, %ecx; mov $0x20030, %eax; wrmsr\n"
	"   mov $0x838, %ecx; mov $10000000, %eax; wrmsr\n"
	"6: cli; incl (%bx); incl 4(%bx); cmpl $0, 12(%bx); jne 6b\n"
	"   incl 8(%bx); sti; hlt; jmp 6b\n"
	"guest_tick: mov $0x80b, %ecx; xor %eax, %eax; wrmsr; iret\n"
	"guest_end: .code64; .popsection");

/* What every machine sees after its own memory. */
static struct shared {
	struct vm_counters counters[MAX_VMS];
	struct kvm_steal_time steal[MAX_VMS] __attribute__((aligned(4096)));
} * shared;
static volatile struct vm_counters *own;
static unsigned long own_cpus;

static void *map_shared(size_t bytes)
{
	void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	return memory;
}

static void add_memory(int machine, uint32_t slot, uint64_t address, void *memory, size_t bytes)
{
	struct kvm_userspace_memory_region region = {.slot = slot,
						     .guest_phys_addr = address,
						     .memory_size = bytes,
						     .userspace_addr = (uintptr_t)memory};

	MUST(ioctl(machine, KVM_SET_USER_MEMORY_REGION, &region));
}

/* Offers the guest an x2APIC, and has KVM report steal time in the shared memory. */
static void add_features(int vcpu, unsigned int slot)
{
	static union {
		struct kvm_cpuid2 cpuid;
		struct kvm_msrs msrs;
		char room[128];
	} leaves, registers;

	leaves.cpuid.nent = 1;
	leaves.cpuid.entries[0] = (struct kvm_cpuid_entry2){.function = 1, .ecx = CPUID_X2APIC};
	MUST(ioctl(vcpu, KVM_SET_CPUID2, &leaves));
	registers.msrs.nmsrs = 1;
	registers.msrs.entries[0] = (struct kvm_msr_entry){
		.index = MSR_KVM_STEAL_TIME,
		.data = (RAM_BYTES + offsetof(struct shared, steal[slot])) | KVM_MSR_ENABLED};
	if (ioctl(vcpu, KVM_SET_MSRS, &registers) != 1)
		errx(1, "KVM does not report steal time");
}

static int create_vcpu(unsigned int slot, const struct vm_options *options, int interrupt)
{
	int machine = MUST(ioctl(MUST(open("/dev/kvm", O_RDWR)), KVM_CREATE_VM, 0));
	const char *entry =
		(const char *[]){guest_spinner, guest_server, guest_ticker}[options->kind];
	struct kvm_irqfd line = {.fd = interrupt, .gsi = IRQ};
	struct kvm_regs registers = {.rip = CODE_ADDRESS + (entry - guest_spinner),
				     .rflags = 2,
				     .rsp = 0x8000,
				     .rbx = slot * sizeof(*own),
				     .rsi = options->rival * sizeof(*own)};
	char *ram = map_shared(RAM_BYTES);
	struct kvm_sregs segments;
	int vcpu;

	memcpy(ram + CODE_ADDRESS, guest_spinner, guest_end - guest_spinner);
	((uint32_t *)ram)[VECTOR] = CODE_ADDRESS + (guest_interrupt - guest_spinner);
	((uint32_t *)ram)[TIMER_VECTOR] = CODE_ADDRESS + (guest_tick - guest_spinner);
	add_memory(machine, 0, 0, ram, RAM_BYTES);
	add_memory(machine, 1, RAM_BYTES, shared, sizeof(*shared));
	MUST(ioctl(machine, KVM_CREATE_IRQCHIP, 0));
	MUST(ioctl(machine, KVM_IRQFD, &line));

	vcpu = MUST(ioctl(machine, KVM_CREATE_VCPU, 0));
	add_features(vcpu, slot);
	MUST(ioctl(vcpu, KVM_GET_SREGS, &segments));
	segments.cs.base = segments.cs.selector = 0;
	segments.ds.base = RAM_BYTES;
	segments.ds.selector = RAM_BYTES >> 4;
	MUST(ioctl(vcpu, KVM_SET_SREGS, &segments));
	MUST(ioctl(vcpu, KVM_SET_REGS, &registers));
	return vcpu;
}

static void on_signal(int number)
{
	own->signals += number == SIGUSR1;
}

/* As in QEMU, a pause is a flag and then a signal that interrupts KVM_RUN. */
static void *run_vcpu(void *descriptor)
{
	prctl(PR_SET_NAME, "CPU 0/KVM");
	if (own_cpus)
		MUST(sched_setaffinity(0, sizeof(own_cpus), (cpu_set_t *)&own_cpus));
	own->tid = gettid();
	for (;;) {
		if (ioctl(*(int *)descriptor, KVM_RUN, 0) == 0 || errno != EINTR)
			err(1, "the vCPU stopped");
		while ((own->is_paused = own->wants_pause))
			usleep(10000);
	}
	return NULL;
}

static void join(const char *cgroup)
{
	int folder = MUST(open(cgroup, O_DIRECTORY));

	MUST(write(MUST(openat(folder, "cgroup.procs", O_WRONLY)), "0", 1));
}

static void run_machine(unsigned int slot, const struct vm_options *options, int interrupt)
{
	struct sigaction action = {.sa_handler = on_signal};
	unsigned long every_cpu = ~0UL;
	pthread_t thread;
	int vcpu;

	/* A copy of the rig's device would keep its session open. */
	MUST(dup2(interrupt, 0));
	MUST(dup2(2, 1));
	MUST(close_range(3, ~0U, 0));
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	MUST(sched_setaffinity(0, sizeof(every_cpu), (cpu_set_t *)&every_cpu));
	if (options->cgroup)
		join(options->cgroup);
	sigaction(SIGUSR1, &action, NULL);
	own_cpus = options->cpus;
	vcpu = create_vcpu(slot, options, 0);
	if (pthread_create(&thread, NULL, run_vcpu, &vcpu))
		errx(1, "cannot start the vCPU thread");
	for (;;)
		pause();
}

struct vm vm_start(unsigned int slot, const struct vm_options *options)
{
	struct vm vm = {.interrupt = MUST(eventfd(0, 0))};

	if (!shared)
		shared = map_shared(sizeof(*shared));
	own = vm.counters = &shared->counters[slot];
	vm.steal = &shared->steal[slot];
	vm.pid = MUST(fork());
	if (!vm.pid)
		run_machine(slot, options, vm.interrupt);
	while (!vm.counters->progress) {
		if (waitpid(vm.pid, NULL, WNOHANG))
			errx(1, "the machine did not start");
		usleep(1000);
	}
	return vm;
}

void vm_request(const struct vm *vm)
{
	vm->counters->requests++;
	MUST(eventfd_write(vm->interrupt, 1));
}
