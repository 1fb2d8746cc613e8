"""Composer's deployments run from a table, and do what their conductors do."""

import os
import re
import subprocess

import pytest
from support import SUPPORT, pairs, texts
from support.workflow import fates, traced

from manx_tools.node import ROOT

MODULES = ROOT / "build/npm/node_modules"
ACTIONS = {
    "double": "{'n': n * 2 % 23}",
    "odd-fails": "{'error': 'odd'} if n % 2 else args",
    "pair": "{'n': n, 'other': [n]}",
    "is-even": "{'value': n % 2 == 0}",
}
CODE = """
    def main(args):
        n = args.get("n") if type(args.get("n")) is int else 1
        return {}
"""


@pytest.fixture(scope="module", autouse=True)
def _actions(node):
    for name, result in ACTIONS.items():
        node.deploy(name, CODE.format(result))


def run(folder, *command):
    env = {"PATH": os.environ["PATH"], "NODE_PATH": str(MODULES), "HOME": str(folder)}
    subprocess.run(command, env=env, cwd=folder, check=True, timeout=300)


def deploy(node, folder, expression, *flags):
    source = f"const composer = require('openwhisk-composer')\nmodule.exports = {expression}"
    (folder / "flow.js").write_text(source)
    run(folder, MODULES / ".bin/compose", "flow.js", "--file")
    where = ("--apihost", node.url, "--auth", node.key)
    run(folder, MODULES / ".bin/deploy", "flow", "flow.json", "-w", *where, *flags)


def behaviour(node, name, payload):
    """Its result and the actions that it ran. Manx's own errors say more than a conductor's."""
    record = node.invoke(name, payload).json
    steps = [node.record(each)["name"] for each in record["logs"]]
    return trimmed(record["response"] | {"size": None}), [step for step in steps if step in ACTIONS]


def trimmed(value):
    if isinstance(value, str):
        return re.sub(r"(Failed to resolve|threw an exception).*", r"\1", value)
    return {key: trimmed(each) for key, each in value.items()} if type(value) is dict else value


@pytest.mark.parametrize("count", [12, pytest.param(400, marks=pytest.mark.full)])
def test_random_compositions_do_what_their_conductors_do(node, tmp_path, count):
    script = SUPPORT / "clients/compositions.js"
    run(tmp_path, "node", script, node.url, node.key, str(count))
    assert "runs in order" in node.cli("workflow", "show", "native-0").stdout
    assert "native-workflow is false" in node.cli("workflow", "show", "conducted-0").stdout
    for seed in range(count):
        for payload in ({"n": 2}, {"n": 7, "more": None}):
            expected = behaviour(node, f"conducted-{seed}", payload)
            assert behaviour(node, f"native-{seed}", payload) == expected, seed
        for name in ("native", "conducted"):
            node.delete(f"actions/{name}-{seed}")


def test_parallel_and_map_need_no_redis(node, tmp_path):
    deploy(node, tmp_path, "composer.seq(composer.par('double', 'pair'), composer.map('double'))")
    assert node.result("flow", {"n": 2}) == {"value": [{"n": 8}, {"n": 4}]}


def test_an_inline_function_has_a_record_only_for_its_log(node, tmp_path):
    deploy(node, tmp_path, "composer.seq(() => ({ n: 1 }), 'double', ({ n }) => console.log(n))")
    steps = [node.record(each) for each in node.invoke("flow").json["logs"]]
    assert [(it["name"], texts(it)) for it in steps] == [("double", []), ("flow", ["stdout: 2"])]


def test_what_has_no_table_is_left_to_its_conductor(node, tmp_path):
    deploy(node, tmp_path, "composer.seq(composer.async('double'), () => ({ done: true }))")
    assert "root[0]: Manx has no combinator `async`" in node.cli("workflow", "show", "flow").stdout
    assert node.result("flow") == {"done": True}


def test_new_code_under_composers_annotations_is_run(node, tmp_path):
    deploy(node, tmp_path, "composer.seq('double')")
    node.deploy("flow", "def main(args):\n    return {'params': {'own': True}}\n")
    assert node.result("flow") == {"own": True}


def test_a_composition_speculates_through_its_inline_functions(node, tmp_path):
    node.deploy("slow", "import time\ndef main(args):\n    time.sleep(0.2)\n    return args\n")
    deploy(node, tmp_path, "composer.seq('slow', composer.if(({ n }) => n > 1, 'double'))")
    node.put("flow", {"annotations": pairs(speculate=True)}).expect(200)
    for _ in range(4):
        record, stages = traced(node, "flow", {"n": 2})
    assert (record["response"]["result"], fates(stages, "double")) == ({"n": 4}, ["early"])
