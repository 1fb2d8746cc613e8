// SPDX-License-Identifier: GPL-2.0
/* A platform's limits on every cpufreq policy. As ACPI's _PPC does, it makes QoS requests. */
#include <linux/cpufreq.h>
#include <linux/module.h>
#include <linux/pm_qos.h>

#include "fake_power.h"

static unsigned int firmware_min_khz;
static unsigned int firmware_max_khz;

/* Guarded by the module's parameter lock. */
static DEFINE_PER_CPU(struct freq_qos_request, min_request);
static DEFINE_PER_CPU(struct freq_qos_request, max_request);

static s32 max_value(void)
{
	return firmware_max_khz ?: FREQ_QOS_MAX_DEFAULT_VALUE;
}

static int set_limit(const char *text, const struct kernel_param *parameter)
{
	int error = param_set_uint(text, parameter);
	unsigned int cpu;

	for_each_possible_cpu(cpu) {
		if (!freq_qos_request_active(&per_cpu(max_request, cpu)))
			continue;
		freq_qos_update_request(&per_cpu(min_request, cpu), firmware_min_khz);
		freq_qos_update_request(&per_cpu(max_request, cpu), max_value());
	}
	return error;
}

static const struct kernel_param_ops limit_operations = {.set = set_limit, .get = param_get_uint};
module_param_cb(firmware_min_khz, &limit_operations, &firmware_min_khz, 0644);
MODULE_PARM_DESC(firmware_min_khz, "The platform's lower limit, or 0 for none");
module_param_cb(firmware_max_khz, &limit_operations, &firmware_max_khz, 0644);
MODULE_PARM_DESC(firmware_max_khz, "The platform's upper limit, or 0 for none");

static int on_policy(struct notifier_block *block, unsigned long event, void *data)
{
	struct cpufreq_policy *policy = data;
	unsigned int cpu = cpumask_first(policy->related_cpus);
	struct freq_qos_request *min = &per_cpu(min_request, cpu);
	struct freq_qos_request *max = &per_cpu(max_request, cpu);

	kernel_param_lock(THIS_MODULE);
	if (event == CPUFREQ_CREATE_POLICY) {
		freq_qos_add_request(&policy->constraints, min, FREQ_QOS_MIN, firmware_min_khz);
		freq_qos_add_request(&policy->constraints, max, FREQ_QOS_MAX, max_value());
	} else if (event == CPUFREQ_REMOVE_POLICY && freq_qos_request_active(max)) {
		freq_qos_remove_request(min);
		freq_qos_remove_request(max);
	}
	kernel_param_unlock(THIS_MODULE);
	return NOTIFY_OK;
}

static struct notifier_block notifier = {.notifier_call = on_policy};

int fake_firmware_start(void)
{
	return cpufreq_register_notifier(&notifier, CPUFREQ_POLICY_NOTIFIER);
}

void fake_firmware_stop(void)
{
	cpufreq_unregister_notifier(&notifier, CPUFREQ_POLICY_NOTIFIER);
}
