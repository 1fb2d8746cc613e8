"""A transaction commits once, wherever in a workflow that resumes the node is killed."""

import json
import threading

import pytest
from support import error_of, eventually, pairs
from support.storage import backed_by, storage_url
from support.workflow import SCRIPTED, put_workflow

from manx_tools.redis_server import RedisServer, connect

PAY = "result = args | {'paid': store.incr('paid'), 'receipt': os.urandom(8).hex()}"
# Nothing is stored unless something waits for it.
LAZY = "records.batch_ms = 60000\n"
REGISTRY = 15


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis") as started:
        yield started


def deployed(node, layout):
    """`layout` says what is annotated `transaction`: the workflow, its last stage or neither."""
    node.deploy("first", SCRIPTED)
    node.deploy("pay", SCRIPTED, annotations=pairs(transaction=layout == "stage"))
    put_workflow(node, "flow", ["first", "pay"], resume=True, transaction=layout == "whole")
    return node


def crash_after_commit(node, server):
    """Kills the node when Redis has the commit, and the node has not stored its result."""
    # The first stage answers differently each time that it runs.
    payload = {"first": "result = args | {'order': os.urandom(8).hex()}", "pay": PAY}
    started = node.invoke_later("flow", payload)
    eventually(lambda: server.client().get("paid"))
    node.crash()
    return started


@pytest.mark.parametrize("layout", ["whole", "stage", "neither"])
def test_what_a_caller_has_been_answered_is_not_run_again(start_node, layout):
    node = deployed(start_node(), layout)
    answer = node.invoke("flow", {"first": "time.sleep(0.3)", "pay": PAY}).expect(200).json
    node.crash()
    node.start()
    assert node.record(answer["activationId"])["response"] == answer["response"]
    assert connect(storage_url(node)).get("paid") == b"1"


@pytest.mark.parametrize("layout", ["whole", "stage"])
def test_a_restart_gives_the_committed_result(start_node, server, layout):
    node = deployed(start_node(LAZY + backed_by(server.url())), layout)
    registry = server.client(REGISTRY)
    started = crash_after_commit(node, server)
    committed = [json.loads(value)["result"] for value in registry.hvals("manx:commits")]
    node.start()
    result = node.record(started)["response"]["result"]
    assert (server.client().get("paid"), [result]) == (b"1", committed)
    eventually(lambda: registry.keys() == [])


def test_one_that_had_not_committed_runs_again(start_node, server, tmp_path):
    node = deployed(start_node(backed_by(server.url())), "whole")
    mark = str(tmp_path / "mark")
    stall = f"\nif not os.path.exists({mark!r}): open({mark!r}, 'w').close(); time.sleep(60)"
    started = node.invoke_later("flow", {"pay": PAY + stall})
    eventually((tmp_path / "mark").exists)
    node.crash()
    node.start()
    assert node.record(started)["response"]["result"]["paid"] == 1


def test_it_waits_for_a_redis_that_is_late_to_answer(start_node, server):
    node = deployed(start_node(LAZY + backed_by(server.url(), "timeout_ms = 200")), "whole")
    started = crash_after_commit(node, server)
    server.pause()
    threading.Timer(1, server.resume).start()
    node.start()
    assert node.record(started)["response"]["result"]["paid"] == 1


def test_records_that_a_crash_left_are_deleted(start_node, server):
    node = deployed(start_node(backed_by(server.url())), "whole")
    registry = server.client(REGISTRY)
    node.result("flow", {"pay": PAY})
    node.crash()
    assert registry.hlen("manx:commits") == 1
    node.start()
    node.result("flow", {"pay": PAY})
    eventually(lambda: registry.keys() == [])
    assert server.client().keys() == [b"paid"]


def test_it_cannot_start_a_call_that_a_crash_would_lose(start_node):
    node = deployed(start_node(), "whole")
    record = node.invoke("flow", {"pay": "manx.start('first')"}).expect(502).json
    assert "could not undo this" in error_of(record)[1]


def test_a_caller_is_told_when_a_stop_leaves_it_to_go_on(start_node, tmp_path):
    node = deployed(start_node("server.drain_seconds = 0"), "whole")
    mark, replies = str(tmp_path / "mark"), []
    stall = f"if not os.path.exists({mark!r}): open({mark!r}, 'w').close(); time.sleep(60)"
    payload = {"first": stall, "pay": PAY}
    caller = threading.Thread(target=lambda: replies.append(node.invoke("flow", payload)))
    caller.start()
    eventually((tmp_path / "mark").exists)
    node.stop()
    caller.join()
    node.start()
    record = node.record(replies[0].expect(202).json["activationId"])
    assert record["response"]["result"]["paid"] == 1
