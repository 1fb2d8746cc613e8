"""An action gets each key once, however its parameters were put together."""

import base64
import json
import subprocess

import pytest
from support import ECHO, OWN, error_of, eventually, pairs
from support.workflow import part, put_workflow

from manx_tools.node import exchange

# Returns its parameters as a string, so that nothing on the way back can tidy them.
QUOTING = r"""
const char *manx_main(const char *parameters) {
    static char result[1 << 16] = "{\"text\":\"";
    char *end = result + 9;
    for (; *parameters; *end++ = *parameters++)
        if (*parameters == '"' || *parameters == '\\') *end++ = '\\';
    __builtin_strcpy(end, "\"}");
    return result;
}
"""
DEFAULTS = pairs(amount=1, currency="EUR")
EXPECTED = {"amount": 500, "currency": "EUR"}


@pytest.fixture(scope="module")
def native(node, tmp_path_factory):
    library = tmp_path_factory.mktemp("native") / "quoting.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=QUOTING, text=True, check=True)
    code = base64.b64encode(library.read_bytes()).decode()

    def deploy(name, **fields):
        node.put(name, {"exec": {"kind": "native:1", "code": code}, **fields}).expect(200)

    deploy("plain")
    deploy("pay", parameters=DEFAULTS)
    return deploy


def seen(result):
    def once_each(members):
        assert len(members) == len(dict(members)), result["text"]
        return dict(members)

    return json.loads(result["text"], object_pairs_hook=once_each)


@pytest.mark.parametrize(
    "payload",
    [
        b'{"amount":500}',
        b'{ "\\u0061mount" : 500 }',
        b'{"amount":7,"amount":500}',
        b'{"amount":{"a":1,"a":2},"currency":"NOK","\\u0061mount":500,"currency":"EUR"}',
    ],
)
def test_a_call_replaces_a_default(node, native, payload):
    assert seen(node.result("pay", payload)) == EXPECTED


def test_a_key_that_repeats_deep_in_a_request_keeps_its_last_value(node, native):
    payload = b'{"users":[{"role":"admin","role":"guest"},{"role":"other"}]}'
    assert seen(node.result("plain", payload)) == {"users": [{"role": "guest"}, {"role": "other"}]}


def test_a_package_and_its_binding_give_way(node, native):
    node.write("packages/shop", {"parameters": pairs(amount=2, currency="NOK")}).expect(200)
    binding = {"binding": {"namespace": "guest", "name": "shop"}, "parameters": DEFAULTS}
    node.write("packages/bound", binding).expect(200)
    native("shop/pay", parameters=pairs(amount=3))
    assert seen(node.result("bound/pay", {"amount": 500})) == EXPECTED


def test_a_firing_replaces_its_triggers_parameters(node, native):
    native("fired")
    node.write("triggers/paid", {"parameters": DEFAULTS}).expect(200)
    node.write("rules/on-paid", {"trigger": "paid", "action": "fired"}).expect(200)
    node.request("POST", f"{OWN}/triggers/paid", {"amount": 500}).expect(202)
    (record,) = eventually(lambda: node.get("activations?name=fired&docs=true").json)
    assert seen(record["response"]["result"]) == EXPECTED


def test_a_web_requests_body_replaces_its_query_and_no_repeat_passes_a_final_key(node, native):
    def visit(name, query, body):
        return exchange(node.port, "POST", f"/api/v1/web/guest/default/{name}.json?{query}", body)

    native("page", parameters=DEFAULTS, annotations=pairs(web_export=True))
    assert EXPECTED.items() <= seen(visit("page", "amount=2", {"amount": 500}).json).items()
    native("fixed", parameters=DEFAULTS, annotations=pairs(web_export=True, final=True))
    for body in (b'{"amount":500,"amount":1}', b'{"a":1,"a":2,"\\u0061mount":500}'):
        assert [visit("fixed", "", body).status, node.invoke("fixed", body).status] == [400, 400]


def test_sequences_workflows_and_conductors_pass_each_key_once(node, native):
    node.deploy("echo", ECHO, parameters=pairs(amount=2))
    steps = {"kind": "sequence", "components": ["echo", "pay"]}
    node.put("chain", {"exec": steps, "parameters": pairs(amount=3)}).expect(200)
    put_workflow(node, "flow", [part("merge", "echo"), "pay"]).expect(200)
    conductor = """
        def main(args):
            return {"params": args} if "text" in args else {"action": "pay", "params": args}
    """
    node.deploy("conducted", conductor, annotations=pairs(conductor=True))
    for name in ("chain", "flow", "conducted"):
        assert seen(node.result(name, {"amount": 500})) == EXPECTED


def test_no_step_is_given_another_value_for_a_final_parameter(node):
    node.deploy("pass", ECHO)
    node.deploy("charge", ECHO, parameters=DEFAULTS, annotations=pairs(final=True))
    node.sequence("in-sequence", "pass", "charge").expect(200)
    put_workflow(node, "in-workflow", ["pass", "charge"]).expect(200)
    conductor = """
        def main(args):
            is_done = "error" in args or "currency" in args
            return args if is_done else {"action": "charge", "params": args}
    """
    node.deploy("in-conductor", conductor, annotations=pairs(conductor=True))
    for name in ("in-sequence", "in-workflow", "in-conductor"):
        record = node.invoke(name, {"amount": 500}).expect(502).json
        assert '"amount", which is final' in error_of(record)[1]
        assert node.result(name, {"amount": 1}) == {"amount": 1, "currency": "EUR"}


def test_a_workflow_that_runs_no_action_returns_each_key_once(node):
    put_workflow(node, "idle", []).expect(200)
    node.put("idle", {"parameters": DEFAULTS}).expect(200)
    reply = node.invoke("idle", {"amount": 500}, "blocking=true&result=true")
    assert seen({"text": reply.body}) == EXPECTED
