"""A value of one of Manx's annotations is understood or refused."""

import contextlib
import sqlite3

import pytest
from support import ECHO, annotation, manx, pairs

EXEC = {"kind": "python:3", "code": ECHO}
FLAGS = [
    "transaction",
    "resume",
    "speculate",
    "non-speculative",
    "pure-function",
    "native-workflow",
]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((flag, "yes") for flag in FLAGS),
        *(("transaction", value) for value in (1, None, "", ["true"])),
        ("node", 5),
        ("workflow-definition", False),
    ],
)
def test_a_value_that_is_not_understood_is_refused(node, key, value):
    reply = node.put("bad", {"exec": EXEC, "annotations": [{"key": key, "value": value}]})
    assert f"The annotation {key} must be " in reply.expect(400).json["error"]
    assert node.get("actions/bad").status == 404


@pytest.mark.parametrize(("value", "is_pure"), [("true", True), ("True", True), ("false", False)])
def test_a_flag_may_be_quoted_and_other_keys_may_have_any_value(node, value, is_pure):
    code = "import os\ndef main(args):\n    return [os.urandom(8).hex()]\n"
    node.deploy("quoted", code, annotations=pairs(pure_function=value, transactions="yes"))
    assert (node.result("quoted") == node.result("quoted")) == is_pure


def test_a_promise_is_refused_where_nothing_would_keep_it(node, tmp_path):
    for path in ("packages/shop", "triggers/paid"):
        reply = node.write(path, {"annotations": pairs(transaction=True)})
        assert "set it on each action" in reply.expect(400).json["error"]
        node.write(path, {"annotations": pairs(node=5)}).expect(200)
    for value, words in (("yes", "must be true or false"), ("true", "needs a node")):
        flags = ("--listen", "127.0.0.1:0", "-a", "transaction", value)
        done = manx("proxy", *flags, check=False, timeout=10, env={"TMPDIR": str(tmp_path)})
        assert (done.returncode, words in done.stderr) == (1, True)


def test_a_sequence_cannot_promise_fresh_handlers(node):
    node.deploy("step", ECHO)
    body = {"exec": {"kind": "sequence", "components": ["step"]}}
    reply = node.put("chain", body | {"annotations": pairs(isolation="fresh")})
    assert "set it on each action" in reply.expect(400).json["error"]


@pytest.mark.parametrize(("value", "has_key"), [("True", True), ("False", False), ("false", False)])
def test_a_quoted_false_gives_a_function_no_key(node, value, has_key):
    code = "import os\ndef main(args):\n    return ['__OW_API_KEY' in os.environ]"
    node.deploy("keyed", code, annotations=pairs(provide_api_key=value))
    assert node.result("keyed") == [has_key]


def test_a_stored_value_still_opens_and_the_next_update_must_mend_it(start_node):
    node = start_node()
    node.deploy("old", ECHO, annotations=pairs(placeholder="yes"))
    node.stop()
    with contextlib.closing(sqlite3.connect(node.data_dir / "entities.db")) as database, database:
        renamed = "replace(value, 'placeholder', 'transaction')"
        database.execute(f"UPDATE entities SET value = CAST({renamed} AS BLOB)")
    node.start()
    assert annotation(node.get("actions/old").json, "transaction") == "yes"
    assert node.result("old", {"a": 1}) == {"a": 1}
    assert "transaction must be true or false" in node.log.read_text()
    assert node.put("old", {"exec": EXEC}).status == 400
    node.cli("action", "update", "old", "-a", "transaction", "false")
