/* SPDX-License-Identifier: GPL-2.0 */
/* Events for perf and tracefs, under manx_tile:. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM manx_tile

#if !defined(MANX_TILE_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define MANX_TILE_TRACE_H

#include <linux/tracepoint.h>

/* clang-format off */
/* A function's thread is about to run in these ways. */
TRACE_EVENT(manx_tile_enter,
	TP_PROTO(pid_t tid, u64 function, u32 tile),
	TP_ARGS(tid, function, tile),
	TP_STRUCT__entry(__field(pid_t, tid) __field(u64, function) __field(u32, tile)),
	TP_fast_assign(__entry->tid = tid; __entry->function = function; __entry->tile = tile;),
	TP_printk("tid=%d function=%llu tile=%#x", __entry->tid, __entry->function, __entry->tile));

/* The recording back end has taken a write in place of the CPU. */
TRACE_EVENT(manx_tile_record,
	TP_PROTO(u32 number, u64 value),
	TP_ARGS(number, value),
	TP_STRUCT__entry(__field(u32, number) __field(u64, value)),
	TP_fast_assign(__entry->number = number; __entry->value = value;),
	TP_printk("register=%#x value=%#llx", __entry->number, __entry->value));
/* clang-format on */

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH tile
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
