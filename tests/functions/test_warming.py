"""The pool policies and the warming of stages, on a running node."""

import json
import sys
import time

import pytest
from support import ECHO, annotation, at_once, eventually, manx, pairs

FORECAST = '[warming]\npolicy = "forecast"\nwindow_seconds = 1\n'
WAITS = "import time\ndef main(args):\n    time.sleep(args['seconds'])\n    return args\n"
# Gives the times at which it was imported and called.
STAGE = """
    import time
    imported = time.time()
    time.sleep(0.1)
    def main(args):
        called = time.time()
        time.sleep(args["seconds"])
        return {**args, "times": [*args.get("times", []), [imported, called]]}
"""


def plan(node):
    return json.loads(node.cli("warming", "--json").stdout)


def planned(node, name):
    return next((it for it in plan(node)["functions"] if it["name"] == name), {})


def handlers(node, name):
    return node.metric("manx_handlers", action=name)


def is_cold(node, name):
    return annotation(node.invoke(name).expect(200).json, "initTime") is not None


@pytest.mark.alone
def test_a_timer_is_unloaded_between_its_calls_and_loaded_for_them(start_node):
    keeps_briefly = "[functions]\nkeep_alive_seconds = 2\n"
    nodes = [
        start_node(keeps_briefly + FORECAST.replace("forecast", policy))
        for policy in ("forecast", "histogram", "keep-alive")
    ]
    for node in nodes:
        node.deploy("tick", ECHO)
    middle_of_a_window = int(time.time()) + 1.45
    for call in range(4):
        unloaded = set()
        while time.time() < middle_of_a_window + 5 * call:
            unloaded |= {node for node in nodes if not handlers(node, "tick")}
            time.sleep(0.05)
        cold = [is_cold(node, "tick") for node in nodes]
    assert (cold, unloaded) == ([False, False, True], set(nodes))


def test_spare_handlers_follow_the_bursts_and_the_latest_revision(start_node, tmp_path):
    node = start_node("functions.spare_handler_seconds = 0\n" + FORECAST)
    node.deploy("bursts", WAITS)

    def burst():
        at_once(lambda _: node.result("bursts", {"seconds": 0.4}), range(4))
        return planned(node, "bursts").get("handlers", 0) >= 3

    eventually(burst)
    node.deploy("bursts", f"{WAITS}open({str(tmp_path / 'imported')!r}, 'w').close()")
    eventually((tmp_path / "imported").exists)
    eventually(lambda: node.metric("manx_loaded_actions") == 1 and handlers(node, "bursts") >= 3)
    assert annotation(node.invoke("bursts", {"seconds": 0}).json, "initTime") is None
    assert "bursts" in node.cli("warming").stdout
    other = node.request("GET", "/manx/v1/warming", key=node.new_namespace("other"))
    assert other.json["functions"] == []
    node.delete("actions/bursts").expect(200)
    eventually(lambda: not planned(node, "bursts"))


def test_nothing_is_warmed_beyond_the_memory_budget(start_node):
    node = start_node("functions.memory_budget_mib = 100\n" + FORECAST)
    for name in ("one", "other"):
        node.deploy(name, f"held = b'x' * (60 << 20)\n{ECHO}")

    def sizes():
        for name in ("one", "other"):
            node.result(name)
        return [it["mib"] for it in plan(node)["functions"]]

    eventually(lambda: len(mib := sizes()) == 2 and 60 < sum(mib) <= 100)


def test_functions_are_known_by_what_invokes_them(start_node):
    node = start_node(FORECAST)
    for name in ("plain", "stage", "ruled"):
        node.deploy(name, ECHO)
    node.sequence("chain", "stage").expect(200)
    node.cli("trigger", "create", "event")
    node.cli("rule", "create", "rule", "event", "ruled")
    for name in ("plain", "chain", "ruled"):
        node.result(name)
    expected = {"plain": "http", "stage": "workflow", "ruled": "event"}
    eventually(lambda: {it["name"]: it["trigger"] for it in plan(node)["functions"]} == expected)


@pytest.mark.parametrize(
    ("python", "words"), [("/usr/bin/python3", "make extras"), ("/absent", "cannot run /absent")]
)
def test_the_forecast_goes_on_without_its_network(start_node, python, words):
    node = start_node(f"{FORECAST}python = {json.dumps(python)}")
    node.deploy("echo", ECHO)
    node.result("echo")
    eventually(lambda: planned(node, "echo") and words in (plan(node)["network_error"] or ""))
    assert words in node.log.read_text()


@pytest.mark.full
@pytest.mark.alone
def test_a_node_comes_to_follow_its_network(start_node):
    """Only the network knows that `second` follows `first`, by a window."""
    node = start_node(f"{FORECAST}python = {json.dumps(sys.executable)}")
    node.deploy("first", WAITS)
    node.deploy("second", ECHO)
    node.sequence("both", "first", "second").expect(200)
    for gap in [(number * number) % 7 + 2 for number in range(70)]:
        time.sleep(gap - (time.time() - 0.4) % 1)
        node.invoke_later("both", {"seconds": 1})
        if planned(node, "second").get("predictor") == "network":
            return
    pytest.fail(f"it never did: {plan(node)}")


def chain(start_node, stages):
    node = start_node(f'functions.keep_alive_seconds = 0\nwarming.stages = "{stages}"')
    for name in "abc":
        node.deploy(name, STAGE)
    node.sequence("chain", *"abc").expect(200)
    return node


def leads(node, seconds):
    """From the first stage's call to the last one's import, and from that to its call."""
    eventually(lambda: not node.metric("manx_handlers"))
    (_, began), _, (imported, called) = node.result("chain", {"seconds": seconds})["times"]
    return imported - began, called - imported


@pytest.mark.alone
def test_a_stage_is_loaded_just_before_it_is_reached_and_follows_drift(start_node):
    node = chain(start_node, "just-in-time")
    # With nothing measured, all are loaded at once.
    assert leads(node, 0.8)[1] > 1.2
    assert leads(node, 0.8)[0] > 0.8
    for _ in range(3):
        leads(node, 0.2)
    assert leads(node, 0.8)[1] > 0.7


@pytest.mark.full
def test_a_workflow_that_has_ended_loads_no_more(start_node):
    node = chain(start_node, "just-in-time")
    leads(node, 1)
    eventually(lambda: not node.metric("manx_handlers"))
    node.invoke("chain", {"seconds": "none"}).expect(502)
    until = time.monotonic() + 2.5
    while time.monotonic() < until:
        assert not handlers(node, "c")
        time.sleep(0.02)


def test_stages_can_all_be_loaded_at_once_or_each_when_it_is_reached(start_node):
    assert leads(chain(start_node, "at-once"), 1)[1] > 1
    assert leads(chain(start_node, "targeted"), 0.3)[0] > 0.6


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('policy = "forcast"', "line 2: unknown variant `forcast`, expected one of"),
        ("memory_percent = -1", "not between 0 and 1000"),
        ("window_seconds = 0", "line 2"),
        ('python = "/absent"', "`warming.python` names /absent"),
    ],
)
def test_bad_settings_are_refused(tmp_path, line, words):
    (tmp_path / "manx.toml").write_text(f"[warming]\n{line}")
    done = manx("config", "check", tmp_path / "manx.toml", check=False)
    assert done.returncode == 1
    assert words in done.stdout + done.stderr


def test_an_action_keeps_to_its_cores_and_handlers(two_cores):
    code = """
        import os, subprocess, time
        def main(args):
            began = time.time()
            cores = subprocess.check_output("nproc")
            time.sleep(0.1)
            return {"cores": int(cores), "span": [began, time.time()]}
    """
    two_cores.deploy("capped", code, annotations=pairs(max_cores=1, max_handlers="2"))
    results = at_once(lambda _: two_cores.result("capped"), range(8))
    assert {it["cores"] for it in results} == {1}
    spans = [it["span"] for it in results]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == 2
    for value in (0, 1.5, "many"):
        refused = two_cores.put("capped", {"annotations": pairs(max_cores=value)}).expect(400)
        assert "max-cores must be a whole number" in refused.json["error"]
