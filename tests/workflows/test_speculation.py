"""What is started early, and what becomes of it."""

import json
import re
import time

import pytest
from support import TestNode, at_once, error_of, eventually, is_alive, needs_root, pairs, texts
from support.workflow import (
    NAP,
    SCRIPTED,
    fates,
    finished_early,
    part,
    put_workflow,
    traced,
    trained,
)

pytestmark = pytest.mark.alone

CHOICE = part("if", test="test", consequent="a", alternate="b")
YES, NO = (f"result = {{'value': {truth}}}" for truth in (True, False))
SURPRISE = {"test": f"{NAP}; {NO}"}


@pytest.fixture(scope="module")
def node(tmp_path_factory, sharing):
    with TestNode(tmp_path_factory.mktemp("node"), sharing) as started:
        for name in ("test", "a", "b", "c"):
            started.deploy(name, SCRIPTED)
        started.deploy("pure", SCRIPTED, annotations=pairs(pure_function=True))
        started.deploy("waits", SCRIPTED, annotations=pairs(non_speculative=True))
        started.deploy("hasty", SCRIPTED, limits={"timeout": 200})
        started.deploy("fresh", SCRIPTED, annotations=pairs(isolation="fresh"))
        # The first import can outlast a nap.
        trained(started, ["a", "b", "c", "test", "hasty", "fresh"], rounds=1)
        yield started


def test_nothing_runs_early_unless_it_is_asked_for(node, start_node):
    put_workflow(node, "plain", ["a", "b"]).expect(200)
    eager = start_node("workflows.speculate = true")
    for name in "ab":
        eager.deploy(name, SCRIPTED)
    eager.sequence("plain", "a", "b").expect(200)
    put_workflow(eager, "declined", ["a", "b"], speculate=False).expect(200)
    for each, name, fate in [
        (node, "plain", "committed"),
        (eager, "plain", "early"),
        (eager, "declined", "committed"),
    ]:
        for _ in range(4):
            _, stages = traced(each, name, {"a": "time.sleep(0.05)"})
        assert fates(stages, "b") == [fate]


def test_a_remembered_output_starts_the_next_stage(node):
    payload = {"a": f"{NAP}; result = {{'n': args['n'] + 1}}"}
    trained(node, ["a", "b"], rounds=0)
    for n, fate in [(1, "committed"), (2, "committed"), (1, "early"), (2, "early")]:
        record, stages = traced(node, "flow", payload | {"n": n})
        assert (record["response"]["result"], fates(stages, "b")) == ({"n": n + 1}, [fate])


def test_a_squashed_stage_is_killed_and_leaves_nothing(node):
    marks = "left.append(1); print('noise'); store.set('trace', 1)"
    trained(node, CHOICE, {"test": YES})
    before, calls = set(node.processes()), node.metric("manx_invocations_total", action="a")
    record, stages = traced(node, "flow", SURPRISE | {"a": marks})
    assert [fates(stages, name) for name in "ab"] == [["mispredicted"], ["committed"]]
    assert [node.record(each)["name"] for each in record["logs"]] == ["test", "b"]
    assert re.search(r"^a +x+ .* mispredicted$", node.cli("workflow", "trace").stdout, re.M)
    eventually(lambda: not all(map(is_alive, before)))

    look = {"test": YES, "a": "result = [left, store.get('trace')]"}
    assert node.result("flow", look) == {"value": [[], None]}
    eventually(lambda: node.metric("manx_invocations_total", action="a") == calls + 1)
    assert "noise" not in json.dumps([it["logs"] for it in node.get("activations?docs=true").json])


def test_a_stage_that_commits_keeps_its_log_and_its_id(node):
    trained(node, ["a", "b"])
    tell = "print('early'); result = {'id': os.environ['__OW_ACTIVATION_ID']}"
    record, stages = traced(node, "flow", {"a": NAP, "b": tell})
    assert finished_early(stages, "b")
    assert texts(node.record(record["response"]["result"]["id"])) == ["stdout: early"]


def test_a_near_even_branch_is_not_guessed_at(node):
    trained(node, CHOICE, rounds=0)
    for number in range(12):
        test = f"time.sleep(0.02); {[YES, NO][number % 2]}"
        _, stages = traced(node, "flow", {"test": test, "number": number})
        assert number < 6 or [stage["turn_us"] for stage in stages] == [None, None]
        assert number < 6 or [stage["fate"] for stage in stages] == ["committed"] * 2


def test_a_branch_is_predicted_by_the_path_to_it(node):
    first = part("if", test=part("manx.field", path=["side"]), consequent="c", alternate="waits")
    trained(node, [first, CHOICE], rounds=0)
    for number in range(12):
        test = f"time.sleep(0.05); {[NO, YES][number % 2]}"
        _, stages = traced(node, "flow", {"test": test, "side": number % 2, "number": number})
        assert number < 8 or fates(stages, "ba"[number % 2]) == ["early"]
    assert "12% 88%" in node.cli("workflow", "show", "flow").stdout


def test_only_committed_work_teaches_the_predictor(node):
    def chances():
        rows = json.loads(node.cli("workflow", "show", "flow", "--json").stdout)["rows"]
        return [row["chances"] for row in rows if row["chances"]]

    inner = part("if", test="c", consequent="a")
    trained(node, part("if", test="test", consequent=inner), {"test": YES, "c": YES})
    outer, before = chances()
    assert fates(traced(node, "flow", SURPRISE | {"c": NO})[1], "c") == ["mispredicted"]
    assert chances()[0] < outer
    assert chances()[1] == before


def test_pure_stages_are_skipped_and_non_speculative_ones_wait(node):
    payload = {"a": "time.sleep(0.1)"}
    trained(node, ["a", "pure", "waits", "b"], payload)
    _, stages = traced(node, "flow", payload)
    found = [fates(stages, name) for name in ("pure", "waits", "b")]
    assert found == [["skipped"], ["committed"], ["early"]]


def test_a_time_limit_counts_from_the_turn(node):
    trained(node, ["a", "hasty"])
    record, stages = traced(node, "flow", {"a": "time.sleep(0.5)", "hasty": "store.lpop('none')"})
    assert (record["response"]["success"], fates(stages, "hasty")) == (True, ["early"])
    record = node.invoke("flow", {"a": NAP, "hasty": "time.sleep(9)"}).json
    assert "time limit" in error_of(record)[1]


def test_a_stage_that_dies_early_is_run_again_in_its_turn(node):
    trained(node, ["a", "b"], {"b": "store.ping()"})
    payload = {"a": f"{NAP}; store.set('ready', 1)", "b": "store.get('ready') or os._exit(1)"}
    record, stages = traced(node, "flow", payload)
    assert record["response"]["success"]
    # Its death and its stale read are noticed at about the same time.
    assert fates(stages, "b") in (["failed", "committed"], ["conflicted", "early"])


@needs_root
def test_a_fresh_action_runs_early_in_a_handler_of_its_own(node):
    trained(node, ["a", "fresh"], {"fresh": "left.append(1)"})
    record, stages = traced(node, "flow", {"a": NAP, "fresh": "result = {'left': left}"})
    assert (record["response"]["result"], fates(stages, "fresh")) == ({"left": []}, ["early"])


def test_a_functions_calls_are_learnt_and_started_early(node):
    node.deploy("caller", SCRIPTED, annotations=pairs(speculate=True))
    callees = {name: {name: "result = {'n': store.incr('calls')}"} for name in "ab"}
    script = "time.sleep(0.1); result = [manx.invoke(*it)['n'] for it in args['calls'].items()]"
    # Both callees count in one key, so b loses its early start whenever it reads before a writes.
    for number in range(20):
        record, stages = traced(node, "caller", {"caller": script, "calls": callees})
        assert record["response"]["result"] == [2 * number + 1, 2 * number + 2]
        if number >= 3 and finished_early(stages, "a") and fates(stages, "b")[-1] == "early":
            break
    else:
        raise AssertionError(f"the callees never both began early: {stages}")

    record, stages = traced(node, "caller", {"caller": script, "calls": {"b": callees["b"]}})
    assert record["response"]["result"] == [2 * number + 3]
    assert fates(stages, "a") == ["mispredicted"]


def test_depth_is_bounded_and_shrinks_to_nothing_under_load(start_node):
    node = start_node("dispatch.cores = 1\nworkflows.max_ahead = 2")
    for name in "ab":
        node.deploy(name, SCRIPTED)
    trained(node, ["a", *"bbbbb"])

    def started_beside_a():
        _, (first, *rest) = traced(node, "flow", {"a": NAP})
        return sum(stage["start_us"] < first["end_us"] for stage in rest)

    eventually(lambda: started_beside_a() == 2)
    spin = "while time.time() < args['until']: pass"

    for _ in range(4):
        node.invoke_later("b", {"b": spin, "until": time.time() + 4})
    time.sleep(2.5)
    assert started_beside_a() == 0


def test_runs_that_outnumber_the_handlers_all_end(start_node):
    node = start_node("[functions]\nmax_handlers = 6\nmax_handlers_per_action = 4")
    for name in "abc":
        node.deploy(name, SCRIPTED)
    payload = dict.fromkeys("abc", "time.sleep(0.005); store.incr('count'); store.lpop('none')")
    trained(node, [*"abcabc"], payload)
    at_once(lambda _: node.result("flow", payload), range(60), threads=12)
    assert node.result("a", {"a": "result = [store.get('count')]"}) == [str(65 * 6)]
    assert node.metric("manx_speculated_total", fate="committed") > 0


def test_nothing_starts_beside_a_brief_stage_unless_it_runs_late(node):
    node.deploy("brief", "import time\ndef main(args):\n    time.sleep(args['s'])\n    return {}")
    trained(node, ["brief", "b"], rounds=0)
    for number in range(5):
        node.result("flow", {"s": 0, "number": number})
    eventually(lambda: fates(traced(node, "flow", {"s": 0})[1], "b") == ["committed"])
    assert finished_early(traced(node, "flow", {"s": 0.25})[1], "b")
