"""The engine, the builder and `manx workflow`, without speculation."""

import json
import time

import pytest
from support import ECHO, annotation, error_of, eventually, pairs
from support.workflow import RUNS, deploy_file, part, put_workflow, traced

FILE = """
import time
from manx import workflow as wf

def is_even(args):
    return {"value": args["n"] % 2 == 0}

def is_small(args):
    return {"value": args["n"] < 20}

@wf.pure
def add_one(args):
    return {"n": args["n"] + 1}

def fail(args):
    return {"error": "no"}

def bare(args):
    return args["value"]

def nap(args):
    time.sleep(0.4)
    return args

main = """
EMPTY = part("empty")
ALWAYS = part("literal", value=True)


@pytest.fixture(scope="module", autouse=True)
def _actions(node):
    node.deploy("echo", ECHO)
    node.deploy("double", "def main(args):\n    return {'n': args['n'] * 2}\n")


@pytest.fixture
def build(node, tmp_path):
    def build(expression, *flags, name="built"):
        (tmp_path / "flow.py").write_text(FILE + expression)
        return deploy_file(node, name, tmp_path / "flow.py", *flags)

    return build


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("wf.sequence('double', add_one, 'double')", {"n": 14}),
        ("wf.if_(is_even, 'double', add_one)", {"n": 4}),
        ("wf.sequence(add_one, wf.if_(is_even, 'double'))", {"n": 8}),
        ("wf.while_(is_small, 'double', add_one)", {"n": 31}),
        ("wf.do_while(add_one, is_even)", {"n": 5}),
        ("wf.repeat(3, 'double')", {"n": 24}),
        ("wf.try_(wf.sequence(fail, 'double'), wf.literal({'caught': 1}))", {"caught": 1}),
        ("wf.finally_('double', add_one)", {"n": 7}),
        ("wf.parallel('double', fail, add_one)", {"value": [{"n": 6}, {"error": "no"}, {"n": 4}]}),
        (
            "wf.sequence(wf.parallel('echo', add_one), wf.map_('double'))",
            {"value": [{"n": 6}, {"n": 8}]},
        ),
        ("wf.let({'a': 0}, wf.store('a'), 'double', wf.recall('a'))", {"n": 6, "a": {"n": 3}}),
        ("wf.retain('double')", {"params": {"n": 3}, "result": {"n": 6}}),
        ("wf.merge(is_even)", {"n": 3, "value": False}),
        ("wf.if_(wf.field('n', equals=3), 'double')", {"n": 6}),
        ("wf.if_(wf.field('a', 'b'), 'double', add_one)", {"n": 4}),
    ],
)
def test_a_built_workflow_runs(node, build, expression, result):
    build(expression)
    assert node.result("built", {"n": 3}) == result


def choice(test):
    return f"wf.if_({test}, wf.literal(True), wf.literal(False))"


VALUES = [None, False, True, 0, -0.0, 1, 1.0, 1.5, "", "1", [], [0], [1.0], [True], {}]
VALUES += [{"a": 1, "b": []}, {"b": [], "a": 1.0}, 2**53 + 1, 2.0**53, 2**53, 10**30, 1e30]


@pytest.mark.parametrize("test", ["'echo'", "wf.field('value')"])
def test_a_test_holds_as_it_would_in_python(node, build, test):
    build(f"wf.map_({choice(test)})")
    found = node.result("built", {"value": [{"value": value} for value in VALUES]})
    assert [each["value"] for each in found["value"]] == [bool(value) for value in VALUES]


def test_a_test_may_return_a_bare_list(node, build):
    build(choice("bare"))
    assert [node.result("built", {"value": it})["value"] for it in ([], [0])] == [False, True]


def test_a_field_equals_what_it_would_in_python(node, build):
    build(f"wf.parallel(*(wf.field('n', equals=wanted) for wanted in {VALUES}))")
    for value in VALUES:
        found = [each["value"] for each in node.result("built", {"n": value})["value"]]
        assert found == [value == wanted for wanted in VALUES], value


def test_an_empty_error_that_skips_the_rest_fails_the_workflow(node, build):
    build("wf.sequence(wf.literal({'error': ''}), add_one)")
    assert error_of(node.invoke("built").expect(502).json) == ("application error", "")


def test_a_definition_of_version_1_keeps_its_meaning(node):
    truth = part("if", test="echo", consequent=ALWAYS, alternate=part("literal", value=False))
    equality = part("manx.field", path=["n"], equals=1)
    put_workflow(node, "first", part("parallel", truth, equality)).expect(200)
    found = node.result("first", {"value": [], "n": 1.0})
    assert found == {"value": [{"value": True}, {"value": False}]}


def test_code_takes_the_place_of_a_workflow_and_other_updates_keep_it(node, build, tmp_path):
    code = "def main(args):\n    return {'new': True}\n"
    (tmp_path / "new.py").write_text(code)
    build("wf.sequence(add_one)", name="changed")
    node.cli("action", "update", "changed", "-p", "n", "1")
    stored = node.get("actions/changed").json
    node.put("changed", stored).expect(200)
    assert node.result("changed") == {"n": 2}
    node.cli("action", "update", "changed", tmp_path / "new.py")
    assert node.result("changed") == {"new": True}

    # A client may send back the annotations that it has read.
    node.put("changed", stored).expect(200)
    node.put("changed", stored | {"exec": stored["exec"] | {"code": code}}).expect(200)
    assert node.result("changed") == {"new": True}


def test_a_workflows_file_uploaded_as_code_says_how_to_deploy_it(node, build, tmp_path):
    build("wf.sequence(add_one)", name="mistaken")
    node.cli("action", "update", "mistaken", tmp_path / "flow.py")
    assert "manx workflow deploy" in error_of(node.invoke("mistaken", {"n": 1}).json)[1]


def test_work_between_two_actions_is_bounded_without_a_loop_too(node):
    put_workflow(node, "busy", [part("manx.store", name="a")] * 3000).expect(200)
    record = node.invoke("busy", {"text": "x" * 1_000_000}).expect(502).json
    assert "without running an action" in error_of(record)[1]


def test_forks_and_nested_workflows_share_that_bound(node):
    put_workflow(node, "spin", part("repeat", count=2000)).expect(200)
    for body in ("spin", part("parallel", "spin")):
        put_workflow(node, "spinning", part("repeat", body, count=200)).expect(200)
        assert "1000000 operations" in error_of(node.invoke("spinning").expect(502).json)[1]


def test_each_try_of_a_retry_has_a_record_under_the_workflows(node, build):
    build("wf.sequence('double', wf.retry(2, fail), 'echo')")
    record = node.invoke("built", {"n": 1}).expect(502).json
    assert error_of(record) == ("application error", "no")
    steps = [node.record(each) for each in record["logs"]]
    assert [step["name"] for step in steps] == ["double"] + ["built.fail"] * 3
    assert {step["cause"] for step in steps} == {record["activationId"]}


def test_branches_run_at_once(node, build):
    build("wf.parallel(nap, nap, nap)", name="at-once")
    start = time.time()
    node.result("at-once")
    _, stages = traced(node, "at-once")
    assert len(stages) == 3
    eventually(lambda: node.metric("manx_invocation_seconds_count", action="at-once") == 2)
    assert node.metric("manx_invocation_seconds_sum", action="at-once") <= time.time() - start
    assert max(stage["start_us"] for stage in stages) < min(stage["end_us"] for stage in stages)


def test_a_deployment_sets_annotations_and_the_next_takes_them_away(node, build):
    def annotations(name):
        found = node.get(f"actions/{name}").json
        return [
            annotation(found, key) for key in ("speculate", "resume", "slo-ms", "pure-function")
        ]

    build("wf.sequence(add_one)", "--speculate", "--resume", "--slo-ms", "250", "-p", "n", "8")
    assert annotations("built") == [True, True, 250, None]
    assert annotations("built.add_one") == [None, None, None, True]
    assert node.result("built") == {"n": 9}
    assert "speculates, and resumes" in node.cli("workflow", "show", "built").stdout
    build("wf.sequence(add_one)")
    assert annotations("built") == [None] * 4


def test_a_workflow_lives_in_a_package(node, build):
    node.write("packages/shop").expect(200)
    build("wf.sequence(add_one, 'double')", name="shop/flow")
    assert node.result("shop/flow", {"n": 1}) == {"n": 4}
    assert "run /guest/shop/flow.add_one" in node.cli("workflow", "show", "shop/flow").stdout
    assert "flow.add_one" in node.cli("workflow", "trace", "shop/flow").stdout


def test_a_definition_is_read_as_people_save_it(node, tmp_path):
    definition = json.dumps({"version": 1, "body": part("repeat", "double", count=2)}, indent=2)
    (tmp_path / "flow.JSON").write_text(f"\ufeff{definition}\n\n", newline="\r\n")
    (tmp_path / "flow.py").write_text("\ufeff" + FILE + "wf.repeat(3, add_one)", newline="\r\n")
    for name in ("flow.JSON", "flow.py"):
        deploy_file(node, "saved", tmp_path / name)
        assert node.result("saved", {"n": 1}) == {"n": 4}


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("wf.sequence(add_one, wf.if_(is_even, 'absent'))", "at root[1].consequent: "),
        ("wf.sequence(add_one, lambda args: args)", "the step at root[1] is <function <lambda>"),
        ("wf.sequence(['double'])", "the step at root[0] is ['double']"),
        ("wf.literal({1})", "not JSON"),
        ("wf.repeat('twice', add_one)", "at root: its `count` has the wrong type"),
        ("3", "no workflow named `main`"),
        ("wf.sequence(", "SyntaxError"),
        ("wf.sequence(add_one)\nfor _ in range(40): main = wf.sequence(main)", "nested 32 deep"),
        ("wf.sequence(add_one)\nfor _ in range(9000): main = wf.sequence(main)", "too deeply"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(node, build, tmp_path, expression, cause):
    build("wf.sequence(add_one)")
    (tmp_path / "bad.py").write_text((FILE + expression).replace("+ 1", "+ 100"))
    assert cause in deploy_file(node, "built", tmp_path / "bad.py", check=False).stderr
    assert node.result("built", {"n": 1}) == {"n": 2}


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ({"version": 3, "body": EMPTY}, "reads versions 1 and 2, not 3"),
        ({"body": EMPTY}, "no `version`"),
        ({"version": 1, "body": part("sequence", {"type": "loop"})}, "root[0]: Manx has no"),
        ({"version": 1, "body": part("if", test=EMPTY)}, "no `consequent`"),
        ({"version": 1, "body": part("sequence", *[{"type": "empty"}] * 10_000)}, "10000 parts"),
    ],
)
def test_a_bad_definition_is_refused_with_its_place(node, definition, cause):
    action = {"exec": {"kind": "python:3", "code": ECHO}}
    action["annotations"] = pairs(workflow_definition=definition)
    assert cause in node.put("bad", action).expect(400).json["error"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (["echo", part("while", test=ALWAYS, body="echo")], "at root[1].body, past 1000 actions"),
        (["echo", part("while", test=ALWAYS, body=EMPTY)], "The loop at root[1] went on"),
        ([part("literal", value=[0] * 1001), part("map", "echo")], "root[1] has 1001 items"),
        (
            part("while", test=ALWAYS, body=[part("parallel", EMPTY), ALWAYS]),
            "at root.body[0], past 10000",
        ),
        (
            part("repeat", part("retain", part("literal", value=1)), "echo", count=999),
            "in the loop at root have grown past",
        ),
    ],
)
def test_a_run_is_stopped_at_a_limit_that_no_handler_catches(node, body, cause):
    put_workflow(node, "inner", body).expect(200)
    put_workflow(node, "endless", part("try", body="inner", handler=ALWAYS)).expect(200)
    assert cause in error_of(node.invoke("endless").expect(502).json)[1]


def test_a_workflow_that_calls_itself_is_stopped(node):
    put_workflow(node, "itself", ["echo", "itself"]).expect(200)
    assert "nest more than 50 deep, at root[" in error_of(node.invoke("itself").json)[1]


def test_an_action_deleted_later_is_an_error_that_can_be_caught(node):
    node.deploy("brief", ECHO)
    put_workflow(node, "left", part("try", body=["echo", "brief"], handler=part("retain")))
    node.delete("actions/brief").expect(200)
    put_workflow(node, "caught", part("try", body="left", handler=ALWAYS)).expect(200)
    assert "It is named at root.body[1]" in error_of(node.invoke("left").json)[1]
    assert node.result("caught") == {"value": True}


def test_show_and_trace_describe_a_table_and_a_run(node, build):
    build("wf.if_(is_even, 'double', add_one)")
    record = node.invoke("built", {"n": 2}).json
    rows = json.loads(node.cli("workflow", "show", "built", "--json").stdout)["rows"]
    assert [row["place"] for row in rows if row["place"]] == [
        f"root.{arm}" for arm in ("test", "consequent", "alternate")
    ]
    assert "not a sequence or a composition" in node.cli("workflow", "show", "echo").stdout
    for run in ([], ["built"], [record["activationId"]]):
        found = json.loads(node.cli("workflow", "trace", *run, "--json").stdout)
        assert [stage["action"] for stage in found["stages"]] == ["built.is_even", "double"]
    assert "##" in node.cli("workflow", "trace").stdout.splitlines()[3]
    assert "invoke it first" in node.cli("workflow", "trace", "echo", check=False).stderr
    assert "latest runs" in node.cli("workflow", "trace", "0" * 32, check=False).stderr


def test_runs_are_seen_only_in_their_namespace(node):
    node.sequence("private", "echo").expect(200)
    run, key = node.invoke("private").json["activationId"], node.new_namespace("other")
    assert node.request("GET", RUNS, key=key).json == []
    for path in (f"{RUNS}/{run}", "/manx/v1/workflows/tables/private"):
        assert [node.request("GET", path, key=it).status for it in (None, key, "")] == [
            200,
            404,
            401,
        ]


def test_a_target_covers_a_graph(node, build):
    build(
        "wf.sequence(wf.parallel(nap, nap), wf.repeat(2, 'echo'))", "--slo-ms", "5000", name="met"
    )
    build("wf.sequence(nap)", "--slo-ms", "100", name="missed")
    for name in ("met", "missed"):
        node.result(name)
        eventually(lambda name=name: node.metric("manx_targets_total", action=name, outcome=name))
