"""Creating, changing and invoking actions over the REST API."""

import json
import time

import pytest
from support import ECHO, OWN, annotation, at_once, error_of, pairs, texts, zipped

EXEC = {"kind": "python:default", "code": ECHO}


def test_an_action_is_created_read_updated_and_deleted(node):
    path = f"{OWN}/actions/life"
    body = {"exec": EXEC, "parameters": pairs(a=1), "annotations": pairs(x=1, y=1)}
    created = node.request("PUT", path, body).expect(200).json
    assert (created["namespace"], created["version"]) == ("guest", "0.0.1")
    assert created["exec"] == {"kind": "python:3", "binary": False, "code": ECHO}
    assert created["limits"] == {"timeout": 60000, "memory": 256, "logs": 10, "concurrency": 1}
    assert node.get("actions/life").json == created
    assert "code" not in node.get("actions/life?code=false").json["exec"]
    assert node.request("PUT", path, body).status == 409

    update = {"parameters": pairs(b=2), "annotations": pairs(z=2), "delAnnotations": ["y"]}
    updated = node.put("life", {**update, "limits": {"timeout": 500}}).expect(200).json
    assert (updated["version"], updated["exec"]["code"]) == ("0.0.2", ECHO)
    assert updated["parameters"] == pairs(b=2)
    assert {pair["key"] for pair in updated["annotations"]} == {"x", "z", "exec"}
    assert (updated["limits"]["timeout"], updated["limits"]["memory"]) == (500, 256)
    assert node.put("life", {}).json["parameters"] == pairs(b=2)

    assert node.request("DELETE", path).expect(200).json["name"] == "life"
    assert [node.request(method, path).status for method in ("GET", "DELETE", "POST")] == [404] * 3


def test_an_update_is_seen_by_the_very_next_call(node):
    for number in range(10):
        node.deploy("changing", f"def main(args): return {{'n': {number}}}")
        assert node.result("changing") == {"n": number}


def test_one_of_several_racing_creations_wins(node):
    replies = at_once(
        lambda _: node.request("PUT", f"{OWN}/actions/race", {"exec": EXEC}), range(8)
    )
    assert sorted(reply.status for reply in replies) == [200] + [409] * 7


def test_lists_are_paged_newest_first(start_node):
    node = start_node()
    for number in range(35):
        node.deploy(f"a{number}", ECHO)
    assert len(node.get("actions").json) == 30
    assert [item["name"] for item in node.get("actions?limit=2&skip=1").json] == ["a33", "a32"]
    assert len(node.get("actions/?limit=0").json) == 35
    assert node.get("actions?count=true").json == {"actions": 35}


def test_a_blocking_call_returns_its_record(node):
    node.deploy("hello", "def main(args):\n print('hi')\n return {'hello': args['name']}")
    before = time.time() * 1000
    reply = node.invoke("hello", {"name": "Ada"}).expect(200)
    record = reply.json
    assert reply.headers["x-openwhisk-activation-id"] == record["activationId"]
    assert record["response"] == {
        "status": "success",
        "success": True,
        "size": 15,
        "result": {"hello": "Ada"},
    }
    assert before - 5 <= record["start"] <= record["end"] <= time.time() * 1000
    assert texts(record) == ["stdout: hi"]
    assert annotation(record, "path") == "guest/hello"
    assert annotation(record, "initTime") is not None
    assert annotation(node.invoke("hello", {"name": ""}).json, "initTime") is None
    assert node.get(f"activations/{record['activationId']}").json == record


def test_a_blocking_call_that_outlasts_its_wait_gets_202_and_a_record(node):
    node.deploy("slow", "import time\ndef main(args):\n time.sleep(0.4)\n return {'done': 1}")
    reply = node.invoke("slow", query="blocking=true&timeout=50").expect(202)
    assert node.record(reply.json["activationId"])["response"]["result"] == {"done": 1}


def test_the_payload_overrides_defaults_but_not_final_ones(node):
    node.deploy("defaults", ECHO, parameters=pairs(a=1, b={"c": [2]}))
    for empty in (None, b"{ }", b" null\n"):
        assert node.result("defaults", empty) == {"a": 1, "b": {"c": [2]}}
    assert node.result("defaults", {"b": 3, "d": 4}) == {"a": 1, "b": 3, "d": 4}
    node.deploy("final", ECHO, parameters=pairs(a=1, b=None), annotations=pairs(final=True))
    assert node.result("final", {"b": 2}) == {"a": 1, "b": 2}
    assert node.invoke("final", b'{"\\u0061": 2}').status == 400


def test_a_function_may_make_an_integer_longer_than_a_request_may_have(node):
    node.deploy("make", "def main(args):\n    return {'n': 10**20_000}\n")
    node.deploy("count", "def main(args):\n    return [args['n'] == 10**20_000]\n")
    node.sequence("both", "make", "count").expect(200)
    assert node.result("both") == [True]


def test_a_call_cannot_change_the_next_calls_defaults(node):
    code = "def main(args):\n args['seen'].append(1)\n return args"
    node.deploy("mutates", code, parameters=pairs(seen=[]))
    assert [node.result("mutates") for _ in range(2)] == [{"seen": [1]}] * 2


@pytest.mark.parametrize(
    "value",
    [
        "123456789012345678901234567890",
        "9" * 5000,
        "1.0",
        "0.1",
        "-0.0",
        "3.141592653589793238462643383279",
        '[1e400,-1E-400,{"k":0.30000000000000004441}]',
        '"é😀\\"\\\\\\n\\u0000"',
        '"\\ud800"',
        '{"z":null,"a":[true,false,{}]}',
        "[" * 250 + "]" * 250,
    ],
    ids=lambda value: value[:20],
)
def test_values_come_back_exactly_as_sent(node, value):
    sent = f'{{"v":{value}}}'.encode()
    node.deploy("echo", ECHO)
    reply = node.invoke("echo", sent, "blocking=true&result=true")
    assert reply.body == sent
    assert sent in node.get(f"activations/{reply.headers['x-openwhisk-activation-id']}").body
    pair = f'{{"key":"v","value":{value}}}'
    assert pair.encode() in node.put("echo", f'{{"parameters":[{pair}]}}'.encode()).body
    assert node.invoke("echo", None, "blocking=true&result=true").body == sent
    node.put("echo", {"parameters": []})


def test_a_payload_of_a_whole_megabyte_goes_both_ways(node):
    node.deploy("large", ECHO)
    sent = json.dumps({"v": "é" * (2**19 - 4)}, ensure_ascii=False, separators=",:").encode()
    assert len(sent) == 2**20
    assert node.invoke("large", sent, "blocking=true&result=true").body == sent


def test_a_function_sees_openwhisks_environment_and_not_the_servers(start_node, monkeypatch):
    monkeypatch.setenv("SERVER_SECRET", "1")
    node = start_node('[functions.env]\nREGION = "north"')
    code = """
        import os, subprocess
        AT_IMPORT = os.environ["TOKEN"]
        def main(args):
            child = subprocess.check_output(["printenv", "__OW_ACTIVATION_ID"], text=True)
            return {**os.environ, "child": child.strip(), "import": AT_IMPORT, "args": args}
    """
    node.deploy("env", code, parameters=[{"key": "TOKEN", "value": "t", "init": True}])
    node.invoke("env")
    record = node.invoke("env").json
    env = record["response"]["result"]
    assert env["__OW_ACTIVATION_ID"] == env["child"] == record["activationId"]
    assert (env["__OW_ACTION_NAME"], env["__OW_NAMESPACE"]) == ("/guest/env", "guest")
    assert (env["__OW_API_HOST"], env["REGION"], env["import"]) == (node.url, "north", "t")
    assert abs(int(env["__OW_DEADLINE"]) - record["start"] - 60000) < 1000
    assert env["args"] == {}
    assert not {"SERVER_SECRET", "LD_PRELOAD", "__OW_API_KEY"} & env.keys()
    node.put("env", {"annotations": pairs(provide_api_key=True)})
    assert node.result("env")["__OW_API_KEY"] == node.key


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("def main(args): return [1, 'a']", [1, "a"]),
        ("def main(args): pass", {}),
        (
            "import asyncio\nasync def main(args): return await asyncio.sleep(0.01, {'a': 1})",
            {"a": 1},
        ),
        ("\ufeffdef main(args):\r\n\treturn {'é': 1}\r\n", {"é": 1}),
        ("def main(args): return {}\nif __name__ == '__main__': raise SystemExit", {}),
    ],
)
def test_functions_as_people_write_them(node, code, result):
    node.put("written", {"exec": {**EXEC, "code": code}}).expect(200)
    assert node.result("written") == result


@pytest.mark.parametrize("prefix", ["", "./", "project/", "project\\"])
def test_a_zip_brings_its_modules_data_and_virtualenv(node, prefix):
    files = {
        "__main__.py": "import helper, vendored\n"
        "def go(args): return {'sum': helper.A + vendored.B + int(open('link').read())}",
        "helper.py": "A = 1",
        "data/c.txt": "4",
        "virtualenv/lib/python3.9/site-packages/vendored/__init__.py": "B = 2",
    }
    links = {f"{prefix}link": "data/c.txt", f"{prefix}virtualenv/bin/python": "/usr/bin/python3"}
    code = zipped(
        {"__MACOSX/._x": "", **{prefix + name: text for name, text in files.items()}}, links
    )
    node.deploy("zipped", code, "go")
    assert node.result("zipped") == {"sum": 7}
    assert node.get("actions/zipped").json["exec"] == {
        "kind": "python:3",
        "binary": True,
        "code": code,
        "main": "go",
    }


def test_a_sequence_passes_each_result_on_and_links_its_records(node):
    node.deploy("add", "def main(a): return {'n': a['n'] + a['by']}", parameters=pairs(by=1))
    node.sequence("twice", "add", "/_/add").expect(200)
    created = node.sequence("thrice", "/guest/twice", "add").expect(200).json
    assert created["exec"]["components"] == ["/guest/twice", "/guest/add"]
    record = node.invoke("thrice", {"n": 0}).expect(200).json
    assert record["response"]["result"] == {"n": 3}
    steps = [node.record(step) for step in record["logs"]]
    assert [(step["name"], step["cause"]) for step in steps] == [
        ("twice", record["activationId"]),
        ("add", record["activationId"]),
    ]
    assert node.record(node.invoke_later("thrice", {"n": 1}))["response"]["result"] == {"n": 4}


def test_a_sequence_stops_at_its_first_error(node):
    node.deploy("pass", ECHO)
    node.deploy("refuse", "def main(args): return {'error': 'no'}")
    node.sequence("stops", "pass", "refuse", "pass").expect(200)
    record = node.invoke("stops").expect(502).json
    assert (error_of(record), len(record["logs"])) == (("application error", "no"), 2)
    node.request("DELETE", f"{OWN}/actions/refuse")
    assert "does not exist: /guest/refuse" in error_of(node.invoke("stops").expect(502).json)[1]


def test_a_sequence_must_be_whole_finite_and_short(node):
    def refusal(*components):
        return node.sequence("outer", *components).expect(400).json["error"]

    node.deploy("step", ECHO)
    node.sequence("inner", *["step"] * 25).expect(200)
    node.sequence("outer", "inner", "inner").expect(200)
    node.sequence("around", "outer").expect(200)
    assert "No component" in refusal()
    assert "does not exist" in refusal("nothing")
    assert "itself" in refusal("around")
    assert "Too many" in refusal("inner", "inner", "step")
    node.sequence("inner", *["step"] * 26).expect(200)
    assert "Too many" in error_of(node.invoke("outer").expect(502).json)[1]


def test_defaults_that_pile_up_through_nested_sequences_fail_only_that_call(node):
    node.deploy("nest0", ECHO)
    for depth in range(1, 7):
        body = {"exec": {"kind": "sequence", "components": [f"nest{depth - 1}"]}}
        padding = pairs(**{f"pad{depth}": "x" * 1_000_000})
        node.put(f"nest{depth}", {**body, "parameters": padding}).expect(200)
    assert "larger than allowed" in error_of(node.invoke("nest6").expect(502).json)[1]
    assert node.result("nest0") == {}
