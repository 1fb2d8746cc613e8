"""Calls that have targets, on functions that slow down as their core's file says."""

import json
import os
import random
import signal

import pytest
from support import ECHO, at_once, eventually, pairs
from support.power import ON, SLOWEST, action, deploy_worker, limits, power, teach

from manx_tools.clocks import HIGHEST_KHZ, LOWEST_KHZ, with_clocks, write_tree

pytestmark = [pytest.mark.alone, pytest.mark.usefixtures("strict_cpufreq")]


@pytest.fixture
def root(tmp_path):
    return with_clocks(tmp_path / "sysroot")


@pytest.fixture
def paced(start_node, root):
    return start_node(ON, flags=("--sysroot", root))


def known(node, root, name, payload=None, **annotations):
    deploy_worker(node, root, name, **annotations)
    teach(node, name, payload)
    eventually(lambda: limits(root) >= SLOWEST)


def sequence(node, name, slo_ms, *components):
    chain = {"kind": "sequence", "components": components}
    node.put(name, {"exec": chain, "annotations": pairs(slo_ms=slo_ms)}).expect(200)


@pytest.mark.parametrize("value", [0, -1, "soon", True, [5], None, 1e12])
def test_a_target_must_be_a_time(node, value):
    reply = node.put(
        "bad", {"exec": {"kind": "python:3", "code": ECHO}, "annotations": pairs(slo_ms=value)}
    )
    assert reply.status == 400
    assert "slo-ms must be a number of milliseconds" in reply.json["error"]


def test_only_a_known_function_with_slack_runs_slowly(paced, root):
    known(paced, root, "slack", {"ms": 30}, slo_ms="2000")
    assert paced.result("slack", {"ms": 30})["khz"] == LOWEST_KHZ
    deploy_worker(paced, root, "plain")
    deploy_worker(paced, root, "new", slo_ms=2000)
    for name in ("plain", "new"):
        assert {each["khz"] for each in teach(paced, name, {"ms": 30}, calls=6)} == {HIGHEST_KHZ}

    teach(paced, "slack", {"ms": 30}, calls=30)
    report = action(paced, "slack")
    slow, fast = report["frequencies"][0], report["frequencies"][-1]
    assert (slow["khz"], fast["khz"], report["missed"]) == (LOWEST_KHZ, HIGHEST_KHZ, 0)
    assert slow["running_seconds"] > 1.5 * fast["running_seconds"]
    assert slow["joules"] < report["joules_per_invocation"] < fast["joules"]
    assert "1000 MHz" in paced.cli("power").stdout


def test_a_tight_target_gets_the_frequency_that_it_needs(paced, root):
    known(paced, root, "idle", slo_ms=5000)
    deploy_worker(paced, root, "tight", slo_ms=250)
    teach(paced, "tight", {"ms": 100})
    eventually(lambda: LOWEST_KHZ < paced.result("tight", {"ms": 100})["khz"] < HIGHEST_KHZ)
    eventually(lambda: power(paced)["boosts"]["call"] > 0)


def test_the_input_decides_and_a_call_that_overruns_is_boosted(paced, root):
    deploy_worker(paced, root, "sized", slo_ms=600)
    draw = random.Random(8)
    for _ in range(40):
        paced.result("sized", {"ms": draw.choice([3, 6, 12, 24, 48])})
    assert action(paced, "sized")["predictor"] == "input"
    eventually(lambda: paced.result("sized", {"ms": 20})["khz"] == LOWEST_KHZ)
    assert paced.result("sized", {"ms": 400})["khz"] > 2_000_000

    known(paced, root, "steady", slo_ms=600)
    assert paced.result("steady", {"ms": 400})["last_khz"] == HIGHEST_KHZ


def test_an_unreachable_target_runs_at_full_speed_and_is_reported(paced, root):
    known(paced, root, "idle", slo_ms=5000)
    deploy_worker(paced, root, "hopeless", slo_ms=5)
    assert {each["khz"] for each in teach(paced, "hopeless", {"ms": 40})} == {HIGHEST_KHZ}
    report = action(paced, "hopeless")
    assert (report["is_unreachable"], report["met"]) == (True, 0)
    assert report["best_ms"] >= 39
    assert "hopeless runs at full speed and cannot meet its target" in paced.cli("power").stdout
    assert not action(paced, "idle")["is_unreachable"]


def test_a_sequence_shares_its_target_and_passes_slack_on(paced, root):
    known(paced, root, "idle", slo_ms=5000)
    deploy_worker(paced, root, "last")
    paced.deploy(
        "first", "import time\ndef main(args):\n    time.sleep(args['wait'])\n    return args"
    )
    sequence(paced, "inner", 60_000, "last")
    sequence(paced, "whole", 500, "first", "inner")
    teach(paced, "whole", {"wait": 0.35, "ms": 60})
    assert paced.result("whole", {"wait": 0.35, "ms": 60})["khz"] > LOWEST_KHZ
    eventually(lambda: paced.result("whole", {"wait": 0, "ms": 60})["khz"] == LOWEST_KHZ)
    report = action(paced, "whole")
    assert report["split_us"] is not None
    assert report["best_ms"] > 60
    assert report["joules_per_invocation"] > action(paced, "last")["joules_per_invocation"]


def test_later_steps_are_imported_meanwhile_without_raising_a_frequency(paced, root, tmp_path):
    known(paced, root, "idle", slo_ms=5000)
    mark, limit = tmp_path / "imported", next(root.glob("**/scaling_max_freq"))
    gate = f"""
        import os, time
        def main(args):
            while args and not os.path.exists({str(mark)!r}):
                time.sleep(0.5)
            return {{}}"""
    later = f"""
        import shutil, time
        time.sleep(0.2)
        shutil.copy({str(limit)!r}, {str(mark)!r})
        def main(args):
            return args"""
    paced.deploy("gate", gate)
    paced.deploy("later", later)
    paced.result("gate")
    sequence(paced, "both", 60_000, "gate", "later")
    paced.result("both", {"wait": True})
    assert mark.read_text() == f"{LOWEST_KHZ}\n"
    assert paced.metric("manx_cold_starts_total", action="later") == 0


@pytest.mark.parametrize("config", ["", "dispatch.cores = 1", "functions.max_handlers = 2"])
def test_a_crowd_of_every_kind_of_call_all_end(start_node, root, config):
    node = start_node(ON + config, flags=("--sysroot", root))
    for name, slo_ms in [("urgent", 150), ("patient", 20_000)]:
        known(node, root, name, {"ms": 8, "sleep_ms": 4}, slo_ms=slo_ms)
    deploy_worker(node, root, "plain")
    deploy_worker(node, root, "fresh", slo_ms=3000, isolation="fresh")
    node.deploy("brief", ECHO, annotations=pairs(slo_ms=100))
    draw = random.Random(8)
    names = draw.choices(["urgent", "patient", "plain", "fresh", "brief"], [6, 6, 1, 2, 2], k=300)

    def call(numbered):
        return node.result(numbered[1], {"ms": 8, "sleep_ms": 4, "n": numbered[0]})["n"]

    assert at_once(call, enumerate(names), threads=12) == list(range(300))
    assert (node.metric("manx_in_flight"), node.metric("manx_handlers", state="blocked")) == (0, 0)
    assert node.stop() == 0


def test_an_urgent_call_takes_the_core_and_killed_or_cancelled_calls_are_forgotten(
    start_node, root
):
    config = ON + "dispatch.cores = 1\nserver.drain_seconds = 0"
    node = start_node(config, flags=("--sysroot", root))
    for name, slo_ms in [("urgent", 1500), ("patient", 600_000)]:
        deploy_worker(node, root, name, slo_ms=slo_ms)
        teach(node, name, {"ms": 50})
    long = {"ms": 60_000}
    first, _ = (node.invoke_later("patient", long) for _ in range(2))
    eventually(lambda: node.metric("manx_handlers", action="patient", state="running") == 1)
    missed = action(node, "urgent")["missed"]
    teach(node, "urgent", {"ms": 50}, calls=3)
    assert action(node, "urgent")["missed"] == missed
    assert node.metric("manx_handlers", action="patient", state="running") == 1

    for pid in node.processes():
        os.kill(pid, signal.SIGKILL)
    assert "exited unexpectedly" in node.record(first)["response"]["result"]["error"]
    node.invoke_later("patient", long)
    assert node.stop() == 0


def test_a_started_call_with_slack_is_not_held_for_as_long_as_an_urgent_one_runs(start_node, root):
    config = ON + "dispatch.cores = 1\nserver.drain_seconds = 0"
    node = start_node(config, flags=("--sysroot", root))
    for name, slo_ms in [("urgent", 60_000), ("patient", 600_000)]:
        deploy_worker(node, root, name, slo_ms=slo_ms)
        teach(node, name, {"ms": 50})
    patient = node.invoke_later("patient", {"ms": 300})
    eventually(lambda: node.metric("manx_handlers", action="patient", state="running") == 1)
    node.invoke_later("urgent", {"ms": 50_000})
    assert node.record(patient)["duration"] < 5000


def test_histories_outlast_a_restart_but_not_new_code(paced, root):
    known(paced, root, "work", slo_ms=5000)
    paced.stop()
    paced.start()
    assert action(paced, "work")["predictor"] is not None
    paced.deploy("work", ECHO)
    assert action(paced, "work")["predictor"] is None


@pytest.mark.parametrize(
    ("text", "kept_as"), [('{"version": 1', "damaged"), ('{"version": 2}', "json")]
)
def test_a_history_that_cannot_be_read_is_kept_and_stops_nothing(paced, root, text, kept_as):
    paced.stop()
    (paced.data_dir / "power-history.json").write_text(text)
    paced.start()
    deploy_worker(paced, root, "work", slo_ms=5000)
    teach(paced, "work")
    paced.stop()
    assert (paced.data_dir / f"power-history.{kept_as}").read_text() == text


def test_histories_transfer_to_another_kind_of_machine(start_node, root, tmp_path):
    def node_on(model, calls_by_name):
        write_tree(root, {"proc/cpuinfo": f"model name\t: {model}"})
        node = start_node(ON, flags=("--sysroot", root))
        for name, (ms, calls) in calls_by_name.items():
            deploy_worker(node, root, name, slo_ms=1)
            teach(node, name, {"ms": ms}, calls)
        return node

    file = tmp_path / "history.json"
    with node_on("Old", {"a": (10, 12), "b": (20, 12), "c": (30, 12)}) as old:
        before = action(old, "c")["best_ms"]
        old.cli("power", "export", file)
    new = node_on("New", {"a": (30, 12), "b": (60, 12), "c": (0, 0)})
    assert action(new, "c")["best_ms"] is None
    assert "3 functions" in new.cli("power", "import", file).stdout
    assert action(new, "c")["best_ms"] > 2 * before

    stored = json.loads(file.read_text())
    next(iter(stored["functions"]["guest/a"]["machines"].values()))["running"]["average"][
        "weights"
    ] = []
    file.write_text(json.dumps(stored))
    assert "guest/a are impossible" in new.cli("power", "import", file, check=False).stderr
    other = new.new_namespace("other")
    assert new.request("GET", "/manx/v1/power/history", key=other).status == 403
    assert new.request("GET", "/manx/v1/power", key=other).json == {
        "machine": None,
        "boosts": None,
        "actions": [],
    }
