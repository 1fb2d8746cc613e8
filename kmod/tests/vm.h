/* SPDX-License-Identifier: GPL-2.0 */
/* Tiny KVM machines, each a process with one vCPU thread, named as QEMU names them. */
#ifndef VM_H
#define VM_H

#include <asm/kvm_para.h>
#include <stdint.h>
#include <sys/types.h>

#define MAX_VMS 64

/* In a page that every machine and the rig share. The guest code knows the first six offsets. */
struct vm_counters {
	uint32_t progress; /* goes up whenever the guest computes */
	uint32_t wakes;
	uint32_t served;
	uint32_t stays_busy; /* keeps a server inside its request */
	uint32_t overlaps;   /* requests during which the rival made progress */
	uint32_t requests;
	uint32_t signals;
	uint32_t wants_pause;
	uint32_t is_paused;
	int32_t tid;
};

struct vm {
	volatile struct vm_counters *counters;
	volatile struct kvm_steal_time *steal;
	pid_t pid;
	int interrupt; /* an eventfd */
};

enum vm_kind {
	VM_SPINNER,
	VM_SERVER, /* halts between requests */
	VM_TICKER, /* halts for 10 ms at a time, until its own timer fires */
};

struct vm_options {
	enum vm_kind kind;
	unsigned int rival;
	unsigned long cpus; /* a mask for the vCPU thread, or 0 for all */
	const char *cgroup; /* a folder to join, or NULL */
};

/* Returns once the guest is running. */
struct vm vm_start(unsigned int slot, const struct vm_options *options);
void vm_request(const struct vm *vm);

#endif
