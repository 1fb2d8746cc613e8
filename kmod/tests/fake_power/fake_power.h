/* SPDX-License-Identifier: GPL-2.0 */
#ifndef MANX_FAKE_POWER_H
#define MANX_FAKE_POWER_H

int fake_clocks_start(void);
void fake_clocks_stop(void);
int fake_firmware_start(void);
void fake_firmware_stop(void);

#endif
