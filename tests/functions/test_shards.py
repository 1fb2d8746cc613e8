"""A node of several shards behaves as one. `pytest --shards 4` runs every other test on one too."""

import http.client
import json
import os
import time

import pytest
from support import ECHO, GATED, at_once, eventually

from manx_tools.bench.load import Load
from manx_tools.node import basic, result_path

SHARDS = "server.threads = 4\n"
# Enough that their homes cannot all be one shard.
NAMES = [f"action{number}" for number in range(6)]
COUNTER = """
    import os
    IMPORT, calls = os.urandom(8).hex(), 0
    def main(args):
        global calls
        calls += 1
        return {"import": IMPORT, "calls": calls, "handler": int(os.environ["MANX_HANDLER"])}
"""


def shard_of(result):
    return result["handler"] % 64


def test_calls_that_do_not_overlap_keep_their_globals_wherever_they_arrive(start_node):
    node = start_node(SHARDS)
    for name in NAMES:
        node.deploy(name, COUNTER)
    assert len({shard_of(node.result(name)) for name in NAMES}) > 1
    # Each of these connections goes to the next shard, and the last moves to the action's home.
    assert [node.result("action0")["calls"] for _ in range(8)] == list(range(2, 10))
    connection = http.client.HTTPConnection("127.0.0.1", node.port)
    for name in NAMES[1:]:
        for expected in range(2, 60):
            connection.request("POST", result_path(name), "{}", {"Authorization": basic(node.key)})
            assert json.load(connection.getresponse())["calls"] == expected
    assert node.metric("manx_handlers") == len(NAMES)


@pytest.mark.alone
def test_a_flooded_action_spills_to_every_shard_with_one_import_and_then_goes_home(start_node):
    node = start_node(SHARDS + "functions.spare_handler_seconds = 1")
    node.deploy("count", COUNTER)
    first = node.result("count")

    def during_flood():
        Load.on(node, "count").run(32, 1)
        results = [node.result("count") for _ in range(4)]
        return len({shard_of(it) for it in results}) == 4 and results

    assert {it["import"] for it in eventually(during_flood)} == {first["import"]}
    eventually(lambda: {shard_of(node.result("count")) for _ in range(4)} == {shard_of(first)})
    eventually(lambda: node.metric("manx_handlers") == 1)
    counted = node.metric("manx_invocations_total", action="count")
    assert node.get("activations?count=true").json == {"activations": counted}


@pytest.mark.alone
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_every_core_goes_to_whichever_shard_has_work(start_node):
    node = start_node(SHARDS + "dispatch.cores = 2")
    spin = """
        import time
        def main(args):
            start = time.time()
            while time.time() < start + 0.15:
                pass
            return [start, time.time()]
    """
    for name in NAMES:
        node.deploy(name, spin)
        spans = at_once(lambda _, name=name: node.result(name), range(4))
        assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == 2


def test_the_limit_on_handlers_is_the_nodes_and_no_shard_is_starved_by_it(start_node, tmp_path):
    node = start_node(SHARDS + "functions.max_handlers = 2")
    gate = {"started": str(tmp_path / "started"), "gate": str(tmp_path / "gate")}
    for name in NAMES:
        node.deploy(name, GATED)
    started = tmp_path / "started"
    started.touch()
    started.chmod(0o666)
    ids = [node.invoke_later(name, gate) for name in NAMES]
    eventually(lambda: started.read_text() == "xx")
    time.sleep(0.3)
    assert started.read_text() == "xx"
    (tmp_path / "gate").touch()
    assert all(node.record(it)["response"]["success"] for it in ids)


def test_records_keep_the_order_of_their_ends_across_shards(start_node):
    node = start_node(SHARDS + "records.batch_ms = 2000")
    for name in NAMES:
        node.deploy(name, ECHO)
    first, *later = (node.invoke(name).json["activationId"] for name in NAMES * 3)
    tail = node.request("GET", f"/manx/v1/activations?after={first}").json
    assert [record["activationId"] for record in tail] == later
