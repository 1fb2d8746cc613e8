"""Sysroots: fake ones, and the captures under ../shared/data."""

import os
import subprocess

import pytest

from manx_tools.clocks import write_tree
from manx_tools.node import ROOT

DATA = ROOT.parent / "shared/data"


def shared(name):
    if not (DATA / name).exists():
        pytest.skip(f"../shared/data/{name} is absent")
    return DATA / name


def captured(folder, archive, machine):
    """Leaves out memory blocks and idle states, which are half of the files and never read."""
    unread = ("--exclude=*/system/memory/*", "--exclude=*/cpuidle/*")
    subprocess.run(
        ["tar", "-xf", shared(f"sysfs/{archive}"), *unread, machine], cwd=folder, check=True
    )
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
