// SPDX-License-Identifier: GPL-2.0
/*
 * Harvest work that stays in the kernel, in a long system call or as a kernel worker.
 *
 * It may hold locks there, so it cannot be put to sleep. Its weight entitles it to 0.3% of a busy
 * core, but once the scheduler has picked it, it keeps the core until the next tick. So a timer
 * asks the scheduler to pick again much sooner, which brings its share down to its weight.
 */
#include "lend.h"
#include "trace.h"

#define FIRST_DELAY_NS (20 * NSEC_PER_USEC)
/* If the Primary has not run after this long, it has no thread waiting. */
#define GIVE_UP_NS (4 * NSEC_PER_MSEC)
/* A timer slows every reclaim, so it is set only for this long after one was needed. */
#define MEMORY_NS (10 * NSEC_PER_SEC)

static void start_here(void *argument)
{
	struct lend_core *core = argument;
	struct hrtimer *timer = &core->resched_timer;
	s64 due_ns = lend_now() + FIRST_DELAY_NS;

	if (READ_ONCE(core->is_online) && core->occupant == MANX_LEND_HARVEST &&
	    (!hrtimer_is_queued(timer) || hrtimer_get_expires(timer) > due_ns))
		hrtimer_start(timer, due_ns, HRTIMER_MODE_ABS_PINNED_HARD);
}

static enum hrtimer_restart on_timer(struct hrtimer *timer)
{
	struct lend_core *core = container_of(timer, struct lend_core, resched_timer);
	u64 now_ns = lend_now();
	u64 waited_ns = lend_core_contest(core, now_ns);

	if (waited_ns == LEND_NEVER)
		return HRTIMER_NORESTART;
	WRITE_ONCE(core->slow_until_ns, now_ns + MEMORY_NS);
	trace_manx_lend_resched(core->cpu, current->pid, waited_ns);
	set_tsk_need_resched(current);
	set_preempt_need_resched();
	if (waited_ns >= GIVE_UP_NS)
		return HRTIMER_NORESTART;
	/* The scheduler may pick Harvest work again. */
	hrtimer_set_expires(timer, now_ns + max_t(u64, FIRST_DELAY_NS, waited_ns / 4));
	return HRTIMER_RESTART;
}

/* Whether the Primary may be waiting for Harvest work that will be slow to leave. */
bool lend_resched_is_likely(const struct lend_core *core, u64 now_ns)
{
	return now_ns < READ_ONCE(core->slow_until_ns) &&
	       now_ns - core->primary_seen_ns < GIVE_UP_NS;
}

/* A Harvest task is on the core, which may be another CPU's. */
void lend_resched_start(struct lend_core *core)
{
	smp_call_function_single_async(core->cpu, &core->resched_call);
}

/* Harvest work is leaving this CPU's core. */
void lend_resched_stop(struct lend_core *core, enum manx_lend_occupant next, u64 now_ns)
{
	if (hrtimer_is_queued(&core->resched_timer))
		hrtimer_try_to_cancel(&core->resched_timer);
	else if (next == MANX_LEND_PRIMARY && core->quiet_ns == LEND_NEVER &&
		 now_ns - core->primary_seen_ns > 2 * FIRST_DELAY_NS)
		WRITE_ONCE(core->slow_until_ns, now_ns + MEMORY_NS);
}

void lend_resched_init(struct lend_core *core)
{
	manx_timer_setup(&core->resched_timer, on_timer);
	core->resched_call.func = start_here;
	core->resched_call.info = core;
}
