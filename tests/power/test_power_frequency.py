"""Frequencies, set in plain files. tests/guest has the kernel's own."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
from support import eventually, manx
from support.machines import captured
from support.power import AS_FOUND, ON, SLOWEST, deploy_worker, limits, policies, power, teach

from manx_tools.clocks import CPUS, HIGHEST_KHZ, LOWEST_KHZ, with_clocks, write_tree

pytestmark = pytest.mark.usefixtures("strict_cpufreq")


@pytest.fixture
def root(tmp_path):
    return with_clocks(tmp_path / "sysroot")


def slowed(node, root):
    deploy_worker(node, root, "work", slo_ms=5000)
    teach(node, "work")
    eventually(lambda: limits(root) == SLOWEST)


def test_the_fake_refuses_bad_writes_and_keeps_its_value(root, strict_cpufreq):
    def accepts(name, value):
        write = f"open({str(policies(root)[0] / name)!r}, 'wb', 0).write(b'{value}')"
        return subprocess.run([sys.executable, "-Sc", write], capture_output=True).returncode == 0

    assert accepts("scaling_max_freq", 2_000_000)
    bad = [
        ("scaling_max_freq", "fast"),
        ("scaling_max_freq", HIGHEST_KHZ + 1),
        ("scaling_min_freq", 2_000_001),
        ("scaling_setspeed", LOWEST_KHZ),
        ("cpuinfo_max_freq", 2_000_000),
    ]
    assert [write for write in [*bad, ("absent", 1)] if accepts(*write)] == []
    assert (LOWEST_KHZ, 2_000_000) in limits(root)
    assert len(strict_cpufreq.read_text().splitlines()) == len(bad)
    strict_cpufreq.write_text("")


def test_nothing_is_set_until_it_is_enabled_and_a_call_has_a_target(start_node, root):
    node = start_node(flags=("--sysroot", root))
    deploy_worker(node, root, "work", slo_ms=5000)
    teach(node, "work")
    assert power(node)["machine"]["frequency"] is None
    assert node.metric("manx_targets_total", outcome="met") == 12

    node = start_node(ON, flags=("--sysroot", root))
    deploy_worker(node, root, "plain")
    teach(node, "plain")
    machine = power(node)["machine"]
    assert (machine["pools"], limits(root)) == ([], AS_FOUND)
    levels = machine["frequency"]["levels_khz"]
    assert (len(levels), levels[0], levels[-1]) == (10, LOWEST_KHZ, HIGHEST_KHZ)


@pytest.mark.parametrize("ending", ["stop", "crash and start", "crash and restore", "reload"])
def test_the_cores_are_left_as_they_were_found(start_node, root, ending):
    node = start_node(ON, flags=("--sysroot", root))
    slowed(node, root)
    if ending == "stop":
        assert node.stop() == 0
    elif ending == "reload":
        (node.data_dir.parent / "manx.toml").write_text("")
        node.cli("reload")
    else:
        node.crash()
        assert limits(root) == SLOWEST
        node.start() if "start" in ending else manx("restore", "--data-dir", node.data_dir)
    assert limits(root) == AS_FOUND
    if ending == "crash and start":
        assert power(node)["machine"]["frequency"]["levels_khz"][-1] == HIGHEST_KHZ
    else:
        assert not (node.data_dir / "power-journal.json").exists()


def test_a_system_agent_outlives_its_server_and_the_reverse(
    start_agent, start_node, root, monkeypatch
):
    agent = start_agent(ON, sysroot=root)
    monkeypatch.setenv("MANX_AGENT_SOCKET", str(agent.socket))
    node = start_node()
    slowed(node, root)
    agent.stop()
    assert limits(root) == AS_FOUND
    assert node.result("work")["khz"] == HIGHEST_KHZ
    agent.start()
    eventually(lambda: node.result("work")["khz"] == LOWEST_KHZ)
    assert json.loads(manx("power", "--json", "--socket", agent.socket).stdout)["machine"]["pools"]
    node.crash()
    eventually(lambda: limits(root) == AS_FOUND)


def test_the_userspace_governor_is_given_frequencies_from_its_table(start_node, tmp_path):
    table = "3001000 3000000 2200000 1400000 1000000"
    shape = {"scaling_governor": "userspace", "scaling_available_frequencies": table}
    root = with_clocks(tmp_path / "sysroot", scaling_setspeed=2200000, **shape)
    speed = policies(root)[0] / "scaling_setspeed"
    node = start_node(ON + "power.min_mhz = 1200", flags=("--sysroot", root))
    deploy_worker(node, root, "work", slo_ms=5000)
    teach(node, "work")
    eventually(lambda: speed.read_text() == "1400000\n")
    assert power(node)["machine"]["frequency"]["levels_khz"] == [1400000, 2200000, 3000000]
    node.stop()
    assert (speed.read_text(), limits(root)) == ("2200000\n", AS_FOUND)


def test_half_of_a_core_is_never_set(start_node, root):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("needs two cores")
    siblings = ",".join(map(str, cpus))
    write_tree(root / CPUS, {f"cpu{cpu}/topology/thread_siblings_list": siblings for cpu in cpus})
    node = start_node(ON + "dispatch.cores = 1", flags=("--sysroot", root))
    assert "no server has a whole core to itself" in node.cli("power").stdout


@pytest.mark.parametrize(
    ("fault", "words"),
    [("ignored", "was set to 1000 MHz and runs at 3000 MHz"), ("refused", "Is a directory")],
)
def test_a_core_that_does_not_obey_is_reported_once_and_given_back(start_node, root, fault, words):
    node = start_node(ON, flags=("--sysroot", root))
    slowed(node, root)
    for policy in policies(root):
        if fault == "ignored":
            write_tree(policy, {"scaling_cur_freq": HIGHEST_KHZ})
        else:
            (policy / "scaling_min_freq").unlink()
            (policy / "scaling_min_freq").mkdir()
    deploy_worker(node, root, "long", slo_ms=60_000)
    teach(node, "long", {"ms": 150})
    eventually(lambda: node.result("long", {"ms": 150}) and words in node.cli("power").stdout)
    assert 1 <= node.log.read_text().count("left alone") <= len(policies(root))
    assert f"{HIGHEST_KHZ}\n" in [(it / "scaling_max_freq").read_text() for it in policies(root)]
    if fault == "refused":
        for policy in policies(root):
            (policy / "scaling_min_freq").rmdir()
            write_tree(policy, {"scaling_min_freq": HIGHEST_KHZ})
        time.sleep(0.6)
    node.stop()
    assert limits(root) == AS_FOUND


def test_a_top_frequency_that_lacks_turbo_is_not_left_as_a_limit(start_agent, root):
    write_tree(root / CPUS, {"intel_pstate/no_turbo": 1})
    agent = start_agent("boost = { sustained_mhz = 2000, share_watts = 500 }", sysroot=root)
    assert limits(root) == {(LOWEST_KHZ, 2_000_000)}
    agent.stop()
    assert limits(root) == {(LOWEST_KHZ, 2**31 - 1)}


def test_a_core_whose_policy_cannot_be_read_is_named_and_the_rest_are_held(start_agent, tmp_path):
    root = captured(tmp_path, "nri-sample2.tar.xz", "sample2")
    write_tree(root / CPUS / "cpufreq/policy3", {"scaling_max_freq": "<unknown>"})
    write_tree(root / CPUS / "cpufreq/policy4", {"scaling_max_freq": 3_100_000})
    found = {it: (it / "scaling_max_freq").read_text() for it in policies(root)}
    agent = start_agent("boost = { sustained_mhz = 2000, share_watts = 500 }", sysroot=root)
    assert "frequency of core 3,59 is left alone" in "\n".join(agent.status()["notes"])
    held = [it for it in found if (it / "scaling_max_freq").read_text() == "2000000\n"]
    assert len(held) == len(found) - 2
    agent.stop()
    assert {it: (it / "scaling_max_freq").read_text() for it in found} == found


@pytest.mark.parametrize(
    ("archive", "machine", "top_khz"),
    [
        ("nri-sample2.tar.xz", "sample2", 4_000_000),
        ("nri-server-4socket-desktop.tar.bz2", "sysfs/desktop", 4_500_000),
        ("nri-server-4socket-desktop.tar.bz2", "sysfs/4-socket-server-nosnc", 3_700_000),
    ],
)
def test_real_machines_offer_whole_cores(start_agent, tmp_path, archive, machine, top_khz):
    root = captured(tmp_path, archive, machine)
    agent = start_agent(ON, sysroot=root)
    online = (root / CPUS / "online").read_text().strip()
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(str(agent.socket))
        lines = link.makefile("rw")

        def ask(request, **fields):
            print(json.dumps({"version": 1, "request": request, **fields}), file=lines, flush=True)
            return json.loads(lines.readline())

        assert "may set no frequency" in ask("pace", settings=[])["error"]
        ask("cores", name="test", allowed=online, at_most=None)
        gears = ask("gears")["gears"]
        wrong = [{"cores": online, "pool_khz": 9_000_000, "khz": 9_000_000}]
        assert ask("pace", settings=wrong) == {"error": "9000 MHz is not on offer"}
    assert (len(gears["levels"]), gears["levels"][-1]["khz"]) == (10, top_khz)
    siblings = {it.read_text().strip() for it in (root / CPUS).glob("*/*/thread_siblings_list")}
    assert set(gears["units"]) == siblings
