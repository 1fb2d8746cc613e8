/* SPDX-License-Identifier: GPL-2.0 */
/* Events for perf and tracefs, under manx_lend:. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM manx_lend

#if !defined(MANX_LEND_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define MANX_LEND_TRACE_H

#include <linux/tracepoint.h>

/* clang-format off */
DECLARE_EVENT_CLASS(manx_lend_wait,
	TP_PROTO(unsigned int core, pid_t tid, u64 waited_ns),
	TP_ARGS(core, tid, waited_ns),
	TP_STRUCT__entry(__field(unsigned int, core) __field(pid_t, tid) __field(u64, waited_ns)),
	TP_fast_assign(__entry->core = core; __entry->tid = tid; __entry->waited_ns = waited_ns;),
	TP_printk("core=%u tid=%d waited_ns=%llu", __entry->core, __entry->tid, __entry->waited_ns));

/* A Harvest thread gets the core, this long after the Primary left it. */
DEFINE_EVENT(manx_lend_wait, manx_lend_loan,
	TP_PROTO(unsigned int core, pid_t tid, u64 waited_ns), TP_ARGS(core, tid, waited_ns));

/* The Primary has it back, this long after it woke. */
DEFINE_EVENT(manx_lend_wait, manx_lend_reclaim,
	TP_PROTO(unsigned int core, pid_t tid, u64 waited_ns), TP_ARGS(core, tid, waited_ns));

/* A thread that was held this long is sent to the core. */
DEFINE_EVENT(manx_lend_wait, manx_lend_move,
	TP_PROTO(unsigned int core, pid_t tid, u64 waited_ns), TP_ARGS(core, tid, waited_ns));

/* A Harvest task is made to reschedule, this long after the Primary last woke or ran. */
DEFINE_EVENT(manx_lend_wait, manx_lend_resched,
	TP_PROTO(unsigned int core, pid_t tid, u64 waited_ns), TP_ARGS(core, tid, waited_ns));

TRACE_EVENT(manx_lend_hold,
	TP_PROTO(unsigned int core, pid_t tid),
	TP_ARGS(core, tid),
	TP_STRUCT__entry(__field(unsigned int, core) __field(pid_t, tid)),
	TP_fast_assign(__entry->core = core; __entry->tid = tid;),
	TP_printk("core=%u tid=%d", __entry->core, __entry->tid));

TRACE_EVENT(manx_lend_flush,
	TP_PROTO(unsigned int core, pid_t tid, u32 flags),
	TP_ARGS(core, tid, flags),
	TP_STRUCT__entry(__field(unsigned int, core) __field(pid_t, tid) __field(u32, flags)),
	TP_fast_assign(__entry->core = core; __entry->tid = tid; __entry->flags = flags;),
	TP_printk("core=%u tid=%d flags=%#x", __entry->core, __entry->tid, __entry->flags));
/* clang-format on */

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH lend
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
