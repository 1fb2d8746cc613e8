// SPDX-License-Identifier: GPL-2.0
/* The States Table of one L2. runtime/policy/src/tiles/states.rs follows the same rule. */
#include <linux/bitops.h>

#include "tile.h"

static void begin_change(struct manx_tile_core *table)
{
	WRITE_ONCE(table->sequence, table->sequence + 1);
	smp_wmb(); /* Readers see the odd number before any change. */
}

static void end_change(struct manx_tile_core *table)
{
	smp_store_release(&table->sequence, table->sequence + 1);
}

void tile_table_reset(struct manx_tile_core *table, u32 ways)
{
	begin_change(table);
	table->ways = ways;
	table->count = 0;
	end_change(table);
}

/* The window that costs others least, by how lately they ran, and then keeps most of its own. */
static u32 best_window(const struct manx_tile_core *table, u64 function, u32 width)
{
	u32 own = 0, best = 0, least = U32_MAX;

	for (u32 i = 0; i < table->count; i++)
		if (table->states[i].function == function)
			own = table->states[i].held;
	if (tile_is_run(own) && hweight32(own) == width)
		return own;

	for (u64 window = (BIT_ULL(width) - 1) << __ffs(table->ways); !(window & ~(u64)table->ways);
	     window <<= 1) {
		u32 taken = window & ~own, cost = 0;

		for (u32 i = 0; i < table->count; i++)
			cost += hweight32(table->states[i].held & taken) * (MANX_TILE_STATES - i);
		/* No more than 32 are taken, so that number only breaks ties. */
		cost = cost * 64 + hweight32(taken);
		if (cost < least) {
			least = cost;
			best = window;
		}
	}
	return best;
}

/* Returns the function's ways, or 0 if the table is not in use. */
u32 tile_table_activate(struct manx_tile_core *table, const struct tile_function *function)
{
	struct manx_tile_state *states = table->states;
	u32 tile, kept = 0;

	if (!table->ways)
		return 0;
	tile = best_window(table, function->id, min_t(u32, function->ways, hweight32(table->ways)));
	if (table->count && states[0].function == function->id && states[0].held == tile)
		return tile;

	begin_change(table);
	for (u32 i = 0; i < table->count && kept < MANX_TILE_STATES - 1; i++) {
		states[i].held &= ~tile;
		if (states[i].held && states[i].function != function->id)
			states[kept++] = states[i];
	}
	memmove(states + 1, states, kept * sizeof(*states));
	states[0] = (struct manx_tile_state){function->id, tile, tile};
	table->count = kept + 1;
	end_change(table);
	return tile;
}
