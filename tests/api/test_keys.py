"""Creating, rotating and revoking keys."""

import json

import pytest
from support import eventually, manx, pairs

from manx_tools.node import OWN, result_path

TELL_KEY = "import os\ndef main(args):\n    return [os.environ['__OW_API_KEY']]\n"


@pytest.fixture
def node(start_node):
    return start_node()


def works(node, key):
    return node.request("GET", f"{OWN}/actions", key=key).status == 200


def is_on_disk(node, key):
    secret = key.split(":")[1].encode()
    return any(secret in file.read_bytes() for file in node.data_dir.iterdir() if file.is_file())


def key_command(node, key, *arguments, check=True):
    return manx("key", *arguments, "--apihost", node.url, "--auth", key, check=check)


def test_a_created_key_is_stored_hashed_and_works_until_it_is_revoked(node):
    keys = [node.cli("key", "create").stdout.strip(), node.new_namespace("team")]
    node.crash()
    node.start()
    assert [(works(node, key), is_on_disk(node, key)) for key in keys] == [(True, False)] * 2
    listing = node.cli("key", "list").stdout
    assert [part in listing for part in keys[0].split(":")] == [True, False]
    node.cli("key", "revoke", keys[0])
    assert not works(node, keys[0])


def test_rotating_the_first_key_updates_the_folder_and_the_functions(node):
    node.deploy("tell", TELL_KEY, annotations=pairs(provide_api_key=True))
    old = node.key
    assert node.result("tell") == [old]
    node.key = node.cli("key", "rotate").stdout.strip()
    assert not works(node, old)
    assert (node.data_dir / "auth").read_text().strip() == node.key
    assert node.result("tell") == [node.key]


def test_an_old_key_lasts_for_its_grace(node):
    old = node.new_namespace("team")
    new = key_command(node, old, "rotate", "--grace", 2).stdout.strip()
    assert works(node, old)
    eventually(lambda: not works(node, old))
    assert len(json.loads(key_command(node, new, "list", "--json").stdout)) == 1


def test_functions_of_other_namespaces_get_a_key_of_their_own(node):
    key = node.new_namespace("team")
    action = {"exec": {"kind": "python:3", "code": TELL_KEY}}
    node.write("actions/tell", action | {"annotations": pairs(provide_api_key=True)}, key)

    def given():
        return node.request("POST", result_path("tell"), key=key).json[0]

    first = given()
    assert node.request("GET", "/api/v1/namespaces", key=first).json == ["team"]
    assert not is_on_disk(node, key)
    key_command(node, key, "revoke", first)
    assert (works(node, first), works(node, given())) == (False, True)


def test_nobody_is_locked_out_or_let_in(node):
    key = node.new_namespace("team")
    assert "Rotate it instead" in node.cli("key", "revoke", node.key, check=False).stderr
    assert "Rotate it instead" in key_command(node, key, "revoke", key, check=False).stderr
    assert "not authorized" in key_command(node, key, "create", "-n", "guest", check=False).stderr
    assert "no key with that id" in node.cli("key", "revoke", key, check=False).stderr
    replacement = node.cli("key", "rotate", key, "-n", "team").stdout.strip()
    assert (works(node, key), works(node, replacement)) == (False, True)
