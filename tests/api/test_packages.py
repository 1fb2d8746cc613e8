"""Packages, bindings, and sharing them between namespaces."""

import json

import pytest
from support import ECHO, annotation, pairs

from manx_tools.node import OWN

CODE = {"exec": {"kind": "python:3", "code": ECHO}}
WHO = """
import os
seen = []
def main(args):
    seen.append(args)
    return {"namespace": os.environ["__OW_NAMESPACE"], "calls": len(seen), **args}
"""


def binding(name, namespace="_", **parameters):
    return {"binding": {"namespace": namespace, "name": name}, "parameters": pairs(**parameters)}


@pytest.fixture(scope="module")
def team(node):
    return node.new_namespace("team")


def test_parameters_come_from_the_package_the_binding_the_action_and_the_call(node):
    node.write("packages/layers", {"parameters": pairs(a="p", b="p", c="p", d="p")}).expect(200)
    node.deploy("layers/echo", ECHO, parameters=pairs(c="action", d="action"))
    node.write("packages/alias", binding("layers", b="binding", c="binding")).expect(200)
    record = node.invoke("alias/echo", {"d": "call"}).json
    assert record["response"]["result"] == {"a": "p", "b": "binding", "c": "action", "d": "call"}
    assert (record["name"], annotation(record, "path")) == ("echo", "guest/layers/echo")
    assert annotation(record, "binding") == "guest/alias"

    node.write("packages/layers", {"parameters": pairs(a="new")}).expect(200)
    assert node.result("layers/echo") == {"a": "new", "c": "action", "d": "action"}
    assert node.result("alias/echo")["a"] == "new"
    assert [each["name"] for each in node.get("packages/alias").json["actions"]] == ["echo"]
    assert len(node.get("activations?name=layers/echo").json) == 1


def test_a_package_is_listed_counted_and_paged(node):
    node.write("packages/many").expect(200)
    for number in range(5):
        node.deploy(f"many/a{number}", ECHO)
    page = node.get("actions/many/?skip=1&limit=2").json
    assert [(each["namespace"], each["name"]) for each in page] == [
        ("guest/many", "a3"),
        ("guest/many", "a2"),
    ]
    assert node.get("actions/many/?count=true").json == {"actions": 5}
    assert node.get("actions/absent/").status == 404
    assert node.get("packages?limit=201").status == 400


def test_a_package_with_actions_is_deleted_only_by_force(node):
    node.write("packages/full").expect(200)
    node.deploy("full/echo", ECHO)
    node.write("packages/dangling", binding("full")).expect(200)
    assert node.result("dangling/echo") == {}
    assert "contains 1 entity" in node.delete("packages/full").expect(409).json["error"]
    node.delete("packages/full?force=true").expect(200)
    assert [node.invoke(f"{name}/echo").status for name in ("full", "dangling")] == [404, 404]
    node.delete("packages/dangling").expect(200)


def test_what_a_package_cannot_be(node):
    node.write("packages/real").expect(200)
    node.write("packages/bound", binding("real")).expect(200)
    node.deploy("plain", ECHO)
    for path, body, status in [
        ("packages/default", {}, 400),
        ("packages/twice", binding("bound"), 400),
        ("packages/real", binding("layers"), 409),
        ("packages/plain", {}, 409),
        ("triggers/real", {}, 409),
        ("actions/real", CODE, 409),
        ("actions/bound/echo", CODE, 400),
        ("actions/absent/echo", CODE, 404),
    ]:
        assert node.write(path, body).status == status, path


def test_a_shared_action_runs_in_the_callers_namespace_and_processes(node, team):
    def as_team(method, path, body=None):
        return node.request(method, f"/api/v1/namespaces/{path}", body, team)

    node.write("packages/shared", {"publish": True}).expect(200)
    node.deploy("shared/who", WHO)
    assert node.result("shared/who") == {"namespace": "guest", "calls": 1}
    record = as_team("POST", "guest/actions/shared/who?blocking=true").expect(200).json
    assert record["response"]["result"] == {"namespace": "team", "calls": 1}
    assert node.get(f"activations/{record['activationId']}").status == 404
    assert [each["name"] for each in as_team("GET", "guest/packages").json] == ["shared"]
    assert [each["name"] for each in as_team("GET", "_/packages?public=true").json] == ["shared"]
    assert as_team("DELETE", "guest/actions/shared/who").status == 403

    node.write("packages/mine", binding("shared", "guest", city="Oslo"), team).expect(200)
    chain = {"exec": {"kind": "sequence", "components": ["/_/mine/who", "/guest/shared/who"]}}
    node.write("actions/chain", chain, team).expect(200)
    assert as_team("POST", "_/actions/chain?blocking=true&result=true").json["city"] == "Oslo"

    node.write("packages/shared", {"publish": False}).expect(200)
    for path in ("guest/actions/shared/who", "_/actions/mine/who"):
        assert as_team("POST", f"{path}?blocking=true").status == 403
    assert as_team("POST", "_/actions/chain?blocking=true").status == 502


def test_everything_survives_a_crash(start_node):
    node = start_node()
    node.write("packages/kept", {"parameters": pairs(a=1)}).expect(200)
    node.write("packages/alias", binding("kept", b=2)).expect(200)
    node.deploy("kept/echo", ECHO)
    node.write("triggers/event", {"parameters": pairs(c=3)}).expect(200)
    node.write("rules/wire", {"trigger": "event", "action": "alias/echo"}).expect(200)
    node.crash()
    node.start()
    fired = node.record(node.request("POST", f"{OWN}/triggers/event").json["activationId"])
    invoked = node.record(json.loads(fired["logs"][0])["activationId"])
    assert invoked["response"]["result"] == {"a": 1, "b": 2, "c": 3}


def test_package_commands(node, tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    node.cli("package", "create", "kit", "--shared", "yes", "-p", "a", 1)
    node.cli("action", "create", "kit/echo", tmp_path / "echo.py")
    node.cli("package", "bind", "/guest/kit", "my kit", "-p", "b", 2)
    node.cli("package", "update", "kit", "-a", "note", "kept")
    assert json.loads(node.cli("action", "invoke", "my kit/echo", "-r").stdout) == {"a": 1, "b": 2}
    listed = node.cli("package", "list", "-l", 1).stdout
    assert listed.split() == ["packages", "/guest/kit", "0.0.2", "shared"]
    assert "/guest/kit/echo" in node.cli("action", "list", "kit").stdout
    assert annotation(json.loads(node.cli("package", "get", "kit", "--json").stdout), "note")
    assert "not empty" in node.cli("package", "delete", "kit", check=False).stderr
    node.cli("package", "delete", "kit", "--force")
