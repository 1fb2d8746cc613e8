/* SPDX-License-Identifier: GPL-2.0 */
/* How io_uring's commands and the crypto API differ between kernels. */
#ifndef MANX_FLOW_COMPAT_H
#define MANX_FLOW_COMPAT_H

#include <linux/crypto.h>
#include <linux/io_uring.h>

#include "../compat.h"

#ifdef MANX_HAS_URING_CMD_HEADER
#include <linux/io_uring/cmd.h>
#endif

#ifdef MANX_HAS_CRYPTO_COMPLETION_DATA
typedef void *manx_crypto_argument;
#define manx_crypto_data(argument) (argument)
#else
typedef struct crypto_async_request *manx_crypto_argument;
#define manx_crypto_data(argument) ((argument)->data)
#endif

#ifdef MANX_HAS_URING_SQE
/* The payload runs on into the second half of a large entry, past the end of the struct. */
#define manx_uring_payload(command)                                                                \
	((const void *)(command)->sqe + offsetof(struct io_uring_sqe, cmd))
#else
#define manx_uring_payload(command) ((command)->cmd)
#endif

/* From a worker, which does not hold the ring's lock. Each 0 is a second result. */
#if defined(MANX_HAS_URING_DONE32)
#define manx_uring_done(command, result) io_uring_cmd_done(command, result, IO_URING_F_UNLOCKED)
#elif defined(MANX_HAS_URING_DONE_FLAGS)
#define manx_uring_done(command, result) io_uring_cmd_done(command, result, 0, IO_URING_F_UNLOCKED)
#else
#define manx_uring_done(command, result) io_uring_cmd_done(command, result, 0)
#endif

#endif
