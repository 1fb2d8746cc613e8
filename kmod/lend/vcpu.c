// SPDX-License-Identifier: GPL-2.0
/*
 * What a hold means to KVM, which takes it for a sleep that the vCPU chose.
 *
 * A thread is a vCPU while it has a preempt notifier, which KVM registers for each KVM_RUN. Nothing
 * here depends on KVM's own types.
 */
#include <linux/module.h>
#include <linux/preempt.h>
#include <linux/tracepoint.h>

#include "lend.h"

static struct tracepoint *halt_end;

#if defined(CONFIG_PREEMPT_NOTIFIERS) && defined(CONFIG_SCHED_INFO)

bool lend_is_vcpu(const struct task_struct *task)
{
	return !hlist_empty(&task->preempt_notifiers);
}

/*
 * KVM tells a guest that a vCPU is preempted, so that the others do not spin on its locks, only if
 * the thread is switched out while runnable. So the current thread goes through those motions
 * before it sleeps. The guest's flag stays set until the vCPU runs again.
 *
 * Returns the thread's steal time so far.
 */
u64 lend_vcpu_mark_preempted(void)
{
	struct preempt_notifier *notifier;

	preempt_disable();
	hlist_for_each_entry(notifier, &current->preempt_notifiers, link) {
		local_irq_disable();
		notifier->ops->sched_out(notifier, current);
		local_irq_enable();
		notifier->ops->sched_in(notifier, smp_processor_id());
	}
	preempt_enable();
	return current->sched_info.run_delay;
}

/* KVM reports a thread's wait for a core as steal time, and a hold is such a wait. */
void lend_vcpu_set_stolen(u64 stolen_ns)
{
	preempt_disable();
	if (lend_is_vcpu(current) && current->sched_info.run_delay < stolen_ns)
		current->sched_info.run_delay = stolen_ns;
	preempt_enable();
}

#else /* KVM selects both options, so this kernel has no vCPUs. */

bool lend_is_vcpu(const struct task_struct *task)
{
	return false;
}

u64 lend_vcpu_mark_preempted(void)
{
	return 0;
}

void lend_vcpu_set_stolen(u64 stolen_ns)
{
}

#endif

/* KVM's kvm_vcpu_wakeup: a halt has ended, and the vCPU polled through it unless it slept. */
static void on_halt_end(void *unused, u64 halted_ns, bool has_slept, bool is_valid)
{
	if (!has_slept)
		this_cpu_write(lend_cores.polled_ns, lend_now());
}

/* Without the probe, which only a want of memory prevents, less may be harvested. */
static void attach(struct tracepoint *point, void *unused)
{
	if (!strcmp(point->name, "kvm_vcpu_wakeup") &&
	    !tracepoint_probe_register(point, on_halt_end, NULL))
		halt_end = point;
}

static void detach(void)
{
	if (halt_end)
		tracepoint_probe_unregister(halt_end, on_halt_end, NULL);
	halt_end = NULL;
}

/* KVM may be a module, which comes and goes. This is also told of those that are loaded already. */
static int on_module(struct notifier_block *block, unsigned long event, void *data)
{
	struct module *module = ((struct tp_module *)data)->mod;

	for (unsigned int i = 0; i < module->num_tracepoints; i++) {
		struct tracepoint *point = tracepoint_ptr_deref(&module->tracepoints_ptrs[i]);

		if (event == MODULE_STATE_COMING)
			attach(point, NULL);
		else if (point == halt_end)
			detach();
	}
	return NOTIFY_OK;
}

static struct notifier_block module_watcher = {.notifier_call = on_module};

int lend_vcpu_init(void)
{
	int error = register_tracepoint_module_notifier(&module_watcher);

	if (!error)
		for_each_kernel_tracepoint(attach, NULL);
	return error;
}

void lend_vcpu_exit(void)
{
	unregister_tracepoint_module_notifier(&module_watcher);
	detach();
	tracepoint_synchronize_unregister();
}
