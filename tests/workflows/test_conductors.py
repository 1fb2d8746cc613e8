"""Conductor actions, and Composer's."""

import os
import subprocess

import pytest
from support import ECHO, annotation, error_of, eventually, pairs

from manx_tools.node import ROOT

# Returns the next continuation of its script, and passes its last input to the end.
SCRIPTED = """
def main(args):
    script = args.pop("script")
    if not script:
        return {"params": args}
    return {"params": args, **script[0], "state": {"script": script[1:]}}
"""
FOREVER = "def main(args):\n    return {'action': 'echo'}\n"
COMPOSITION = """
const composer = require('openwhisk-composer')
module.exports = composer.let({ rounds: 3 },
  composer.while(() => rounds-- > 0, 'double'),
  composer.if(({ n }) => n > 10, composer.action('label', { action: ({ n }) => ({ big: n }) })),
  composer.try(composer.seq(composer.async('echo'), 'absent'), ({ error }) => ({ caught: error })))
"""
CLIENT = """
const openwhisk = require('openwhisk')
async function main() {
  const { actions, activations, triggers } = openwhisk()
  const record = await actions.invoke({ name: 'double', params: { n: 2 }, blocking: true })
  const refusal = await actions.invoke('/guest/absent').catch((error) => error.statusCode)
  let advice
  try { actions.create } catch (error) { advice = error.message }
  const { result } = await activations.result(record.activationId)
  return { result, refusal, advice, fired: await triggers.invoke({ name: 'loose' }) }
}
"""


@pytest.fixture(scope="module", autouse=True)
def _actions(node):
    node.deploy("echo", ECHO)
    node.deploy("double", "def main(args):\n    return {'n': args['n'] * 2}\n")
    node.deploy("scripted", SCRIPTED, annotations=pairs(conductor=True))


def conduct(node, *script, **payload):
    return node.invoke("scripted", {"script": script, **payload}).json


def test_a_conductor_alternates_with_its_components_under_one_record(node):
    record = conduct(node, {"action": "double"}, {"action": "/guest/double"}, n=3)
    assert record["response"]["result"] == {"n": 12}
    assert [annotation(record, key) for key in ("conductor", "kind")] == [True, "sequence"]
    steps = [node.record(each) for each in record["logs"]]
    assert [step["name"] for step in steps] == ["scripted", "double"] * 2 + ["scripted"]
    assert {step["cause"] for step in steps} == {record["activationId"]}
    assert {annotation(step, "causedBy") for step in steps} == {"sequence"}


def test_values_that_are_not_objects_are_boxed(node):
    assert conduct(node, {"action": "echo", "params": 7})["response"]["result"] == {"value": 7}


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"action": "absent"}, "Failed to resolve"),
        ({"action": 5}, "Failed to parse"),
        ({"action": "/team/secret"}, "Failed to resolve"),
        ({"action": "double"}, "KeyError"),
    ],
)
def test_a_components_failure_goes_back_to_the_conductor(node, step, cause):
    record = conduct(node, step)
    assert cause in str(record["response"]["result"]["error"])
    assert node.record(record["logs"][-1])["name"] == "scripted"


def test_a_conductor_that_never_ends_is_stopped(node):
    node.deploy("forever", FOREVER, annotations=pairs(conductor=True))
    record = node.invoke("forever").expect(502).json
    assert "too many actions" in error_of(record)[1]
    assert len(record["logs"]) == 101 + 50
    node.deploy("forever", FOREVER.replace("echo", "forever"))
    assert "too many actions" in error_of(node.invoke("forever").expect(502).json)[1]


def test_a_conductor_is_a_step_of_a_sequence(node):
    node.sequence("around", "scripted", "double").expect(200)
    assert node.result("around", {"script": [{"action": "double"}], "n": 1}) == {"n": 4}


def test_a_composition_deploys_and_runs_unchanged(node, tmp_path):
    modules = ROOT / "build/npm/node_modules"
    env = {"PATH": os.environ["PATH"], "NODE_PATH": str(modules), "HOME": str(tmp_path)}

    def run(tool, *arguments):
        command = [modules / ".bin" / tool, *arguments]
        subprocess.run(command, env=env, cwd=tmp_path, check=True, timeout=60)

    (tmp_path / "flow.js").write_text(COMPOSITION)
    run("compose", "flow.js", "--file")
    run("deploy", "flow", "flow.json", "--apihost", node.url, "--auth", node.key)
    assert "Failed to resolve" in node.result("flow", {"n": 2})["caught"]

    def echoed():
        records = node.get("activations?name=echo&docs=true").json
        return [record["response"]["result"] for record in records]

    eventually(lambda: {"big": 16} in echoed())


def test_node_actions_have_a_small_openwhisk_client(node):
    node.write("triggers/loose").expect(200)
    action = {"exec": {"kind": "nodejs:default", "code": CLIENT}}
    node.put("client", action | {"annotations": pairs(provide_api_key=True)}).expect(200)
    result = node.result("client")
    assert "put the npm package in the zip" in result.pop("advice")
    assert result == {"result": {"n": 4}, "refusal": 404, "fired": ""}
