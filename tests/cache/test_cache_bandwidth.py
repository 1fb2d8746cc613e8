"""Harvest work's bandwidth limit in each of resctrl's units, and AMD's other differences."""

import time

import pytest
from support import eventually, manx
from support.cache import (
    CPUS,
    PARENT,
    assert_left_as_found,
    epyc,
    group_of,
    notes_with,
    region,
    xeon,
)
from support.fake_resctrl import Bandwidth
from support.machines import machine as write_machine

pytestmark = [pytest.mark.alone, pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")]


@pytest.fixture
def confined(start, start_agent):
    """Starts an agent. Returns it, and the Harvest job's group."""

    def confined(machine, terms="", settings=""):
        work = start(PARENT), start(PARENT)
        agent = start_agent(region(*work, terms, settings), sysroot=machine.root)
        return agent, eventually(lambda: group_of(machine, work[1].pid))

    return confined


def two_epycs(server, **options):
    """Each socket has eight L3s."""
    machine = server(epyc(**options))
    for cache in machine.root.glob("sys/devices/system/cpu/cpu*/cache/*/level"):
        cache.unlink()
    write_machine(machine.root, sockets=2, nodes=2, l3s=16, cores=max(16, CPUS[-1] + 1))
    return machine


def limits(group, name="MB"):
    return set(group.schemata[name].values())


@pytest.mark.parametrize("unlimited", [2048, 4096])
def test_on_amd_half_of_the_bandwidth_is_half_of_what_a_socket_can_deliver(
    server, confined, unlimited
):
    machine = two_epycs(server, unlimited=unlimited)
    before = machine.resctrl.snapshot()
    agent, group = confined(machine)
    # Eight L3s at 12.5 GB/s each.
    assert (limits(group), limits(group, "SMBA"), limits(group, "L3")) == ({100}, {25}, {0xF})
    assert notes_with(agent, "assumes that each L3 can draw 25000 MB/s")
    assert_left_as_found(machine, agent, before)
    assert machine.served.refusals == []


@pytest.mark.parametrize(
    ("setting", "limit"),
    [("mbps = 2000", 16), ("mbps = 1", 1), ("mbps = 999999", 2048), ("percent = 100", 2048)],
)
def test_on_amd_a_limit_is_in_eighths_and_is_never_zero(server, confined, setting, limit):
    agent, group = confined(server(epyc(l3s=1)), settings=f", harvest_bandwidth_{setting}")
    assert limits(group) == limits(group, "SMBA") == {limit}
    assert not notes_with(agent, "bandwidth")


def test_on_amd_the_guard_halves_the_limit_in_the_primarys_l3_only(server, confined):
    agent, group = confined(two_epycs(server), ", latency_target_us = 1000")

    def after_a_slow_report():
        manx("report", "--socket", agent.socket, "web", 1100)
        return sorted(group.schemata["MB"].values())

    eventually(lambda: after_a_slow_report() == [25] + [100] * 15)


def test_on_amd_the_root_groups_low_limits_and_odd_masks_bound_the_region(server, confined):
    machine = server(epyc(l3s=3))
    machine.resctrl.root.schemata |= {"MB": {0: 80, 1: 0, 2: 64}, "L3": {0: 0xFF0F, 1: 0, 2: 1}}
    # As pqos leaves them. They have more bandwidth than the root, and are still unused.
    for number in range(1, 16):
        machine.resctrl.create(f"COS{number}")
    before = machine.resctrl.snapshot()
    agent, group = confined(machine, settings=", harvest_bandwidth_mbps = 9000")
    assert group.schemata["MB"] == {0: 72, 1: 0, 2: 64}
    assert group.schemata["L3"] == {0: 0x300, 1: 0, 2: 1}
    assert_left_as_found(machine, agent, before)
    assert machine.served.refusals == []


def test_a_limit_in_megabytes_holds_when_the_root_group_has_one_too(server, confined):
    machine = server(xeon(MB=Bandwidth([0], whole=2**32 - 1)))
    machine.resctrl.root.schemata["MB"][0] = 20_000
    assert limits(confined(machine, settings=", harvest_bandwidth_mbps = 900")[1]) == {900}


def test_a_limit_in_megabytes_that_resctrl_cannot_take_is_reported(server, confined):
    agent, group = confined(server(xeon()), settings=", harvest_bandwidth_mbps = 900")
    assert limits(group) == {50}
    assert notes_with(agent, "`harvest_bandwidth_mbps` has no effect")


def test_one_l3_with_no_counter_does_not_hide_the_others(server, confined):
    agent, group = confined(server(epyc(l3s=3)))
    group.counters |= {
        "llc_occupancy": 1 << 20,
        "mbm_total_bytes": lambda: int(time.monotonic() * 1e8),
        ("llc_occupancy", 1): "Error",
        ("mbm_total_bytes", 1): "Unavailable",
    }
    status = lambda: agent.status()["cache"]["classes"][1]  # noqa: E731
    eventually(lambda: 18e7 < (status()["bytes_per_second"] or 0) < 22e7)
    assert "at least 2.0 MiB" in manx("status", "--socket", agent.socket).stdout
    del group.counters["llc_occupancy", 1], group.counters["mbm_total_bytes", 1]
    eventually(lambda: not status()["is_partial"])
    assert status()["occupancy_bytes"] == 3 << 20
