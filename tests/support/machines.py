"""Sysroots: fake ones, and captures of real machines.

The captures and traces are other projects' data, so they are not in this repository. Their folder
holds:

- sysfs/: the test archives of containers/nri-plugins, at 0705acc8
- resctrl/: test/data of intel/goresctrl, at 365b69e
- azure-functions-2019/: scripts/invitro_traces/samples/100 of eth-easl/dirigent, at 143f50a349db
"""

import functools
import os
import subprocess
from itertools import groupby

import pytest

from manx_tools.clocks import write_tree
from manx_tools.node import ROOT

DATA = ROOT / os.environ.get("MANX_TEST_DATA", "../shared/data")
SYSTEM = "sys/devices/system"
# Each captured machine's archive and folder. The first has sub-NUMA clustering, memory with no
# cores, isolated cores, and sockets whose CPUs alternate.
CAPTURES = [
    ("nri-sample2.tar.xz", "sample2"),
    *(
        pytest.param("nri-server-4socket-desktop.tar.bz2", f"sysfs/{it}", marks=pytest.mark.full)
        for it in ("desktop", "server", "4-socket-server-nosnc")
    ),
]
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


def listed(cpus):
    """As the kernel writes a list."""
    runs = [[*run] for _, run in groupby(enumerate(sorted(cpus)), lambda it: it[1] - it[0])]
    return ",".join(f"{run[0][1]}" + f"-{run[-1][1]}" * (len(run) > 1) for run in runs)


def machine(root, sockets=1, nodes=1, l3s=1, cores=16, threads=1, offline=(), id_step=1):
    """The counts are for the whole machine, and CPU n + `cores` is the sibling of n.

    Sockets, nodes and caches have ids `id_step` apart. As in the kernel, a CPU that is offline
    keeps only its link to its node.
    """
    online = [cpu for cpu in range(cores * threads) if cpu not in offline]
    part = lambda cpu, parts: cpu % cores * parts // cores  # noqa: E731

    @functools.cache
    def members(number, parts):
        return listed(cpu for cpu in online if part(cpu, parts) == number)

    files = {"cpu/online": listed(online), "cpu/isolated": "", "cpu/nohz_full": "(null)"}
    files["cpu/smt/active"] = int(threads > 1)
    for cpu in online:
        own = {
            "topology/physical_package_id": part(cpu, sockets) * id_step,
            "topology/package_cpus_list": members(part(cpu, sockets), sockets),
            "topology/thread_siblings_list": members(part(cpu, cores), cores),
            "cache/index3/level": 3,
            "cache/index3/id": part(cpu, l3s) * id_step,
            "cache/index3/shared_cpu_list": members(part(cpu, l3s), l3s),
        }
        files |= {f"cpu/cpu{cpu}/{name}": text for name, text in own.items()}
    files["node/has_memory"] = listed(node * id_step for node in range(nodes))
    for node in range(nodes):
        is_close = [node * sockets // nodes == it * sockets // nodes for it in range(nodes)]
        row = [10 if it == node else 12 if is_close[it] else 21 for it in range(nodes)]
        files[f"node/node{node * id_step}/distance"] = " ".join(map(str, row))
        files[f"node/node{node * id_step}/cpulist"] = members(node, nodes)
    write_tree(root / SYSTEM, files)
    for cpu in range(cores * threads):
        node, folder = f"node{part(cpu, nodes) * id_step}", root / SYSTEM / f"cpu/cpu{cpu}"
        folder.mkdir(exist_ok=True)
        (folder / node).symlink_to(f"../../node/{node}")
    return root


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
