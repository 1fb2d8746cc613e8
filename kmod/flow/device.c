// SPDX-License-Identifier: GPL-2.0
/* /dev/manx_flow: an open file's chains, and its commands. */
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "flow.h"

static int flow_open(struct inode *inode, struct file *file)
{
	struct flow_session *session = kzalloc(sizeof(*session), GFP_KERNEL_ACCOUNT);

	if (!session)
		return -ENOMEM;
	xa_init_flags(&session->chains, XA_FLAGS_ALLOC1);
	session->channel = flow_channel_get();
	file->private_data = session;
	return 0;
}

static int flow_release(struct inode *inode, struct file *file)
{
	struct flow_session *session = file->private_data;
	struct flow_chain *chain;
	unsigned long number;

	xa_for_each(&session->chains, number, chain)
		flow_chain_put(chain);
	xa_destroy(&session->chains);
	flow_channel_put(session->channel);
	kfree(session);
	return 0;
}

static long get_info(struct flow_session *session, void __user *argument)
{
	struct manx_flow_info *info = kzalloc(sizeof(*info), GFP_KERNEL);
	long result;

	if (!info)
		return -ENOMEM;
	info->abi = MANX_FLOW_ABI;
	info->ops = BIT(MANX_FLOW_COPY);
	info->hardware_ops = session->channel ? BIT(MANX_FLOW_COPY) : 0;
	info->runs = atomic64_read(&session->runs);
	info->device_stages = atomic64_read(&session->device_stages);
	info->fallbacks = atomic64_read(&session->fallbacks);
	strscpy(info->drivers[MANX_FLOW_COPY],
		session->channel ? dev_name(session->channel->device->dev) : "memcpy",
		sizeof(*info->drivers));
	flow_describe_algorithms(info);
	result = copy_to_user(argument, info, sizeof(*info)) ? -EFAULT : 0;
	kfree(info);
	return result;
}

static long define(struct flow_session *session, const void __user *argument)
{
	struct manx_flow_chain wanted;
	struct flow_chain *chain;
	u32 number;
	int error;

	chain = copy_from_user(&wanted, argument, sizeof(wanted)) ? ERR_PTR(-EFAULT)
								  : flow_chain_make(&wanted);
	memzero_explicit(&wanted, sizeof(wanted));
	if (IS_ERR(chain))
		return PTR_ERR(chain);
	error = xa_alloc(&session->chains, &number, chain, XA_LIMIT(1, MANX_FLOW_MAX_CHAINS),
			 GFP_KERNEL_ACCOUNT);
	if (!error)
		return number;
	flow_chain_put(chain);
	return error == -EBUSY ? -ENOSPC : error;
}

static long flow_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	struct flow_session *session = file->private_data;
	struct flow_chain *chain;

	if (command == MANX_FLOW_GET_INFO)
		return get_info(session, (void __user *)argument);
	if (command == MANX_FLOW_DEFINE)
		return define(session, (void __user *)argument);
	if (command != MANX_FLOW_FORGET)
		return -ENOTTY;
	chain = xa_erase(&session->chains, argument);
	if (!chain)
		return -ENOENT;
	flow_chain_put(chain);
	return 0;
}

static int flow_command(struct io_uring_cmd *command, unsigned int issue_flags)
{
	struct flow_session *session = command->file->private_data;
	struct manx_flow_run wanted;
	struct flow_chain *chain;

	if (command->cmd_op != MANX_FLOW_RUN)
		return -ENOTTY;
	if (!(issue_flags & IO_URING_F_SQE128) || issue_flags & IO_URING_F_IOPOLL)
		return -EINVAL;
	/* The entry is still in the program's memory, so it is read once. */
	memcpy(&wanted, manx_uring_payload(command), sizeof(wanted));
	barrier();
	if (wanted.abi != MANX_FLOW_ABI)
		return -EPROTO;
	xa_lock(&session->chains);
	chain = xa_load(&session->chains, wanted.chain);
	if (chain)
		kref_get(&chain->users);
	xa_unlock(&session->chains);
	return chain ? flow_run_start(session, chain, &wanted, command) : -ENOENT;
}

static const struct file_operations operations = {
	.owner = THIS_MODULE,
	.open = flow_open,
	.release = flow_release,
	.unlocked_ioctl = flow_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.uring_cmd = flow_command,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "manx_flow",
	.fops = &operations,
	.mode = 0600,
};

int flow_device_register(void)
{
	return misc_register(&device);
}

void flow_device_unregister(void)
{
	misc_deregister(&device);
}
