"""How a function comes by its tile: counters, the model, the forest, and drift."""

import json
import shutil
import struct
import sys
from types import SimpleNamespace

import pytest
from support import STORED, eventually, manx
from support.cache import NAMED, group_of, notes_with, tiles, xeon
from support.machines import with_caches

pytestmark = pytest.mark.alone

# Touches a line in each page of this many MiB, for at least this long.
WORKER = """
    import time
    heap = bytearray(64 << 20)
    def main(args):
        heap[: args["mib"] << 20 : 4096] = bytes(args["mib"] << 8)
        end = time.thread_time() + args["ms"] / 1000
        while time.thread_time() < end:
            pass
        return {}
"""


def sized(agent, node, name, payload, seconds=90):
    """Calls it until it has a tile that is not on trial."""

    def attempt():
        for _ in range(10):
            node.result(name, payload() if callable(payload) else payload)
        found = tiles(agent).get(name, {})
        return found.get("source") not in (None, "trial") and found

    return eventually(attempt, seconds)


def test_counters_find_the_smallest_tile_in_ten_profiles(
    server, tiled_node, preload, tmp_path, monkeypatch
):
    counters = tmp_path / "counters"
    counters.touch()
    machine, tried = server(xeon()), set()
    monkeypatch.setenv("FAKE_COUNTERS", str(counters))
    preload("fake_counters")
    agent, node = tiled_node(machine)
    node.deploy("needy", NAMED)

    def count():
        """It needs 4 ways of the L2 and 2 of the L3."""
        groups = [group_of(machine, pid) for pid in node.processes("needy")]
        schemata = next(filter(None, groups), machine.resctrl.root).schemata
        l2, l3 = (min(schemata[name].values()).bit_count() for name in ("L2", "L3"))
        tried.add((l2, l3))
        misses = [max(0, 4 - l2) * 10_000, max(0, 2 - l3) * 5000]
        cycles = 10**6 + 15 * misses[0] + 200 * misses[1]
        with counters.open("r+b") as file:
            file.write(struct.pack("4Q", cycles, 10**6, *misses))
        return {"name": "needy"}

    found = sized(agent, node, "needy", count)
    assert (found["source"], found["tile"]["l2"], found["tile"]["l3"]) == ("counters", 4, 2)
    assert 3 < len(tried) <= 10


@pytest.fixture
def modelled(tiled_node, tmp_path):
    """Without resctrl no tile is in force, so counters could not judge one."""
    return tiled_node(SimpleNamespace(root=with_caches(tmp_path / "bare")))


def test_the_model_sizes_by_footprint_again_on_drift_and_a_restart_keeps_it(modelled):
    agent, node = modelled
    node.deploy("worker", WORKER)
    small = sized(agent, node, "worker", {"mib": 0, "ms": 1})
    assert small["source"] == "model"
    assert "simulated" in manx("tiles", "--socket", agent.socket).stdout

    heavier = {"mib": 12, "ms": 4}
    eventually(lambda: node.result("worker", heavier) == {} and "drifted" in agent.log.read_text())
    large = sized(agent, node, "worker", heavier)
    assert 0 < small["tile"]["l3"] < (large["tile"]["l3"] or 16)

    agent.stop()
    agent.start()
    assert eventually(lambda: tiles(agent).get("worker"))["tile"] == large["tile"]


def test_a_forest_fitted_to_stored_profiles_sizes_new_functions(modelled):
    agent, node = modelled
    train = ("tiles", "train", "--socket", agent.socket, "--python")
    assert "needs 8 profiled functions" in manx(*train, sys.executable, check=False).stderr
    agent.stop()
    shutil.copy(STORED / "journal1/tile-profiles.json", agent.state_dir)
    agent.start()
    assert "cannot run" in manx(*train, "/absent/python", check=False).stderr
    report = json.loads(manx(*train, sys.executable, "--json").stdout)
    assert (report["functions"], report["trees"]) == (12, 50)

    # The stored functions that touch under 8 MiB have one way of each, and the rest have eight.
    for name, mib, ways in (("light", 0, 1), ("heavy", 48, 8)):
        node.deploy(name, WORKER + f"    NAME = {name!r}")
        found = sized(agent, node, name, {"mib": mib, "ms": 1})
        assert (found["source"], found["tile"]["l2"], found["tile"]["l3"]) == ("forest", ways, ways)
    assert json.loads(manx(*train, sys.executable, "--json").stdout)["functions"] == 12


@pytest.mark.parametrize(("text", "reason"), [('{"version": 2}', "has format 2"), ("{", "EOF")])
def test_profiles_that_cannot_be_read_are_reported_and_kept(modelled, text, reason):
    agent, node = modelled
    agent.stop()
    stored = agent.state_dir / "tile-profiles.json"
    stored.write_text(text)
    agent.start()
    node.deploy("worker", WORKER)
    sized(agent, node, "worker", {"mib": 0, "ms": 0})
    assert len(notes_with(agent, reason)) == 1
    assert stored.read_text() == text
