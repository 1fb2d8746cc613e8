// SPDX-License-Identifier: GPL-2.0
/* Loading and unloading. An open device pins the module, so every mask is back before unload. */
#include <linux/module.h>

#include "tile.h"
#define CREATE_TRACE_POINTS
#include "trace.h"

static int __init tile_init(void)
{
	int error;

	tile_registers_init();
	error = tile_cores_init();
	if (error)
		return error;
	error = tile_device_register();
	if (error)
		tile_cores_exit();
	return error;
}

static void __exit tile_exit(void)
{
	tile_device_unregister();
	tile_cores_exit();
}

module_init(tile_init);
module_exit(tile_exit);

MODULE_DESCRIPTION("Follows which functions hold state in each L2, and switches their CAT masks");
MODULE_LICENSE("GPL");
MODULE_VERSION(__stringify(MANX_TILE_ABI));
