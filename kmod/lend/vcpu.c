// SPDX-License-Identifier: GPL-2.0
/*
 * What a hold means to KVM, which takes it for a sleep that the vCPU chose.
 *
 * A thread is a vCPU while it has a preempt notifier, which KVM registers for each KVM_RUN. Nothing
 * here depends on KVM's own types.
 */
#include <linux/preempt.h>

#include "lend.h"

#if defined(CONFIG_PREEMPT_NOTIFIERS) && defined(CONFIG_SCHED_INFO)

static bool is_vcpu(const struct task_struct *task)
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
	if (is_vcpu(current) && current->sched_info.run_delay < stolen_ns)
		current->sched_info.run_delay = stolen_ns;
	preempt_enable();
}

/* Whether a lendable core is running a vCPU's thread outside its guest, as in halt polling. */
bool lend_vcpu_may_be_polling(const struct lend_core *core)
{
	const struct task_struct *task;
	bool may_be_polling;

	/* A task is freed only after a grace period that starts when it leaves its core. */
	rcu_read_lock();
	task = READ_ONCE(core->task);
	may_be_polling = READ_ONCE(core->mode) == MANX_LEND_LEND &&
			 READ_ONCE(core->occupant) == MANX_LEND_PRIMARY && task && is_vcpu(task) &&
			 !(READ_ONCE(task->flags) & PF_VCPU);
	rcu_read_unlock();
	return may_be_polling;
}

#else /* KVM selects both options, so this kernel has no vCPUs. */

u64 lend_vcpu_mark_preempted(void)
{
	return 0;
}

void lend_vcpu_set_stolen(u64 stolen_ns)
{
}

bool lend_vcpu_may_be_polling(const struct lend_core *core)
{
	return false;
}

#endif
