// SPDX-License-Identifier: GPL-2.0
/* RAPL's zones for a guest: a package, its cores and its memory, which draw a steady power. */
#include <linux/log2.h>
#include <linux/module.h>
#include <linux/powercap.h>
#include <linux/timekeeping.h>

#include "fake_power.h"

/* Small enough that the package's counter wraps every three seconds. */
#define RANGE_UJ 300000007ULL

/* The register counts eighths of a watt in 15 bits. */
#define LIMIT_UNIT_UW 125000
#define LIMIT_MASK 0x7fff
#define WINDOW_UNIT_US 976
#define TDP_UW 150000000

/* The switches in the package's limit register. sysfs shows only the first. */
#define LONG_TERM_ENABLED BIT(0)
#define LONG_TERM_CLAMPED BIT(1)
#define SHORT_TERM_ENABLED BIT(2)
#define SHORT_TERM_CLAMPED BIT(3)

static unsigned int limit_bits;
module_param(limit_bits, uint, 0644);
MODULE_PARM_DESC(limit_bits,
		 "The package's enable and clamp bits: 1 and 2 long-term, 4 and 8 short");

static bool is_locked;
module_param(is_locked, bool, 0644);
MODULE_PARM_DESC(is_locked, "Refuse every change of a limit, as after a BIOS's lock");

static bool is_counting = true;
module_param(is_counting, bool, 0644);
MODULE_PARM_DESC(is_counting, "If off, the counters stay at 1, as under some hypervisors");

struct fake_zone {
	struct powercap_zone registered;
	const char *name;
	unsigned int watts;
	u64 limit_uw;
	u64 window_us;
};

static struct fake_zone zones[] = {
	{.name = "package-0", .watts = 100, .limit_uw = TDP_UW, .window_us = 9994240},
	{.name = "core", .watts = 60},
	{.name = "dram", .watts = 20},
};
static struct powercap_control_type *type;

static struct fake_zone *zone_of(struct powercap_zone *registered)
{
	return container_of(registered, struct fake_zone, registered);
}

static int get_energy(struct powercap_zone *zone, u64 *uj)
{
	*uj = is_counting ? ktime_to_us(ktime_get()) * zone_of(zone)->watts % RANGE_UJ : 1;
	return 0;
}

static int get_range(struct powercap_zone *zone, u64 *uj)
{
	*uj = RANGE_UJ;
	return 0;
}

static int get_enabled(struct powercap_zone *zone, bool *is_limited)
{
	*is_limited = zone_of(zone) == zones && (limit_bits & LONG_TERM_ENABLED);
	return 0;
}

/* As intel_rapl's set_domain_enable(), this changes all four bits whatever they were. */
static int set_enabled(struct powercap_zone *zone, bool is_limited)
{
	unsigned int all =
		LONG_TERM_ENABLED | LONG_TERM_CLAMPED | SHORT_TERM_ENABLED | SHORT_TERM_CLAMPED;

	if (is_locked || zone_of(zone) != zones)
		return -EACCES;
	limit_bits = is_limited ? all : 0;
	return 0;
}

static int get_limit(struct powercap_zone *zone, int constraint, u64 *uw)
{
	*uw = zone_of(zone)->limit_uw;
	return 0;
}

static int set_limit(struct powercap_zone *zone, int constraint, u64 uw)
{
	if (is_locked)
		return -EACCES;
	zone_of(zone)->limit_uw = (uw / LIMIT_UNIT_UW & LIMIT_MASK) * LIMIT_UNIT_UW;
	return 0;
}

static int get_window(struct powercap_zone *zone, int constraint, u64 *us)
{
	*us = zone_of(zone)->window_us;
	return 0;
}

/* The register holds a window as a power of two of its units, and quarters of that. */
static int set_window(struct powercap_zone *zone, int constraint, u64 us)
{
	u64 units = max_t(u64, us / WINDOW_UNIT_US, 4);

	if (is_locked)
		return -EACCES;
	zone_of(zone)->window_us =
		round_down(units, rounddown_pow_of_two(units) / 4) * WINDOW_UNIT_US;
	return 0;
}

static int get_tdp(struct powercap_zone *zone, int constraint, u64 *uw)
{
	*uw = TDP_UW;
	return 0;
}

static const char *get_limit_name(struct powercap_zone *zone, int constraint)
{
	return "long_term";
}

static const struct powercap_zone_constraint_ops limit_operations = {
	.get_power_limit_uw = get_limit,
	.set_power_limit_uw = set_limit,
	.get_time_window_us = get_window,
	.set_time_window_us = set_window,
	.get_max_power_uw = get_tdp,
	.get_name = get_limit_name,
};

/* powercap takes a zone from its caller only with a way to release it. */
static int release(struct powercap_zone *zone)
{
	return 0;
}

static const struct powercap_zone_ops operations = {
	.get_energy_uj = get_energy,
	.get_max_energy_range_uj = get_range,
	.get_enable = get_enabled,
	.set_enable = set_enabled,
	.release = release,
};

static void remove_zones(unsigned int count)
{
	while (count--)
		powercap_unregister_zone(type, &zones[count].registered);
	powercap_unregister_control_type(type);
}

static int start_cpufreq(void)
{
	int error = fake_firmware_start();

	if (error)
		return error;
	error = fake_clocks_start();
	if (error)
		fake_firmware_stop();
	return error;
}

static int __init fake_power_start(void)
{
	unsigned int count;
	int error = 0;

	type = powercap_register_control_type(NULL, "intel-rapl", NULL);
	if (IS_ERR(type))
		return PTR_ERR(type);
	for (count = 0; !error && count < ARRAY_SIZE(zones); count += !error)
		error = PTR_ERR_OR_ZERO(powercap_register_zone(
			&zones[count].registered, type, zones[count].name,
			count ? &zones[0].registered : NULL, &operations, 1, &limit_operations));
	error = error ?: start_cpufreq();
	if (error)
		remove_zones(count);
	return error;
}

static void __exit fake_power_stop(void)
{
	fake_clocks_stop();
	fake_firmware_stop();
	remove_zones(ARRAY_SIZE(zones));
}

module_init(fake_power_start);
module_exit(fake_power_stop);
MODULE_DESCRIPTION("A cpufreq driver and RAPL zones for Manx's tests");
MODULE_LICENSE("GPL");
