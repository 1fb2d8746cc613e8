// SPDX-License-Identifier: GPL-2.0
/*
 * Questions for the kernel's headers. Kbuild compiles each CHECK_X alone, and defines MANX_HAS_X in
 * manx_features.h if that succeeds. A version number would not do, since distributions backport.
 *
 * Each comment gives the mainline release that brought the feature.
 */
#define CHECK(statement)                                                                           \
	void check(void);                                                                          \
	void check(void)                                                                           \
	{                                                                                          \
		statement;                                                                         \
	}

#if defined(CHECK_URING_DONE_FLAGS) || defined(CHECK_URING_SQE) || defined(CHECK_URING_DONE32)
#include <linux/io_uring.h>
#if __has_include(<linux/io_uring/cmd.h>)
#include <linux/io_uring/cmd.h>
#endif
#endif

#ifdef CHECK_TASK_SIGPENDING /* 5.11 */
#include <linux/sched/signal.h>
CHECK(task_sigpending(current))
#endif

#ifdef CHECK_GROUP_EXEC_TASK /* 5.17 */
#include <linux/sched/signal.h>
CHECK(current->signal->group_exec_task = NULL)
#endif

#ifdef CHECK_SWITCH_STATE /* 5.18 */
#include <trace/events/sched.h>
CHECK(trace_sched_switch(false, current, current, 0))
#endif

#ifdef CHECK_VM_FLAGS_MOD /* 6.3 */
#include <linux/mm.h>
CHECK(vm_flags_mod(NULL, 0, 0))
#endif

#ifdef CHECK_CRYPTO_COMPLETION_DATA /* 6.3 */
#include <linux/crypto.h>
static_assert(__same_type(crypto_completion_t, void (*)(void *, int)));
#endif

#ifdef CHECK_URING_DONE_FLAGS /* 6.3, until 6.18 */
CHECK(io_uring_cmd_done(NULL, 0, 0, 0))
#endif

#ifdef CHECK_URING_SQE /* 6.4 */
static_assert(sizeof_field(struct io_uring_cmd, sqe));
#endif

#ifdef CHECK_HRTIMER_SETUP /* 6.13 */
#include <linux/hrtimer.h>
CHECK(hrtimer_setup(NULL, NULL, CLOCK_MONOTONIC, HRTIMER_MODE_ABS))
#endif

#ifdef CHECK_CPUFREQ_CORE_LISTS_TABLE /* 6.15 */
#include <linux/cpufreq.h>
/* This name is free only once drivers have no attributes to pass on. */
extern int cpufreq_generic_attr;
#endif

#ifdef CHECK_ACOMP_ADDRESSES /* 6.15 */
#include <crypto/acompress.h>
CHECK(acomp_request_set_src_nondma(NULL, NULL, 0))
#endif

#ifdef CHECK_EXIT_GROUP_DEAD /* 6.16 */
#include <trace/events/sched.h>
CHECK(trace_sched_process_exit(current, false))
#endif

#ifdef CHECK_WRMSRQ /* 6.16 */
#include <linux/sched.h>
#include <asm/msr.h>
CHECK(wrmsrq(0, 0))
#endif

#ifdef CHECK_URING_DONE32 /* 6.18 */
CHECK(io_uring_cmd_done32(NULL, 0, 0, 0))
#endif

/* sparse, which checks the modules' own files, does not know __has_include. */
#ifdef CHECK_URING_CMD_HEADER /* 6.8 */
#include <linux/io_uring/cmd.h>
#endif

#ifdef CHECK_CPUID_HEADER /* 6.15 */
#include <asm/cpuid/api.h>
#endif
