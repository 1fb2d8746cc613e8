// SPDX-License-Identifier: GPL-2.0
/* A cpufreq driver that changes nothing, in each of the shapes that real ones have. */
#include <linux/cpufreq.h>
#include <linux/module.h>

#include "fake_power.h"
#include "manx_features.h"

#define LOWEST_KHZ 1000000
#define HIGHEST_KHZ 3000000

static char *shape = "table";
module_param(shape, charp, 0444);
MODULE_PARM_DESC(shape, "table, as acpi-cpufreq; or active or passive, as intel_pstate");

static unsigned int stuck_khz;
module_param(stuck_khz, uint, 0644);
MODULE_PARM_DESC(stuck_khz, "Run at this frequency, whatever is asked for");

static DEFINE_PER_CPU(unsigned int, asked_khz);
static struct cpufreq_frequency_table table[] = {
	{.frequency = HIGHEST_KHZ}, {.frequency = 2400000},	      {.frequency = 1700000},
	{.frequency = LOWEST_KHZ},  {.frequency = CPUFREQ_TABLE_END},
};

static int ask(struct cpufreq_policy *policy, unsigned int khz)
{
	WRITE_ONCE(per_cpu(asked_khz, policy->cpu), khz);
	return 0;
}

static unsigned int get(unsigned int cpu)
{
	return READ_ONCE(stuck_khz) ?: READ_ONCE(per_cpu(asked_khz, cpu));
}

static int init_range(struct cpufreq_policy *policy)
{
	policy->min = policy->cpuinfo.min_freq = LOWEST_KHZ;
	policy->max = policy->cpuinfo.max_freq = HIGHEST_KHZ;
	policy->cpuinfo.transition_latency = 20000;
	return ask(policy, HIGHEST_KHZ);
}

/* Only a driver with its own governors sets this. `scaling_governor` shows it before any other. */
static int init_active(struct cpufreq_policy *policy)
{
	policy->policy = CPUFREQ_POLICY_POWERSAVE;
	return init_range(policy);
}

static int init_table(struct cpufreq_policy *policy)
{
	policy->freq_table = table;
	return init_range(policy);
}

static int verify_range(struct cpufreq_policy_data *policy)
{
	cpufreq_verify_within_cpu_limits(policy);
	return 0;
}

static int set_index(struct cpufreq_policy *policy, unsigned int index)
{
	return ask(policy, table[index].frequency);
}

/* Left to itself, the hardware runs as fast as it may. */
static int set_limits(struct cpufreq_policy *policy)
{
	return ask(policy, policy->max);
}

static int set_target(struct cpufreq_policy *policy, unsigned int khz, unsigned int relation)
{
	struct cpufreq_freqs change = {.old = policy->cur, .new = khz};

	cpufreq_freq_transition_begin(policy, &change);
	ask(policy, khz);
	cpufreq_freq_transition_end(policy, &change, 0);
	return 0;
}

static struct cpufreq_driver driver = {
	.name = "manx_fake",
	.flags = CPUFREQ_CONST_LOOPS,
	.init = init_range,
	.verify = verify_range,
	.get = get,
};

int fake_clocks_start(void)
{
	if (!strcmp(shape, "active")) {
		driver.init = init_active;
		driver.setpolicy = set_limits;
	} else if (!strcmp(shape, "passive")) {
		driver.target = set_target;
	} else {
		driver.init = init_table;
		driver.verify = cpufreq_generic_frequency_table_verify;
		driver.target_index = set_index;
#ifndef MANX_HAS_CPUFREQ_CORE_LISTS_TABLE
		driver.attr = cpufreq_generic_attr;
#endif
	}
	return cpufreq_register_driver(&driver);
}

void fake_clocks_stop(void)
{
	cpufreq_unregister_driver(&driver);
}
