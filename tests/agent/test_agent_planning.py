"""`manx agent` on sysroots: what it would do, and what it refuses."""

import json
import socket
import subprocess
from pathlib import Path

import pytest
from support import STORED, eventually, manx
from support.machines import captured, two_sockets, write_tree

from manx_tools.agent import Agent
from manx_tools.node import MANX

VM = r"machine.slice/machine-qemu\x2d{}\x2d{}.scope"
GROUPS = ("system.slice/web.service", "system.slice/db.service", "harvest.slice")
CONFIG = """
    [agent]
    housekeeping_cpus = "0,8"
    [[primary]]
    unit = "web"
    cores = 4
    buffer_cores = 2
    [[primary]]
    cgroup = "/sys/fs/cgroup/system.slice/db.service/"
    name = "db"
    cpus = [1, 9]
    [[harvest]]
    unit = "harvest.slice"
"""


def dry_run(root, config, *flags, check=True):
    (root / "manx.toml").write_bytes(config if isinstance(config, bytes) else config.encode())
    flags = ("--config", root / "manx.toml", "--sysroot", root, *flags)
    return manx("agent", "--dry-run", *flags, check=check)


def planned(root, config):
    plan = json.loads(dry_run(root, config, "--json").stdout)
    return {workload["name"]: workload["cores"] for workload in plan["workloads"]}, plan


def contents(root):
    return {path: path.read_text() for path in (root / "sys").rglob("*") if path.is_file()}


def test_a_dry_run_prints_the_plan_and_changes_nothing(tmp_path):
    before = contents(two_sockets(tmp_path, *GROUPS))
    cores, plan = planned(tmp_path, CONFIG)
    assert cores == {"web.service": "4-5,12-13", "db": "1,9", "harvest.slice": "1-3,5-7,9-11,13-15"}
    roles = [plan["cores"][core]["role"] for core in (0, 1, 2, 4, 5, 7)]
    assert roles == ["housekeeping", "primary", "free", "buffer", "primary", "harvest"]
    text = dry_run(tmp_path, CONFIG).stdout
    assert f'write "1" to {tmp_path}/sys/fs/cgroup/harvest.slice/cpu.idle' in text
    assert all(change in text for change in plan["changes"])
    assert contents(tmp_path) == before


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    two_sockets(tmp_path, *GROUPS)
    saved = b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n\r\n").encode()
    assert planned(tmp_path, saved) == planned(tmp_path, CONFIG)


def test_domains_are_found_in_both_of_libvirts_layouts(tmp_path):
    machines = (VM.format(7, r"web\x2d1"), "machine/qemu-8-web-2.libvirt-qemu", VM.format(9, "db"))
    two_sockets(tmp_path, *machines)
    config = 'primary = [{ domain = "web-*", cores = 2 }, { domain = "mail" }]'
    cores, plan = planned(tmp_path, config)
    assert (sorted(cores), plan["absent"]) == (["web-1", "web-2"], ["mail"])
    assert sorted(cores.values()) == ["0,8", "4,12"]


def test_on_a_captured_four_socket_server_each_primary_gets_whole_cores_of_one_node(tmp_path):
    root = captured(tmp_path, "nri-server-4socket-desktop.tar.bz2", "sysfs/4-socket-server-nosnc")
    groups = {f"sys/fs/cgroup/vm{number}/cpuset.cpus": "" for number in range(6)}
    write_tree(root, {"sys/fs/cgroup/cgroup.subtree_control": "cpuset cpu", **groups})
    _, plan = planned(root, 'primary = [{ cgroup = "vm?", cores = 12 }]')
    for number in range(6):
        owned = {
            core["core"]: core["node"]
            for core in plan["cores"]
            if core["owners"] == [f"vm{number}"]
        }
        assert (len(owned), len(set(owned.values()))) == (12, 1)
        for core in owned:
            siblings = root / f"sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"
            assert set(map(int, siblings.read_text().split(","))) <= set(owned)


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ("[agent]\nreschedule = false", "line 2: unknown key `reschedule`; this table has `"),
        ('[[primary]]\nunit = "a"\ncore = 2', "line 3: unknown key `core`; did you mean `cores`?"),
        ('\n[[harvest]]\nunit = "a"\npid = 5', "line 2: give exactly one of"),
        ('[[primary]]\nunit = "a"\ncpus = "3-1"', 'line 3: "3-1" is not a list of cores'),
        ('primary = [{ unit = "a", cores = 2, cpus = "1" }]', "but not both"),
        ('primary = [{ unit = "a", cores = 0 }]', "line 1"),
        ("[lending]\nidle_threshold_us = 2000000", "line 2: a threshold may be at most"),
        ('harvest = [{ cgroup = "/" }]', "below the top of the tree"),
        ('harvest = [{ cgroup = "a/../.." }]', "below the top of the tree"),
        ("harvest = [{ pid = 1 }]", "must be above 1"),
        ('harvest = [{ container = "library/redis:7" }]', "not an image's"),
        ('harvest = [{ label = "=batch" }]', "must be KEY or KEY=VALUE"),
        ('harvest = [{ qos = "Low" }]', "`BestEffort`"),
        ('agent.container_roots = ["docker"]', "not an absolute path"),
        ("agent.confine_unlisted = true", "needs `agent.housekeeping_cpus`"),
        ('primary = [{ unit = "a" }]\nharvest = [{ unit = "a.service" }]', "the same work"),
        ('primary = [{ unit = "a", cpus = "1-2" }, { unit = "b", cpus = 2 }]', "both name core 2"),
        ('agent.socket_group = "no-such-group"', "is not a group here"),
    ],
)
def test_a_bad_configuration_is_refused_before_anything_is_made(tmp_path, config, problem):
    two_sockets(tmp_path, *GROUPS)
    assert problem in dry_run(tmp_path, config, check=False).stderr
    flags = (
        "--sysroot",
        tmp_path,
        "--state-dir",
        tmp_path / "state",
        "--socket",
        tmp_path / "socket",
    )
    done = manx("agent", "--config", tmp_path / "manx.toml", *flags, check=False)
    assert (done.returncode, problem in done.stderr) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["manx.toml", "sys"]


def test_a_bad_reload_changes_nothing_and_a_good_one_takes_effect(tmp_path):
    before = contents(two_sockets(tmp_path, *GROUPS))
    cpuset = tmp_path / "sys/fs/cgroup/system.slice/db.service/cpuset.cpus"
    with Agent(tmp_path, CONFIG, "--sysroot", str(tmp_path)) as agent:
        applied = contents(tmp_path)
        agent.config.write_text(CONFIG.replace("[1, 9]", "[0, 2]"))
        refused = manx("reload", "--socket", agent.socket, check=False)
        assert "unchanged: `housekeeping_cpus` and Primary" in refused.stderr
        assert contents(tmp_path) == applied

        agent.config.write_text(CONFIG.replace("[1, 9]", "[2, 10]"))
        manx("reload", "--socket", agent.socket)
        assert cpuset.read_text() == "2,10\n"
        agent.config.write_text("")
        agent.process.send_signal(1)
        eventually(lambda: contents(tmp_path) == before)


def test_what_the_owner_sets_after_a_crash_is_not_overwritten(tmp_path):
    group = two_sockets(tmp_path, *GROUPS) / "sys/fs/cgroup/harvest.slice"
    expected = contents(tmp_path)
    agent = Agent(tmp_path, CONFIG, "--sysroot", str(tmp_path))
    agent.process.kill()
    agent.process.wait()
    owners = {"cpuset.cpus": 5, "cpu.idle": 0, "cpu.weight": 30}
    write_tree(group, owners)
    manx("restore", "--state-dir", agent.state_dir)
    assert contents(tmp_path) == expected | {
        group / name: f"{value}\n" for name, value in owners.items()
    }


def test_without_cpu_idle_harvest_gets_the_least_weight_until_it_is_restored(tmp_path):
    weight = two_sockets(tmp_path, *GROUPS) / "sys/fs/cgroup/harvest.slice/cpu.weight"
    for setting in list(tmp_path.rglob("cpu.idle")):
        setting.unlink()
    expected = contents(tmp_path)
    weight.write_text("37\n")
    with Agent(tmp_path, CONFIG, "--sysroot", str(tmp_path)) as agent:
        assert (weight.read_text(), agent.status()["notes"]) == ("1\n", [])
        # The owner's newer choice is the one to put back.
        weight.write_text("100\n")
        eventually(lambda: weight.read_text() == "1\n")
        agent.process.kill()
        agent.process.wait()
    manx("restore", "--state-dir", agent.state_dir)
    assert contents(tmp_path) == expected


def test_a_refused_write_is_reported_once_and_tried_again_later(tmp_path):
    two_sockets(tmp_path, *GROUPS)
    setting = tmp_path / "sys/fs/cgroup/harvest.slice/cpu.idle"
    setting.unlink()
    # This reads as 0, and not even root can write it.
    setting.symlink_to("/proc/thread-self/wchan")
    with Agent(tmp_path, CONFIG, "--sysroot", str(tmp_path)) as agent:
        assert any("cannot write" in note for note in agent.status()["notes"])
        write_tree(tmp_path, {"zero": 0})
        (tmp_path / "zero").rename(setting)
        eventually(lambda: setting.read_text() == "1\n" and not agent.status()["notes"])
        assert agent.log.read_text().count("cannot write") == 1


def test_a_server_with_a_sysroot_plans_on_that_machine(tmp_path):
    two_sockets(tmp_path)
    flags = ("--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data", "--sysroot", tmp_path)
    with subprocess.Popen([MANX, "serve", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            eventually((tmp_path / "data/url").exists)
            status = manx("status", "--json", "--socket", tmp_path / "data/agent.sock").stdout
        finally:
            server.terminate()
    assert [core["node"] for core in json.loads(status)["cores"]] == ([0] * 4 + [1] * 4) * 2


def test_a_lone_servers_capped_cores_are_not_siblings(tmp_path):
    two_sockets(tmp_path)
    request = {"request": "cores", "name": "functions", "allowed": "0-15", "at_most": 2}
    agent = Agent(tmp_path / "agent", "lending.module = false", "--sysroot", str(tmp_path))
    with agent, socket.socket(socket.AF_UNIX) as link:
        link.connect(str(agent.socket))
        link.sendall(json.dumps({"version": 1, **request}).encode() + b"\n")
        assert json.loads(link.recv(4096))["cores"]["cores"] == "0-1"


def test_a_journal_of_the_first_format_is_restored_in_its_own_boot_only(tmp_path):
    group = two_sockets(tmp_path, "harvest.slice") / "sys/fs/cgroup/harvest.slice"
    write_tree(group, {"cpu.idle": 1, "cpuset.cpus": "2-3"})
    stored = (STORED / "journal1/agent-journal.json").read_text()
    stored = stored.replace("/SYSROOT", str(tmp_path)).replace("1234567", str(group.stat().st_ino))
    this_boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def restore(text):
        (tmp_path / "agent-journal.json").write_text(text)
        return manx("restore", "--state-dir", tmp_path, check=False)

    assert restore(stored).stdout == "Nothing was changed.\n"
    stored = stored.replace("BOOT", this_boot)
    assert "has format 2" in restore(stored.replace('"version": 1', '"version": 2')).stderr
    assert "is damaged" in restore(stored[:100]).stderr
    assert (group / "cpu.idle").read_text() == "1\n"
    assert restore(stored).returncode == 0
    assert [(group / name).read_text() for name in ("cpu.idle", "cpuset.cpus")] == ["0\n", "0-15\n"]
    assert not (tmp_path / "agent-journal.json").exists()
