/* SPDX-License-Identifier: GPL-2.0 */
/* For tests only: devices that finish later, and can be made to be full or to fail. */
#ifndef MANX_FAKE_ENGINES_H
#define MANX_FAKE_ENGINES_H

#include <linux/workqueue.h>

extern struct workqueue_struct *fake_queue;

bool fake_is_full(void);
bool fake_fails(void);

int fake_mover_register(void);
void fake_mover_unregister(void);
int fake_codec_register(void);
void fake_codec_unregister(void);

#endif
