"""Transactions over part of a function, a function and a workflow, on two nodes."""

import contextlib
import threading

import pytest
from support import at_once, error_of, eventually, pairs
from support.cluster import Cluster, local_storage_url
from support.storage import Wire
from support.workflow import SCRIPTED, put_workflow

from manx_tools.redis_server import connect

OK = b"+OK\r\n"
# It loses updates unless it is atomic.
ADD = "n = int(store.get('n') or 0); time.sleep(0.001); store.set('n', n + 1)"
PARTLY = """
import os, time
import manx, redis
plain = redis.Redis.from_url(os.environ["REDIS_URL"])
def main(args):
    plain.incr("outside")
    manx.transaction(plain, lambda store: exec(args["do"], globals() | {"store": store}))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), "ab") as started:
        node = started["a"]
        node.deploy("partly", PARTLY, annotations=pairs(node="*"))
        node.deploy("whole", SCRIPTED, annotations=pairs(node="*", transaction=True))
        for name in ("first", "second"):
            node.deploy(name, SCRIPTED, annotations=pairs(node="b"))
        put_workflow(node, "flow", ["first", "second"], node="*", transaction=True, speculate=True)
        put_workflow(node, "outer", ["flow"], node="*")
        for each in started:
            each.storage = local_storage_url(each)
        yield started


@pytest.fixture
def store(cluster):
    with connect(cluster["a"].storage) as client:
        client.delete("n", "outside", "list")
        yield client


@pytest.mark.parametrize(
    ("action", "payload"),
    [
        ("partly", {"do": ADD}),
        ("whole", {"whole": ADD}),
        ("whole", {"whole": "manx.invoke('first', args)", "first": ADD}),
        (
            "outer",
            {
                "first": "result = args | {'n': int(store.get('n') or 0)}",
                "second": "store.set('n', args['n'] + 1)",
            },
        ),
    ],
    ids=["part", "function", "callee", "workflow"],
)
def test_no_update_is_lost(cluster, store, action, payload):
    at_once(lambda number: cluster["ab"[number % 2]].result(action, payload), range(40), threads=6)
    assert store.mget("n", "outside") == [b"40", b"40" if action == "partly" else None]


@pytest.mark.parametrize(
    ("action", "payload", "cause"),
    [
        ("partly", {"do": "store.set('n', 1); 1 / 0"}, "ZeroDivisionError"),
        ("whole", {"whole": "store.set('n', 1); result = {'error': 'no'}"}, "no"),
        ("whole", {"whole": "store.set('n', 1); os._exit(1)"}, "exit"),
        ("flow", {"first": "store.set('n', 1)", "second": "1 / 0"}, "ZeroDivisionError"),
        ("whole", {"whole": "store.set('n', 1); store.lpop('list')"}, "LPOP cannot be part of"),
        (
            "whole",
            {"whole": "store.set('n', 1)\ntry: store.eval('return 1', 0)\nexcept Exception: pass"},
            "wrote nothing, as this EVAL cannot be part of a transaction",
        ),
        (
            "partly",
            {"do": "store.set('n', 1); store.connection.disconnect(); store.set('n', 2)"},
            "connection to storage was lost",
        ),
    ],
)
def test_one_that_fails_writes_nothing(cluster, store, action, payload, cause):
    assert cause in str(error_of(cluster["a"].invoke(action, payload).expect(502).json)[1])
    assert store.get("n") is None


def test_writes_are_seen_inside_and_not_outside_until_the_commit(cluster, store):
    with Wire(cluster["b"].storage, 3) as wire:
        replies = wire.pipeline(("MANX.BEGIN",), ("SET", "n", 4), ("INCR", "n"), ("GET", "list"))
        assert (replies, store.get("n")) == ([OK, OK, b":5\r\n", b"_\r\n"], None)
        assert wire.ask("MANX.BEGIN").startswith(b"-ERR a transaction is open")
        assert (wire.ask("MANX.COMMIT"), store.get("n")) == (OK, b"5")
        assert wire.ask("MANX.COMMIT").startswith(b"-ERR no transaction")
        assert wire.pipeline(("MANX.BEGIN",), ("DEL", "n"), ("MANX.ABORT",))[2] == OK
        wire.pipeline(("MANX.BEGIN",), ("DEL", "n"))
    assert store.get("n") == b"5"


def test_a_write_on_another_node_ends_a_reader_before_its_commit(cluster, store):
    store.set("n", 1)
    with Wire(cluster["b"].storage) as wire:

        def is_told():
            wire.pipeline(("GET", "n"), ("MANX.BEGIN",), ("GET", "n"))
            store.incr("n")
            early, late = wire.pipeline(("GET", "list"), ("MANX.COMMIT",))
            assert late.startswith(b"-CONFLICT")
            wire.pipeline(("MANX.BEGIN",), ("MANX.ABORT",))
            return early.startswith(b"-CONFLICT")

        eventually(is_told)


@pytest.mark.parametrize("writer", "ab")
def test_priority_lets_a_slow_one_past_a_stream_of_writes(cluster, store, writer):
    done = threading.Event()

    def hammer():
        with connect(cluster[writer].storage) as client:
            while not done.is_set():
                client.incr("n")

    with contextlib.ExitStack() as stack:
        thread = threading.Thread(target=hammer)
        thread.start()
        stack.callback(thread.join)
        stack.callback(done.set)
        before = cluster["a"].metric("manx_transaction_retries_total")
        cluster["a"].result("whole", {"whole": ADD.replace("0.001", "0.1")})
    assert 1 <= cluster["a"].metric("manx_transaction_retries_total") - before <= 5


def test_they_work_on_one_node_with_no_cache(start_node):
    node = start_node("storage.cache = false")
    node.deploy("whole", SCRIPTED, annotations=pairs(transaction=True))
    at_once(lambda _: node.result("whole", {"whole": ADD}), range(20), threads=3)
    assert node.result("whole", {"whole": "result = [store.get('n')]"}) == ["20"]
