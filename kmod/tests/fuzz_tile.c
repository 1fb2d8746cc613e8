// SPDX-License-Identifier: GPL-2.0
/* Requests to /dev/manx_tile that are valid, or wrong in one known way. */
#include <errno.h>

#include "../uapi/manx_tile.h"
#include "fuzz.h"

static struct manx_tile_info info;

static unsigned long prepare(void)
{
	expect(observer, MANX_TILE_GET_INFO, &info, 0);
	return (unsigned long)info.cores * info.core_stride;
}

/* Sends the list, or spoils it first. `error` is what its entries deserve. */
static void send_list(unsigned long command, struct manx_tile_list list, uint32_t most, int error)
{
	int file = controller;

	switch (below(10)) {
	case 0:
		list.abi = at_least(MANX_TILE_ABI + 1), error = EPROTO;
		break;
	case 1:
		list.count = at_least(most + 1), error = E2BIG;
		break;
	case 2:
		list.entries = bad_address(), error = EFAULT;
		break;
	case 3:
		file = observer, error = EBADF;
	}
	expect(file, command, &list, error);
}

/* Each CPU must have a class that its sibling does not. */
static void try_policies(void)
{
	struct manx_tile_policy listed[MAX_VICTIMS];
	struct manx_tile_list list = {MANX_TILE_ABI, 1 + below(info.cores), (uintptr_t)listed, 0};
	struct manx_tile_policy *last = &listed[list.count - 1];
	uint32_t ways = ((2U << below(8)) - 1) << below(8);
	int error = EINVAL;

	for (unsigned int i = 0; i < list.count; i++)
		listed[i] = (struct manx_tile_policy){i, i & ~1U, ways, below(2)};
	switch (below(10)) {
	case 0:
		last->cpu = at_least(info.cores);
		break;
	case 1:
		last->leader = at_least(list.count);
		break;
	case 2:
		last->ways = below(2) ? 0 : 5U << below(29);
		break;
	case 3:
		last->flags = at_least(MANX_TILE_SWITCH_MASKS + 1);
		break;
	case 4:
		listed[0] = (struct manx_tile_policy){0, 0, -1, MANX_TILE_SWITCH_MASKS};
		list.count = 1, error = ERANGE;
		break;
	default:
		error = 0;
	}
	send_list(MANX_TILE_SET_POLICIES, list, info.cores, error);
}

static void try_threads(void)
{
	struct manx_tile_thread listed[MAX_VICTIMS];
	struct manx_tile_list list = {MANX_TILE_ABI, 1 + below(MAX_VICTIMS), (uintptr_t)listed,
				      below(2) ? 0 : at_least(0)};
	struct manx_tile_thread *last = &listed[list.count - 1];
	int error = EINVAL;

	for (unsigned int i = 0; i < list.count; i++) {
		struct victim thread = some_thread();

		listed[i] = (struct manx_tile_thread){thread.tid,
						      1 + below(below(2) ? 4 : 255),
						      below(below(2) ? 4 : 256),
						      0,
						      thread.start_ticks,
						      1 + below(40)};
	}
	switch (below(10)) {
	case 0:
		last->tid = -(int)below(1U << 31);
		break;
	case 1:
		last->ways = 0;
		break;
	case 2:
		last->function = 0;
		break;
	case 3:
		last->reserved = 1 + below(UINT16_MAX);
		break;
	default:
		error = 0;
	}
	send_list(MANX_TILE_SET_THREADS, list, MANX_TILE_MAX_THREADS, error);
}

const struct target tile_target = {
	"/dev/manx_tile",
	{MANX_TILE_GET_INFO, MANX_TILE_SET_POLICIES, MANX_TILE_SET_THREADS},
	prepare,
	{try_policies, try_threads},
};
