// SPDX-License-Identifier: GPL-2.0
/* Requests to /dev/manx_lend that are valid, or wrong in one known way. */
#include <errno.h>

#include "../uapi/manx_lend.h"
#include "fuzz.h"

static struct manx_lend_info info;

static unsigned long prepare(void)
{
	expect(observer, MANX_LEND_GET_INFO, &info, 0);
	return (unsigned long)info.cores * info.stats_stride;
}

static void try_policies(void)
{
	struct manx_lend_policy listed[MAX_VICTIMS];
	struct manx_lend_policies request = {MANX_LEND_ABI, 1 + below(3), (uintptr_t)listed};
	struct manx_lend_policy *last = &listed[request.count - 1];
	int error = EINVAL;

	for (unsigned int i = 0; i < request.count; i++)
		listed[i] = (struct manx_lend_policy){below(info.cores), below(3),
						      below(8) & info.supported_flags, below(2000)};
	switch (below(14)) {
	case 0:
		last->cpu = at_least(info.cores);
		break;
	case 1:
		last->mode = at_least(MANX_LEND_KEEP + 1);
		break;
	case 2:
		last->flags |= 8U << below(29);
		break;
	case 3:
		last->threshold_us = at_least(MANX_LEND_MAX_THRESHOLD_US + 1);
		break;
	case 4:
		request.abi = at_least(MANX_LEND_ABI + 1), error = EPROTO;
		break;
	case 5:
		request.count = at_least(info.cores + 1), error = E2BIG;
		break;
	case 6:
		request.policies = bad_address(), error = EFAULT;
		break;
	case 7:
		expect(observer, MANX_LEND_SET_POLICIES, &request, EBADF);
		return;
	default:
		error = 0;
	}
	expect(controller, MANX_LEND_SET_POLICIES, &request, error);
}

static void try_harvest(void)
{
	struct manx_lend_thread listed[MAX_VICTIMS];
	struct manx_lend_harvest request = {MANX_LEND_ABI, 1 + below(MAX_VICTIMS),
					    (uintptr_t)listed, below(2) ? 0 : at_least(0)};
	struct manx_lend_thread *last = &listed[request.count - 1];
	int error = EINVAL;

	for (unsigned int i = 0; i < request.count; i++) {
		struct victim thread = some_thread();

		listed[i] = (struct manx_lend_thread){thread.tid, 0, thread.start_ticks};
	}
	switch (below(10)) {
	case 0:
		last->tid = -(int)below(1U << 31);
		break;
	case 1:
		last->reserved = at_least(1);
		break;
	case 2:
		request.abi = 0, error = EPROTO;
		break;
	case 3:
		request.count = at_least(MANX_LEND_MAX_THREADS + 1), error = E2BIG;
		break;
	case 4:
		request.threads = bad_address(), error = EFAULT;
		break;
	case 5:
		expect(observer, MANX_LEND_SET_HARVEST, &request, EBADF);
		return;
	default:
		error = 0;
	}
	expect(controller, MANX_LEND_SET_HARVEST, &request, error);
}

const struct target lend_target = {
	"/dev/manx_lend",
	{MANX_LEND_GET_INFO, MANX_LEND_SET_POLICIES, MANX_LEND_SET_HARVEST},
	prepare,
	{try_policies, try_harvest},
};
