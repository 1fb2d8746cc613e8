"""Sysroots: fake ones, and captures of real machines.

The captures and traces are other projects' data, so they are not in this repository. Their folder
holds:

- sysfs/: the test archives of containers/nri-plugins, at 0705acc8
- resctrl/: test/data of intel/goresctrl, at 365b69e
- azure-functions-2019/: scripts/invitro_traces/samples/100 of eth-easl/dirigent, at 143f50a349db
"""

import os
import subprocess

import pytest

from manx_tools.clocks import write_tree
from manx_tools.node import ROOT

DATA = ROOT / os.environ.get("MANX_TEST_DATA", "../shared/data")
NO_DATA = (
    "Captured machines and traces are missing. Put them in ../shared/data, or name their folder "
    "in MANX_TEST_DATA. tests/support/machines.py lists them."
)


def shared(name):
    """Skips only if no data was provided. Data that is named or partly there must be whole."""
    if not DATA.exists() and "MANX_TEST_DATA" not in os.environ:
        pytest.skip(NO_DATA)
    assert (DATA / name).exists(), f"{DATA} lacks {name}"
    return DATA / name


def captured(folder, archive, machine):
    """Leaves out memory blocks and idle states, which are half of the files and never read."""
    unread = ("--exclude=*/system/memory/*", "--exclude=*/cpuidle/*")
    command = ["tar", "-xf", shared(f"sysfs/{archive}"), *unread, machine]
    # A preloaded fake cpufreq would refuse tar's writes.
    subprocess.run(command, cwd=folder, env=os.environ | {"LD_PRELOAD": ""}, check=True)
    return folder / machine


def two_sockets(root, *groups):
    """Sixteen threads, where n and n + 8 share a core, with cgroup v2 and these empty groups."""
    system, tree = "sys/devices/system", "sys/fs/cgroup"
    files = {
        f"{system}/cpu/online": "0-15",
        f"{system}/node/node0/cpulist": "0-3,8-11",
        f"{system}/node/node1/cpulist": "4-7,12-15",
    }
    for cpu in range(16):
        files[f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
    files[f"{tree}/cgroup.subtree_control"] = "cpuset cpu"
    for group in groups:
        settings = {"cpuset.cpus": "0-15", "cpu.idle": "0", "cpu.weight": "100"}
        files |= {f"{tree}/{group}/{name}": value for name, value in settings.items()}
    return write_tree(root, files)


def with_caches(root, l2_ids=None, l3_id=0, l2_kib=1024):
    """The cores that this process may use. Each has an L2, by default of its own number."""
    cpus, system = sorted(os.sched_getaffinity(0)), "sys/devices/system/cpu"
    files = {f"{system}/online": ",".join(map(str, cpus))}
    for cpu, l2_id in zip(cpus, l2_ids or cpus, strict=False):
        files[f"{system}/cpu{cpu}/topology/thread_siblings_list"] = cpu
        for level, number, kib in ((2, l2_id, l2_kib), (3, l3_id, 8192)):
            cache = {"level": level, "id": number, "size": f"{kib}K", "ways_of_associativity": 16}
            files |= {f"{system}/cpu{cpu}/cache/index{level}/{key}": cache[key] for key in cache}
    return write_tree(root, files)
