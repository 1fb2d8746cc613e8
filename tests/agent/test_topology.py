"""Where `manx agent` places Primaries, on usual and odd sysfs trees."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from support import ECHO, eventually, manx
from support.fake_resctrl import cpus_in
from support.machines import CAPTURES, SYSTEM, captured, listed, machine, write_tree

from manx_tools.agent import Agent

# Two sockets, each with one L3 and four nodes of four cores.
CLUSTERED = {"sockets": 2, "nodes": 8, "l3s": 2, "cores": 32}
# Only the second socket can hold ten cores, though the first has the nodes with the most room.
CROWDED = "4-11,16,20,24,28"
FOUR_L3S = {"l3s": 4, "cores": 16}

on_node_zero = pytest.mark.skipif(
    "Mems_allowed_list:\t0\n" not in Path("/proc/self/status").read_text(),
    reason="needs a machine whose memory is all in node 0",
)


def configure(root, counts, housekeeping=""):
    groups = {f"sys/fs/cgroup/vm{at}/cpuset.cpus": "" for at in range(len(counts))}
    write_tree(root, {"sys/fs/cgroup/cgroup.subtree_control": "cpuset cpu", **groups})
    rules = ", ".join(f'{{ cgroup = "vm{at}", cores = {it} }}' for at, it in enumerate(counts))
    return f'agent.housekeeping_cpus = "{housekeeping}"\nprimary = [{rules}]\n'


def dry_run(root, config, check=True):
    write_tree(root, {"manx.toml": config})
    flags = ("--config", root / "manx.toml", "--sysroot", root)
    return manx("agent", "--dry-run", "--json", *flags, check=check)


def cores_in(status):
    cores = {workload["name"]: workload["cores"] for workload in status["workloads"]}
    return [cores[f"vm{at}"] for at in range(len(cores))]


def placed(root, counts, housekeeping="", notes=()):
    plan = json.loads(dry_run(root, configure(root, counts, housekeeping)).stdout)
    assert [note.split(", so")[0] for note in plan["notes"]] == [*notes]
    return cores_in(plan)


def warnings(root):
    return json.loads(manx("doctor", "--json", "--sysroot", root).stdout)["lending"]["warnings"]


def rewrite(root, pattern, change):
    """`change` gives a file's new bytes. With None the file goes, and with a path it is a link."""
    paths = [*(root / SYSTEM).glob(pattern)]
    assert paths
    for path in paths:
        if callable(change):
            path.write_bytes(change(path.read_bytes()))
            continue
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        if change:
            path.symlink_to(change)


def test_under_sub_numa_clustering_a_primary_that_one_socket_holds_gets_one(tmp_path):
    machine(tmp_path, sockets=2, nodes=8, l3s=2, cores=112, threads=2)
    first, second = (cpus_in(it) for it in ("0-55,112-167", "56-111,168-223"))
    (alone,) = map(cpus_in, placed(tmp_path, [64], "0,112"))
    assert len(alone) == 64
    assert alone <= first or alone <= second
    for cores in map(cpus_in, placed(tmp_path, [64, 64, 28, 28], "0,112")):
        assert cores <= first or cores <= second
        assert len({cpu % 112 // 14 for cpu in cores}) == -(-len(cores) // 28)


def test_primaries_of_an_l3s_size_get_an_l3_each(tmp_path):
    machine(tmp_path, **FOUR_L3S)
    assert placed(tmp_path, [4, 4], "0") == ["4-7", "8-11"]
    assert placed(tmp_path, [3, 4, 4, 4], "0") == ["1-3", "4-7", "8-11", "12-15"]


@pytest.mark.parametrize(("archive", "name"), CAPTURES)
def test_on_a_captured_machine_a_primary_spans_only_what_it_must(tmp_path, archive, name):
    root = captured(tmp_path, archive, name)
    read = lambda file: cpus_in((root / SYSTEM / "cpu" / file).read_text())  # noqa: E731
    socket = len(read("cpu0/topology/core_siblings_list"))
    counts = [socket * 3 // 4 // 2 * 2, 2, 2]
    for count, cores in zip(counts, map(cpus_in, placed(root, counts, "0")), strict=True):
        assert len(cores) == count
        assert cores <= read(f"cpu{min(cores)}/topology/core_siblings_list") - read("isolated")
        assert all(read(f"cpu{cpu}/topology/thread_siblings_list") <= cores for cpu in cores)


# Each leaves some way to tell the sockets apart.
ODDITIES = {
    "trailing NULs": [("**/*list", lambda it: it + b"\0"), ("cpu/online", lambda it: it + b"\0")],
    "no NUMA": [("node", None), ("cpu/cpu*/cache", None)],
    "only distances": [
        ("cpu/cpu*/topology/physical_package_id", lambda _: b"-1\n"),
        ("cpu/cpu*/topology/package_cpus_list", None),
        ("cpu/cpu*/cache", None),
    ],
    "only package lists": [
        ("cpu/cpu*/topology/physical_package_id", lambda _: b"-1\n"),
        ("node/node*/distance", lambda _: b""),
        ("cpu/cpu*/cache", None),
    ],
    "only package ids": [
        ("cpu/cpu*/topology/package_cpus_list", lambda _: b"\xff\xfe\n"),
        ("node/node*/distance", None),
        ("cpu/cpu*/cache", None),
    ],
    "no cache ids": [("cpu/cpu*/cache/*/id", None), ("cpu/cpu*/topology/p*", None), ("node", None)],
    # Nobody can read a folder as a file, not even root.
    "unreadable files": [("cpu/cpu16/topology/p*", "/"), ("node/node[45]/cpulist", "/")],
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_what_one_file_lacks_is_taken_from_another(tmp_path, oddity):
    machine(tmp_path, **CLUSTERED, id_step=1 if oddity == "unreadable files" else 5)
    for pattern, change in ODDITIES[oddity]:
        rewrite(tmp_path, pattern, change)
    (cores,) = map(cpus_in, placed(tmp_path, [10], CROWDED))
    assert (len(cores), cores <= set(range(16, 32))) == (10, True)


def test_a_socket_that_is_offline_is_left_out(tmp_path):
    machine(tmp_path, 2, 2, 4, 16, 2, offline=cpus_in("0-7,16-23,25"))
    assert placed(tmp_path, [8, 7]) == ["12-15,28-31", "8-11,24,26-27"]


def test_a_core_that_no_node_lists_costs_no_other_its_node(tmp_path):
    machine(tmp_path, nodes=2, cores=8)
    write_tree(tmp_path / SYSTEM, {"node/node0/cpulist": "0-2"})
    assert placed(tmp_path, [4, 3], "7") == ["0-3", "4-6"]
    rewrite(tmp_path, "cpu/cpu3/node0", None)
    gap = "sysfs shows no NUMA node for core 3"
    assert placed(tmp_path, [4], notes=[gap]) == ["4-7"]
    assert gap in warnings(tmp_path)[-1]


def test_siblings_that_sysfs_hides_are_reported(tmp_path):
    rewrite(machine(tmp_path, cores=2, threads=2), "cpu/cpu*/topology/thread_*", None)
    placed(tmp_path, [2], notes=["sysfs shows no SMT siblings for core 0-3"])


def test_isolated_cores_are_respected_when_their_list_runs_to_the_last_possible(tmp_path):
    write_tree(machine(tmp_path, **FOUR_L3S) / SYSTEM, {"cpu/isolated": "4-8191"})
    assert placed(tmp_path, [4], "0", ["vm0 has 3 of the 4 cores that it needs"]) == ["1-3"]


def test_a_list_of_isolated_cores_that_cannot_be_read_is_reported(tmp_path):
    write_tree(machine(tmp_path, **FOUR_L3S) / SYSTEM, {"cpu/isolated": "4-x"})
    placed(tmp_path, [4], notes=['sysfs lists "4-x" as isolated'])


def test_a_hybrid_cpus_fast_cores_go_to_primaries(tmp_path):
    write_tree(machine(tmp_path, cores=8), {"sys/devices/cpu_atom/cpus": "0-3"})
    assert placed(tmp_path, [3]) == ["4-6"]


def cores_of_a_process(root, start):
    """It may use both of this machine's first two cores, and only the memory of node 0."""
    if not os.sched_getaffinity(0) >= {0, 1}:
        pytest.skip("needs cores 0 and 1")
    config = f"primary = [{{ pid = {start('input()').pid} }}]"
    return json.loads(dry_run(root, config).stdout)["workloads"][0]["cores"]


@on_node_zero
def test_work_bound_to_memory_that_has_no_cores_runs_on_the_closest(tmp_path, start):
    nodes = {0: ("", "10 28 17"), 4: ("0", "28 10 21"), 12: ("1", "17 21 10")}
    files = {"cpu/online": "0-1", "node/has_memory": "0,4,12"}
    for node, (cpus, row) in nodes.items():
        files |= {f"node/node{node}/cpulist": cpus, f"node/node{node}/distance": row}
    write_tree(tmp_path / SYSTEM, files)
    assert cores_of_a_process(tmp_path, start) == "1"


@on_node_zero
def test_cores_that_have_no_memory_are_not_wasted(tmp_path, start):
    write_tree(machine(tmp_path, nodes=2, cores=2) / SYSTEM, {"node/has_memory": "0"})
    assert cores_of_a_process(tmp_path, start) == "0-1"


def test_a_machine_with_more_than_1024_cpus_is_planned_whole(tmp_path):
    nodes = [listed(range(first, first + 120)) for first in range(0, 1920, 120)]
    files = {f"node/node{node}/cpulist": cpus for node, cpus in enumerate(nodes)}
    write_tree(tmp_path / SYSTEM, files | {"cpu/online": "0-1919"})
    assert placed(tmp_path, [120] * 16) == nodes


def test_more_cpus_than_the_agent_can_manage_are_refused_by_name(tmp_path, start_node):
    write_tree(tmp_path / SYSTEM, {"cpu/online": "0-3839"})
    problem = "cores 0-3839 are online, but the agent can manage only cores that are numbered below"
    assert problem in dry_run(tmp_path, configure(tmp_path, [4]), check=False).stderr
    assert problem in warnings(tmp_path)[-1]
    node = start_node(flags=("--sysroot", str(tmp_path)))
    eventually(lambda: problem in node.cli("status").stdout)


def test_a_kernel_with_8192_possible_cpus_runs_the_agent_and_functions(
    tmp_path, preload, start_node
):
    preload("fake_possible_cpus")
    assert placed(machine(tmp_path / "sysroot", **FOUR_L3S), [4], "0") == ["4-7"]
    node = start_node()
    node.deploy("echo", ECHO)
    assert node.result("echo", {"a": 1}) == {"a": 1}


def test_a_core_that_is_listed_before_its_folders_exist_is_read_again(tmp_path):
    root = machine(tmp_path / "sysroot", **FOUR_L3S, offline=range(12, 16))
    later = machine(tmp_path / "later", **FOUR_L3S)
    config = configure(root, [3], "0")
    with Agent(tmp_path, config, "--sysroot", str(root)) as agent:
        (later / SYSTEM / "cpu/online").replace(root / SYSTEM / "cpu/online")
        eventually(lambda: any("no L3 for core 12-15" in it for it in agent.status()["notes"]))
        # Long enough for two readings to agree.
        time.sleep(0.6)
        for cpu in range(12, 16):
            for folder in (f"cpu/cpu{cpu}/cache", f"cpu/cpu{cpu}/topology"):
                (later / SYSTEM / folder).replace(root / SYSTEM / folder)
        eventually(lambda: not agent.status()["notes"])
        assert cores_in(agent.status()) == ["1-3"]
