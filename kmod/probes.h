/* SPDX-License-Identifier: GPL-2.0 */
/* Attaches to the kernel's tracepoints. They are not exported, but can be found by name. */
#ifndef MANX_PROBES_H
#define MANX_PROBES_H

#include <linux/tracepoint.h>
#include <trace/events/sched.h>

/* A list of these ends with one that has no name. */
struct manx_probe {
	const char *name;
	void *function;
	struct tracepoint *point;
};

/* An entry of a list. It does not compile if the kernel would pass other arguments. */
#define MANX_PROBE(event, callback)                                                                \
	{                                                                                          \
#event + 0 * sizeof((check_trace_callback_type_##event(callback), 0)), callback    \
	}

static inline void manx_probes_match(struct tracepoint *point, void *probes)
{
	for (struct manx_probe *probe = probes; probe->name; probe++)
		if (!strcmp(point->name, probe->name))
			probe->point = point;
}

static inline int manx_probes_find(struct manx_probe *probes)
{
	for_each_kernel_tracepoint(manx_probes_match, probes);
	for (struct manx_probe *probe = probes; probe->name; probe++) {
		if (!probe->point) {
			pr_err(KBUILD_MODNAME ": this kernel has no %s tracepoint\n", probe->name);
			return -ENODEV;
		}
	}
	return 0;
}

/* Stops at `end`, if that is not NULL. None of them is running afterwards. */
static inline void manx_probes_detach(struct manx_probe *probes, struct manx_probe *end)
{
	struct manx_probe *probe = probes;

	while (probe->name && probe != end)
		probe++;
	while (probe-- != probes)
		tracepoint_probe_unregister(probe->point, probe->function, NULL);
	tracepoint_synchronize_unregister();
}

static inline int manx_probes_attach(struct manx_probe *probes)
{
	for (struct manx_probe *probe = probes; probe->name; probe++) {
		int error = tracepoint_probe_register(probe->point, probe->function, NULL);

		if (error) {
			manx_probes_detach(probes, probe);
			return error;
		}
	}
	return 0;
}

#endif
