// SPDX-License-Identifier: GPL-2.0
/* /dev/manx_tile: checks requests in full, and only then applies them. */
#include <linux/capability.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "probes.h"
#include "requests.h"
#include "tile.h"

static DEFINE_MUTEX(control);
static atomic_t controllers;

static struct manx_probe probes[] = {
	MANX_PROBE(sched_process_exit, tile_thread_exiting),
	MANX_PROBE(sched_process_fork, tile_thread_forked),
	MANX_PROBE(sched_switch, tile_core_switch),
	MANX_PROBE(sched_wakeup, tile_core_wake),
	{},
};

static int tile_open(struct inode *inode, struct file *file)
{
	int error;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (!manx_is_controller(file))
		return 0;
	if (atomic_cmpxchg(&controllers, 0, 1))
		return -EBUSY;
	error = manx_probes_attach(probes);
	if (error)
		atomic_set(&controllers, 0);
	return error;
}

static int tile_device_release(struct inode *inode, struct file *file)
{
	if (manx_is_controller(file)) {
		manx_probes_detach(probes, NULL);
		tile_cores_configure(NULL);
		tile_threads_replace(NULL, 0, U64_MAX);
		atomic_set_release(&controllers, 0);
	}
	return 0;
}

static int check_policies(const struct manx_tile_policy *listed, u32 count,
			  struct manx_tile_policy *by_cpu)
{
	u32 flags = 0;

	for (u32 i = 0; i < count; i++) {
		const struct manx_tile_policy *policy = &listed[i];

		if (policy->cpu >= nr_cpu_ids || !cpu_possible(policy->cpu) ||
		    policy->leader >= nr_cpu_ids || !tile_is_run(policy->ways))
			return -EINVAL;
		by_cpu[policy->cpu] = *policy;
		flags |= policy->flags;
	}
	for (u32 i = 0; i < count; i++) {
		const struct manx_tile_policy *leader = &by_cpu[listed[i].leader];

		if (leader->ways != listed[i].ways || leader->leader != listed[i].leader)
			return -EINVAL;
	}
	if (flags & ~MANX_TILE_SWITCH_MASKS)
		return -EINVAL;
	return flags && tile_registers_kind() == MANX_TILE_ABSENT ? -EOPNOTSUPP : 0;
}

static int set_policies(const struct manx_tile_policy *listed, u32 count)
{
	struct manx_tile_policy *by_cpu = kcalloc(nr_cpu_ids, sizeof(*by_cpu), GFP_KERNEL);
	int error;

	if (!by_cpu)
		return -ENOMEM;
	error = check_policies(listed, count, by_cpu) ?: tile_cores_configure(by_cpu);
	kfree(by_cpu);
	return error;
}

static int set_threads(const struct manx_tile_thread *listed, u32 count, u64 listed_ns)
{
	for (u32 i = 0; i < count; i++)
		if (listed[i].tid <= 0 || !listed[i].ways || !listed[i].function ||
		    listed[i].reserved)
			return -EINVAL;
	return tile_threads_replace(listed, count, listed_ns ?: U64_MAX);
}

static long set_list(bool is_threads, const void __user *argument)
{
	size_t size =
		is_threads ? sizeof(struct manx_tile_thread) : sizeof(struct manx_tile_policy);
	struct manx_tile_list list;
	void *entries;
	int result;

	if (copy_from_user(&list, argument, sizeof(list)))
		return -EFAULT;
	if (list.abi != MANX_TILE_ABI)
		return -EPROTO;
	if (list.count > (is_threads ? MANX_TILE_MAX_THREADS : nr_cpu_ids))
		return -E2BIG;
	entries = vmemdup_user(u64_to_user_ptr(list.entries), list.count * size);
	if (IS_ERR(entries))
		return PTR_ERR(entries);
	mutex_lock(&control);
	result = is_threads ? set_threads(entries, list.count, list.listed_ns)
			    : set_policies(entries, list.count);
	mutex_unlock(&control);
	kvfree(entries);
	return result;
}

static long tile_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	struct manx_tile_info info = {MANX_TILE_ABI, tile_registers_kind(), nr_cpu_ids,
				      sizeof(struct manx_tile_core)};
	void __user *argument = (void __user *)address;

	if (command == MANX_TILE_GET_INFO)
		return copy_to_user(argument, &info, sizeof(info)) ? -EFAULT : 0;
	if (command != MANX_TILE_SET_POLICIES && command != MANX_TILE_SET_THREADS)
		return -ENOTTY;
	if (!manx_is_controller(file))
		return -EBADF;
	return set_list(command == MANX_TILE_SET_THREADS, argument);
}

static int tile_mmap(struct file *file, struct vm_area_struct *vma)
{
	return manx_vma_make_read_only(vma) ?: tile_cores_map(vma);
}

static const struct file_operations operations = {
	.owner = THIS_MODULE,
	.open = tile_open,
	.release = tile_device_release,
	.unlocked_ioctl = tile_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.mmap = tile_mmap,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "manx_tile",
	.fops = &operations,
	.mode = 0600,
};

int tile_device_register(void)
{
	return manx_probes_find(probes) ?: misc_register(&device);
}

void tile_device_unregister(void)
{
	misc_deregister(&device);
}
