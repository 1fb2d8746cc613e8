"""Runs manx_tile in a guest with its recording back end, which traces each write to a mask."""

import re

ALL_WAYS, FIRST_MASK_REGISTER = 0xFFFF, 0xD10
MASKS = re.compile(r"\[(\d+)\].*register=(\w+) value=(\w+)")
# A plain folder stands in for resctrl. The guest's own /sys has the rest.
SYSROOT = """
    rm -rf /tmp/root; mkdir -p /tmp/root/sys/fs/resctrl/info/L2 /tmp/node; cd /tmp/root
    ln -s /dev dev; ln -s /sys/devices /sys/module sys; cd sys/fs/resctrl
    echo 'L2:0=ffff;1=ffff' >schemata; echo ffff >info/L2/cbm_mask; echo 8 >info/L2/num_closids
    printf '[cache]\\ntiles = true\\nswitch_l2 = true\\n' >/tmp/node/manx.toml
    echo 'def main(args): return args' >/tmp/node/echo.py
"""


def writes_in(trace):
    """Each one's CPU, its register's place among the masks, and its value."""
    found = MASKS.findall(trace)
    return [(int(cpu), int(at, 16) - FIRST_MASK_REGISTER, int(mask, 16)) for cpu, at, mask in found]
