"""Functions that call functions, and pure functions."""

import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ECHO, EVALUATE, GATED, at_once, eventually, pairs

from manx_tools.node import OWN, result_path

# Counts the leaves of a tree of calls.
TREE = """
    import base64, json, os, urllib.request
    from concurrent.futures import ThreadPoolExecutor
    import manx

    def over_http(call):
        url = f"{os.environ['__OW_API_HOST']}/api/v1/namespaces/_/actions/{call[0]}"
        key = base64.b64encode(os.environ["__OW_API_KEY"].encode()).decode()
        request = urllib.request.Request(
            url + "?blocking=true&result=true",
            json.dumps(call[1]).encode(),
            {"Authorization": f"Basic {key}"},
        )
        return json.load(urllib.request.urlopen(request))

    def main(args):
        if not args["widths"]:
            return [1]
        below = {**args, "widths": args["widths"][1:]}
        calls = [(f"tree{n % 2}", below) for n in range(args["widths"][0])]
        if args["route"] == "sdk":
            return [sum(result[0] for result in manx.invoke_all(calls))]
        with ThreadPoolExecutor(len(calls)) as pool:
            return [sum(result[0] for result in pool.map(over_http, calls))]
"""


def deploy_tree(node, **annotations):
    for name in ("tree0", "tree1"):
        node.deploy(name, TREE, annotations=pairs(provide_api_key=True, **annotations))


@pytest.fixture(scope="module", autouse=True)
def actions(node):
    node.deploy("echo", ECHO)
    node.deploy("try", f"import manx\n{EVALUATE}")


def test_a_call_gives_the_result_and_leaves_a_record(node):
    node.deploy("greeted", ECHO, parameters=pairs(greeting="hello"))
    node.sequence("twice", "greeted", "echo")
    names = ("greeted", "/guest/twice", "/_/greeted")
    calls = f"[manx.invoke(name, {{'é': 2**70}}) for name in {names}]"
    assert node.evaluate("try", calls) == [{"greeting": "hello", "é": 2**70}] * 3
    assert node.get("activations?name=greeted&count=true").json == {"activations": 3}
    large = "len(manx.invoke('echo', {'a': 'x' * 1_000_000})['a'])"
    assert node.evaluate("try", large) == 1_000_000


def test_text_and_numbers_pass_through_a_call_unchanged(node):
    node.deploy("relay", "import manx\ndef main(args): return manx.invoke('echo', args)")
    payload = '{"a":0.12345678901234567890123,"b":1e400,"c":"\\ud800","d":"%s"}' % ("я" * 400_000)
    reply = node.request("POST", result_path("relay"), payload.encode())
    assert reply.expect(200).body.decode() == payload


def test_a_started_call_runs_on_its_own(node):
    activation = node.evaluate("try", "manx.start('echo', {'a': 1})")
    assert node.record(activation)["response"]["result"] == {"a": 1}


def test_failures_are_typed_and_the_link_goes_on(node):
    code = """
        import manx
        def main(args):
            try:
                manx.invoke(args["name"], {"error": "no", "a": "x" * args.get("size", 0)})
            except manx.ActionError as error:
                return [error.status, str(error), error.activation_id]
            except manx.Refused as error:
                return [error.code, str(error), manx.invoke("echo")]
    """
    node.deploy("careful", code)
    node.deploy("fixed", ECHO, parameters=pairs(a=1), annotations=pairs(final=True))
    status, message, activation = node.result("careful", {"name": "echo"})
    assert (status, message) == ("application error", "echo failed: no")
    assert node.record(activation)["name"] == "echo"
    for call, code, words in [
        ({"name": "absent"}, 404, "/guest/absent does not exist"),
        ({"name": "/other/echo"}, 403, "not authorized"),
        ({"name": "a\nb"}, 400, "name"),
        ({"name": "fixed"}, 400, "is final"),
        ({"name": "echo", "size": 2**20}, 413, "larger than allowed"),
    ]:
        refusal = node.result("careful", call)
        assert (refusal[0], words in refusal[1], refusal[2]) == (code, True, {})


def test_calls_stay_in_the_callers_namespace(node):
    key = node.request("PUT", "/manx/v1/namespaces/tenant").expect(200).json["key"]
    body = {"exec": {"kind": "python:3", "code": "import manx\ndef main(_): manx.invoke('echo')"}}
    node.request("PUT", f"{OWN}/actions/calls", body, key).expect(200)
    error = node.request("POST", result_path("calls"), {}, key).expect(502).json["error"]
    assert "/tenant/echo does not exist" in error


def test_threads_forks_and_imports_can_call(node):
    code = """
        import manx, multiprocessing, os
        from concurrent.futures import ThreadPoolExecutor
        AT_IMPORT, IMPORTER = manx.invoke("echo", {"n": -1})["n"], os.getpid()
        def call(n):
            return manx.invoke("echo", {"n": n})["n"]
        def main(args):
            with ThreadPoolExecutor(8) as threads:
                by_threads = list(threads.map(call, range(50)))
            with multiprocessing.Pool(3) as forks:
                return [AT_IMPORT, IMPORTER != os.getpid(), by_threads, forks.map(call, range(50))]
    """
    node.deploy("many", code)
    assert node.result("many") == [-1, True, list(range(50)), list(range(50))]


def test_a_wide_fan_out_keeps_its_order(node):
    wide = "[result['n'] for result in manx.invoke_all(('echo', {'n': n}) for n in range(3000))]"
    assert node.evaluate("try", wide) == list(range(3000))


@pytest.mark.parametrize("route", ["sdk", "http"])
@pytest.mark.parametrize("limit", ["max_handlers = 3", "max_handlers_per_action = 1"])
def test_deep_and_wide_trees_finish_on_one_core_and_few_handlers(start_node, route, limit):
    node = start_node(f"dispatch.cores = 1\nfunctions.{limit}")
    deploy_tree(node)
    shapes = {(1,) * 20: 1, (3, 3, 3): 27, (30,): 30}

    def leaves(widths):
        return node.result("tree0", {"route": route, "widths": widths})[0]

    assert at_once(leaves, [*shapes, *shapes]) == [*shapes.values()] * 2
    assert node.metric("manx_handlers") <= 3


def test_fresh_functions_call_each_other(one_core):
    deploy_tree(one_core, isolation="fresh")
    assert one_core.result("tree0", {"route": "sdk", "widths": [2, 2, 2]}) == [8]


@pytest.mark.parametrize("route", ["sdk", "http"])
def test_runaway_recursion_stops_at_the_stated_depth(start_node, route):
    node = start_node("limits.max_call_depth = 5")
    deploy_tree(node)
    assert node.result("tree0", {"route": route, "widths": [1] * 5}) == [1]
    error = node.invoke("tree0", {"route": route, "widths": [1] * 6}).expect(502).json
    assert ("at most 5 deep" if route == "sdk" else "HTTP Error 502") in str(error)
    assert node.metric("manx_refused_total", reason="max_call_depth") == 1


def test_a_function_can_call_during_a_drain(start_node, tmp_path):
    node = start_node()
    node.deploy("gated", GATED)
    node.deploy("echo", ECHO)
    code = "import manx\ndef main(a): return manx.invoke('echo', manx.invoke('gated', a))"
    node.deploy("caller", code)
    gate = {"started": str(tmp_path / "started"), "gate": str(tmp_path / "gate")}
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(node.result, "caller", gate)
        eventually((tmp_path / "started").exists)
        node.process.send_signal(signal.SIGTERM)
        eventually(lambda: "stopping" in node.log.read_text())
        (tmp_path / "gate").touch()
        assert result.result() == {"passed": True}


def test_a_caller_gives_up_its_core(one_core):
    one_core.deploy("sleeps", "import time\ndef main(args): time.sleep(1)")
    one_core.deploy("caller", "import manx\ndef main(args): return manx.invoke('sleeps')")
    at_once(lambda _: one_core.result("caller"), range(6))
    blocked = one_core.metric("manx_invocation_blocked_seconds_sum", action="caller")
    assert blocked > 6 > 6 * one_core.metric("manx_invocation_running_seconds_sum", action="caller")


def test_the_socket_wants_a_key_and_survives_bad_frames(node):
    name, _, key = node.evaluate("try", "os.environ['MANX_CALLS']").partition(":")
    request = struct.pack("<IIIHH", 7, 0, 2, 4, 1) + b"echo{}"

    def answer(sent):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(f"\0{name}")
            link.sendall(sent)
            try:
                return link.recv(100)
            except ConnectionResetError:
                return b""

    greeting = b"\1\0\0\0" + key.encode()
    assert answer(b"\1\0\0\0" + b"0" * 32 + request) == b""
    assert answer(b"\2\0\0\0" + key.encode() + request) == b""
    assert answer(greeting + b"\xff" * 16) == b""
    assert answer(greeting + request.replace(b"{}", b"{{"))[:8] == struct.pack("<II", 7, 400)
    assert answer(greeting + request).endswith(b"{}")


COUNTED = """
    import os
    def main(args):
        return {**args, "run": os.urandom(8).hex(), "pad": "x" * args.get("size", 0)}
"""
PURE = pairs(pure_function=True)


def test_a_pure_action_runs_once_for_each_input_until_it_changes(node):
    node.deploy("pure", COUNTED, annotations=PURE)
    first = node.result("pure", {"n": 1})
    assert node.evaluate("try", "manx.invoke('pure', {'n': 2})") == node.result("pure", b'{"n":2}')
    assert node.record(node.invoke_later("pure", {"n": 1}))["response"]["result"] == first
    assert node.result("pure", {"n": 3})["run"] != first["run"]
    assert node.metric("manx_memo_hits_total", action="pure") == 2
    node.put("pure", {"parameters": pairs(extra=1)}).expect(200)
    assert node.metric("manx_memo_bytes") == 0
    assert node.result("pure", {"n": 1})["run"] != first["run"]
    node.request("DELETE", f"{OWN}/actions/pure").expect(200)
    assert node.metric("manx_memo_bytes") == 0


@pytest.mark.parametrize(("value", "payload"), [(True, {"error": "x"}), (False, {}), ("false", {})])
def test_failures_and_other_actions_are_not_memoised(node, value, payload):
    node.deploy("impure", COUNTED, annotations=pairs(pure_function=value))
    runs = {node.invoke("impure", payload).json["response"]["result"]["run"] for _ in "ab"}
    assert len(runs) == 2


def test_the_least_recently_used_results_go_at_the_bound(start_node):
    node = start_node("functions.memo_mib = 1")
    node.deploy("pure", COUNTED, annotations=PURE)

    def run(n):
        return node.result("pure", {"n": n, "size": 300_000})["run"]

    runs = [run(n) for n in (0, 1, 2, 0, 3)]
    assert (run(0), run(3)) == (runs[0], runs[4])
    assert run(1) != runs[1]
    assert 900_000 < node.metric("manx_memo_bytes") <= 2**20
