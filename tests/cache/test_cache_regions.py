"""Harvest regions, on a fake resctrl that refuses what the kernel does."""

import errno
import fcntl
import itertools
import os
import time
from pathlib import Path

import pytest
from support import STORED, eventually, manx
from support.cache import (
    CPUS,
    PARENT,
    assert_left_as_found,
    group_of,
    name_of,
    notes_with,
    region,
    xeon,
)
from support.fake_resctrl import Bandwidth, Cache, refuse
from support.machines import with_caches

from manx_tools.processes import descendants

pytestmark = [pytest.mark.alone, pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")]


@pytest.fixture
def work(start):
    return start(PARENT), start(PARENT)


def test_harvest_work_and_its_children_are_confined_until_the_agent_stops(
    server, start_agent, work
):
    (primary, harvest), machine = work, server(xeon())
    before = machine.resctrl.snapshot()
    agent = start_agent(region(*work), sysroot=machine.root)
    group = eventually(lambda: group_of(machine, harvest.pid))
    # Only an L2 that has a Primary is divided.
    l2 = dict.fromkeys(CPUS, 0xFFFF) | {CPUS[-1]: 0xFF}
    assert group.schemata == {"L2": l2, "L3": {0: 0x7}, "MB": {0: 50}}
    assert group_of(machine, primary.pid) is None
    assert machine.resctrl.snapshot()[""] == before[""]

    harvest.stdin.write(b"\n")
    harvest.stdin.flush()
    (child,) = eventually(lambda: set(descendants(harvest.pid)) - {harvest.pid})
    eventually(lambda: agent.status()["cache"]["classes"][1]["threads"] == 2)
    assert group_of(machine, child) is group
    settled = machine.served.commands
    time.sleep(1)
    assert machine.served.commands == settled
    assert_left_as_found(machine, agent, before)
    assert machine.served.refusals == []


def test_nothing_is_touched_until_it_is_configured_and_a_reload_undoes_it(
    server, start_agent, work
):
    machine, config = server(xeon()), region(*work)
    agent = start_agent(config.replace("true", "false"), sysroot=machine.root)
    assert (agent.status()["cache"], machine.served.commands) == (None, 0)
    off = agent.config.read_text()
    for text, groups in ((off.replace("regions = false", "regions = true"), 2), (off, 1)):
        agent.config.write_text(text)
        manx("reload", "--socket", agent.socket)
        eventually(lambda count=groups: len(machine.resctrl.groups) == count)


def test_occupancy_and_bandwidth_are_shown_and_a_missing_counter_is_not_zero(
    server, start_agent, work
):
    machine = server(xeon())
    agent = start_agent(region(*work), sysroot=machine.root)
    group = eventually(lambda: group_of(machine, work[1].pid))
    group.counters |= {
        "llc_occupancy": lambda: 3 << 20,
        "mbm_total_bytes": lambda: int(time.monotonic() * 1e8),
    }
    eventually(
        lambda: 9e7 < (agent.status()["cache"]["classes"][1]["bytes_per_second"] or 0) < 11e7
    )
    rows = manx("status", "--socket", agent.socket).stdout.splitlines()
    assert "3.0 MiB" in next(row for row in rows if "Harvest work" in row)
    assert next(row for row in rows if "all else" in row).count("unavailable") == 2


def test_the_guard_shrinks_the_region_before_it_withholds_a_core(server, start_agent, work):
    machine, seen = server(xeon()), []
    config = region(*work, ", latency_target_us = 1000") + "guard.relax_seconds = 1"
    agent = start_agent(config, sysroot=machine.root)
    group = eventually(lambda: group_of(machine, work[1].pid))

    def after_reporting(latency_us):
        manx("report", "--socket", agent.socket, "web", latency_us)
        has_core = CPUS[-1] in os.sched_getaffinity(work[1].pid)
        seen.append((group.schemata["L2"][CPUS[-1]], has_core))
        return seen[-1]

    eventually(lambda: not after_reporting(1100)[1])
    steps = [step for step, _ in itertools.groupby(seen)]
    assert steps[-3:] == [(0xF, True), (0x3, True), (0x3, False)]
    assert (group.schemata["L3"], group.schemata["MB"]) == ({0: 0x1}, {0: 10})
    eventually(lambda: after_reporting(100) == (0xFF, True), seconds=60)


@pytest.mark.parametrize("remedy", ["restore", "restart"])
def test_a_crash_is_undone(server, start_agent, work, remedy):
    machine = server(xeon(classes=3))
    for name in ("COS1", "COS2"):
        machine.resctrl.create(name)
    before = machine.resctrl.snapshot()
    agent = start_agent(region(*work), sysroot=machine.root)
    eventually(lambda: group_of(machine, work[1].pid))
    agent.process.kill()
    agent.process.wait()
    if remedy == "restore":
        assert "empty and reset" in manx("restore", "--state-dir", agent.state_dir).stdout
    else:
        agent.config.write_text("lending = { module = false, adopt_batch_jobs = false }")
        agent.start()
    assert machine.resctrl.snapshot() == before


def test_a_journal_of_the_first_format_is_restored(server, tmp_path):
    machine = server(xeon())
    made, borrowed = machine.resctrl.create("COS7"), machine.resctrl.create("COS6")
    made.inode, borrowed.inode, borrowed.schemata["L3"][0] = 7, 6, 0x3
    stored = (STORED / "journal1/cache-journal.json").read_text()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    stored = stored.replace("/SYSROOT", str(machine.root)).replace("BOOT", boot)
    (tmp_path / "cache-journal.json").write_text(stored)
    manx("restore", "--state-dir", tmp_path)
    assert list(machine.resctrl.groups) == ["", "COS6"]
    assert borrowed.schemata == machine.resctrl.root.schemata


def test_other_programs_groups_ways_and_threads_are_left_alone(server, start_agent, start, work):
    machine, stranger = server(xeon()), start(PARENT)
    theirs = machine.resctrl.create("COS7")
    theirs.is_exclusive, root = True, machine.resctrl.root
    theirs.schemata |= {"L2": dict.fromkeys(CPUS, 0xF000), "L3": {0: 0x3}}
    root.schemata |= {"L2": dict.fromkeys(CPUS, 0xFFF), "L3": {0: 0xFFC}}
    machine.resctrl.admit(theirs, stranger.pid)
    before = machine.resctrl.snapshot()
    config = region(*work).replace(
        '[{ name = "job"', f'[{{ pid = {stranger.pid} }}, {{ name = "job"'
    )
    agent = start_agent(config, sysroot=machine.root)
    assert eventually(lambda: group_of(machine, work[1].pid)).schemata["L3"] == {0: 0x1C}
    assert notes_with(agent, "in another program's resctrl group")
    assert machine.resctrl.snapshot()["COS7"] == before["COS7"]
    assert_left_as_found(machine, agent, before)
    assert machine.served.refusals == []


def test_it_waits_for_the_lock_and_goes_on_lending(server, start_agent, work):
    machine = server(xeon())
    folder = os.open(machine.root / "sys/fs/resctrl", os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_SH)
    agent = start_agent(region(*work), sysroot=machine.root)
    eventually(lambda: notes_with(agent, "keeps resctrl locked"))
    assert (machine.served.commands, os.sched_getscheduler(work[1].pid)) == (0, os.SCHED_IDLE)
    os.close(folder)
    eventually(lambda: group_of(machine, work[1].pid))


def refused(*_):
    refuse("The firmware says no", errno.EIO)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (refused, "The firmware says no"),
        (lambda name, value: 0xF if name == "L3" else value, "L3:0 is f, not 7"),
    ],
    ids=["refused", "widened"],
)
def test_a_mask_that_does_not_hold_is_reported_once_and_tried_again(
    server, start_agent, work, alter, message
):
    machine = server(xeon())
    usual, machine.resctrl.alter = machine.resctrl.alter, alter
    agent = start_agent(region(*work), sysroot=machine.root)
    (note,) = notes_with(agent, message)
    assert "Harvest work has the whole cache" in note
    assert list(machine.resctrl.groups) == [""]
    first_try = machine.served.commands
    eventually(lambda: machine.served.commands >= 2 * first_try)
    time.sleep(1)
    assert machine.served.commands == 2 * first_try
    machine.resctrl.alter = usual
    eventually(lambda: group_of(machine, work[1].pid))
    assert agent.log.read_text().count(message) == 1


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_group_that_is_deleted_is_reported_and_its_successor_left_alone(
    server, start_agent, work, is_replaced
):
    machine = server(xeon())
    agent = start_agent(region(*work), sysroot=machine.root)
    name = name_of(machine, eventually(lambda: group_of(machine, work[1].pid)))
    folder = os.open(machine.root / "sys/fs/resctrl", os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    machine.resctrl.remove(name)
    if is_replaced:
        machine.resctrl.create(name).schemata["L3"][0] = 0x30
    before = machine.resctrl.snapshot()
    os.close(folder)
    eventually(lambda: group_of(machine, work[1].pid))
    assert agent.log.read_text().count(f"another program removed group {name}") == 1
    assert_left_as_found(machine, agent, before)


def test_with_too_few_classes_it_says_so_and_lends_as_before(server, start_agent, work):
    machine = server(xeon(classes=2))
    machine.resctrl.create("database")
    agent = start_agent(region(*work), sysroot=machine.root)
    assert len(notes_with(agent, "too few classes for a harvest region")) == 1
    assert (machine.served.commands, os.sched_getscheduler(work[1].pid)) == (0, os.SCHED_IDLE)


def test_cache_ids_that_sysfs_lacks_get_the_region_too(server, start_agent, work):
    machine = server(xeon(L3=Cache([0, 2], 12), MB=Bandwidth([0, 2])), l3_id=2)
    agent = start_agent(region(*work), sysroot=machine.root)
    assert eventually(lambda: group_of(machine, work[1].pid)).schemata["L3"] == {0: 0x7, 2: 0x7}
    assert len(notes_with(agent, "sysfs lists no core for resctrl's L3 0")) == 1


@pytest.mark.parametrize(
    ("setting", "limit"), [("", 2**32 - 1), (", harvest_bandwidth_mbps = 900", 900)]
)
def test_a_limit_in_megabytes_is_never_given_a_percentage(
    server, start_agent, work, setting, limit
):
    machine = server(xeon(MB=Bandwidth([0], whole=2**32 - 1, granularity=1)))
    agent = start_agent(region(*work, settings=setting), sysroot=machine.root)
    assert eventually(lambda: group_of(machine, work[1].pid)).schemata["MB"] == {0: limit}
    assert bool(notes_with(agent, "mounted with mba_MBps")) == (not setting)


def test_without_resctrl_it_says_how_to_get_it(start_agent, work, tmp_path):
    agent = start_agent(region(*work), sysroot=with_caches(tmp_path / "bare"))
    assert notes_with(agent, "the caches are not partitioned")
    assert agent.status()["cache"]["tier"] == "model"
