// SPDX-License-Identifier: GPL-2.0
/* /dev/manx_lend: checks requests in full, and only then applies them. */
#include <linux/capability.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "lend.h"
#include "requests.h"

#define KNOWN_FLAGS (MANX_LEND_EXCLUSIVE_SIBLINGS | MANX_LEND_FLUSH_L1D | MANX_LEND_BRANCH_BARRIER)

static DEFINE_MUTEX(control);
static bool has_controller;

static int device_open(struct inode *inode, struct file *file)
{
	int error = -EBUSY;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (!manx_is_controller(file))
		return 0;
	mutex_lock(&control);
	if (!has_controller)
		error = lend_probes_attach();
	if (!error) {
		has_controller = true;
		lend_cores_review();
	}
	mutex_unlock(&control);
	return error;
}

static int device_release(struct inode *inode, struct file *file)
{
	if (!manx_is_controller(file))
		return 0;
	mutex_lock(&control);
	lend_cores_configure(NULL);
	lend_probes_detach();
	lend_threads_replace(NULL, 0, LEND_NEVER);
	lend_cores_stop();
	has_controller = false;
	mutex_unlock(&control);
	return 0;
}

static long get_info(void __user *argument)
{
	struct manx_lend_info info = {
		.abi = MANX_LEND_ABI,
		.supported_flags = lend_supported_flags(),
		.cores = nr_cpu_ids,
		.stats_stride = sizeof(struct manx_lend_stats),
	};

	return copy_to_user(argument, &info, sizeof(info)) ? -EFAULT : 0;
}

static int check_policy(const struct manx_lend_policy *policy)
{
	if (policy->cpu >= nr_cpu_ids || !cpu_possible(policy->cpu) ||
	    policy->mode > MANX_LEND_KEEP || (policy->flags & ~KNOWN_FLAGS) ||
	    policy->threshold_us > MANX_LEND_MAX_THRESHOLD_US)
		return -EINVAL;
	return policy->flags & ~lend_supported_flags() ? -EOPNOTSUPP : 0;
}

static long set_policies(void __user *argument)
{
	struct manx_lend_policy __user *listed;
	struct manx_lend_policies request;
	struct manx_lend_policy *by_cpu;
	int error = 0;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (request.abi != MANX_LEND_ABI)
		return -EPROTO;
	if (request.count > nr_cpu_ids)
		return -E2BIG;
	by_cpu = kcalloc(nr_cpu_ids, sizeof(*by_cpu), GFP_KERNEL);
	if (!by_cpu)
		return -ENOMEM;

	listed = u64_to_user_ptr(request.policies);
	for (u32 i = 0; i < request.count && !error; i++) {
		struct manx_lend_policy policy;

		if (copy_from_user(&policy, &listed[i], sizeof(policy)))
			error = -EFAULT;
		else
			error = check_policy(&policy);
		if (!error)
			by_cpu[policy.cpu] = policy;
	}
	if (!error) {
		mutex_lock(&control);
		lend_cores_configure(by_cpu);
		mutex_unlock(&control);
	}
	kfree(by_cpu);
	return error;
}

static long set_harvest(void __user *argument)
{
	struct manx_lend_harvest request;
	struct manx_lend_thread *listed;
	int result = 0;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (request.abi != MANX_LEND_ABI)
		return -EPROTO;
	if (request.count > MANX_LEND_MAX_THREADS)
		return -E2BIG;
	listed = vmemdup_user(u64_to_user_ptr(request.threads), request.count * sizeof(*listed));
	if (IS_ERR(listed))
		return PTR_ERR(listed);

	for (u32 i = 0; i < request.count; i++)
		if (listed[i].tid <= 0 || listed[i].reserved)
			result = -EINVAL;
	if (!result) {
		mutex_lock(&control);
		result = lend_threads_replace(listed, request.count,
					      request.listed_ns ?: LEND_NEVER);
		mutex_unlock(&control);
	}
	kvfree(listed);
	return result;
}

static long device_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	void __user *argument = (void __user *)address;

	switch (command) {
	case MANX_LEND_GET_INFO:
		return get_info(argument);
	case MANX_LEND_SET_POLICIES:
		return manx_is_controller(file) ? set_policies(argument) : -EBADF;
	case MANX_LEND_SET_HARVEST:
		return manx_is_controller(file) ? set_harvest(argument) : -EBADF;
	default:
		return -ENOTTY;
	}
}

static int device_mmap(struct file *file, struct vm_area_struct *vma)
{
	return manx_vma_make_read_only(vma) ?: lend_stats_map(vma);
}

static const struct file_operations operations = {
	.owner = THIS_MODULE,
	.open = device_open,
	.release = device_release,
	.unlocked_ioctl = device_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.mmap = device_mmap,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "manx_lend",
	.fops = &operations,
	.mode = 0600,
};

int lend_device_register(void)
{
	return misc_register(&device);
}

void lend_device_unregister(void)
{
	misc_deregister(&device);
}
