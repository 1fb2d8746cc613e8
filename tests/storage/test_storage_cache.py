"""The cache, on one node and on several."""

import json
import signal
import time
from contextlib import ExitStack

import pytest
from support import TestNode, eventually, manx
from support.cluster import Cluster, local_storage_url
from support.slow_relay import Relay
from support.storage import TELL_URL, Wire, backed_by, storage_url

from manx_tools.redis_server import RedisServer, connect

WRITES = [
    [("SET", "text", "new")],
    [("APPEND", "text", "!")],
    [("SETRANGE", "text", 0, "N")],
    [("GETDEL", "text")],
    [("MSET", "other", 1, "text", 2)],
    [("UNLINK", "other", "text", "table")],
    [("SET", "other", 1), ("RENAME", "other", "text")],
    [("RENAME", "table", "other")],
    [("SET", "other", 1), ("COPY", "other", "text", "REPLACE")],
    [("SADD", "other", 1), ("SUNIONSTORE", "text", "other")],
    [("RPUSH", "other", 1), ("SORT", "other", "STORE", "table")],
    [("BITOP", "NOT", "text", "text")],
    [("PEXPIREAT", "text", 1)],
    [("HSET", "table", "field", "new", "more", 1)],
    [("HINCRBYFLOAT", "table", "more", 0.5)],
    [("MULTI",), ("SET", "text", "new"), ("HDEL", "table", "field"), ("EXEC",)],
    [("EVAL", "return redis.call('SET', 'te' .. 'xt', 'new')", 0)],
    [("FLUSHDB",)],
]
READS = [
    ("GET", "text"),
    ("HGET", "table", "field"),
    ("HGET", "table", "more"),
    ("HGETALL", "table"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), relayed=True) as started:
        for node in started:
            node.storage = local_storage_url(node)
        yield started


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as started:
        yield started


@pytest.fixture(scope="module")
def node(tmp_path_factory, server):
    budgets = "cache_applications = {'guest/live:' = 0, 'guest/small:' = 1}"
    config = backed_by(server.url(), f"cache = true\n{budgets}")
    with TestNode(tmp_path_factory.mktemp("node"), config) as started:
        started.storage = storage_url(started)
        yield started


def hits(node):
    return node.metric("manx_storage_cache_hits_total")


def cached(node, wire, *reads):
    """Makes the reads until all are hits, and returns their replies."""

    def attempt():
        before, replies = hits(node), [wire.ask(*read) for read in reads]
        return hits(node) >= before + len(reads) and replies

    return eventually(attempt)


@pytest.mark.parametrize("commands", WRITES, ids=lambda commands: commands[-1][0])
def test_a_write_on_one_node_is_seen_at_once_on_all(cluster, commands):
    """Redis's notices are dropped, as they would hide a missing invalidation."""
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(node.storage)) for node in cluster]
        direct = stack.enter_context(Wire(cluster.redis.url()))
        wires[0].pipeline(
            ("DEL", "other", "table"), ("SET", "text", "old"), ("HSET", "table", "field", "old")
        )
        for node, wire in zip(cluster, wires, strict=True):
            cached(node, wire, *READS)
        cluster.relay.drops_notices = True
        wires[1].pipeline(*commands)
        seen = [[wire.ask(*read) for read in READS] for wire in wires]
        cluster.relay.drops_notices = False
        assert seen == [direct.pipeline(*READS)] * 3


def test_a_node_that_joins_or_leaves_empties_no_cache(cluster):
    node, reads = cluster["a"], [("GET", f"kept{number}") for number in range(20)]
    with Wire(node.storage) as wire:
        wire.pipeline(*[("SET", key, 1) for _, key in reads])
        cached(node, wire, *reads)
        newcomer, before = cluster.add("d"), hits(node)
        with Wire(local_storage_url(newcomer)) as other:
            wire.pipeline(*reads)
            assert hits(node) == before + len(reads)
            cluster.relay.drops_notices = True
            other.pipeline(*[("SET", key, 2) for _, key in reads])
            assert set(wire.pipeline(*reads)) == {b"$1\r\n2\r\n"}
            cluster.relay.drops_notices = False
        cluster.nodes.pop("d").stop()
        assert wire.ask("MSET", *[word for _, key in reads for word in (key, 3)]) == b"+OK\r\n"


@pytest.mark.parametrize("late", [("SET", "key", "tardy"), ("SETRANGE", "key", 0, "tardy")])
def test_the_late_write_of_a_node_that_lost_its_lease_is_fenced(tmp_path, late):
    with Cluster(tmp_path, "ab", relayed=True) as cluster, ExitStack() as stack:
        first, second = (stack.enter_context(Wire(local_storage_url(node))) for node in cluster)
        first.ask("SET", "read", "old")
        cached(cluster["a"], first, ("GET", "read"))
        cluster.relay.held, cluster.relay.drops_notices = b"tardy", True
        first.send(late)
        time.sleep(0.2)
        cluster["a"].process.send_signal(signal.SIGSTOP)
        assert second.ask("MSET", "key", "new", "read", "new") == b"+OK\r\n"
        cluster.relay.released.set()
        cluster["a"].process.send_signal(signal.SIGCONT)
        assert first.reply().startswith(b"-ERR storage is unavailable")
        with cluster.redis.client() as operator:
            assert operator.get("key") == b"new"
        reply = eventually(lambda: (it := first.ask("GET", "read")).startswith(b"$") and it)
        assert reply == b"$3\r\nnew\r\n"


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_hit_is_what_redis_would_say_and_does_not_reach_it(node, server, protocol):
    reads = [*READS, ("MGET", "text", "text")]
    with (
        Wire(node.storage, protocol) as wire,
        Wire(server.url(), protocol) as direct,
        server.client() as operator,
    ):
        wire.pipeline(("SET", "text", "\r\n"), ("HSET", "table", "field", ""))
        assert cached(node, wire, *reads) == direct.pipeline(*reads)
        operator.config_resetstat()
        wire.pipeline(*reads)
        assert operator.info("stats")["keyspace_hits"] == 0


def test_a_key_that_is_written_stays_cached(node):
    with Wire(node.storage) as wire:
        wire.ask("SET", "through", 1)
        cached(node, wire, ("GET", "through"))
        wire.ask("INCR", "through")
        time.sleep(0.1)
        before = hits(node)
        assert (wire.ask("GET", "through"), hits(node)) == (b"$1\r\n2\r\n", before + 1)


def test_a_key_expires_on_time_though_redis_has_not_noticed(tmp_path):
    with (
        RedisServer(tmp_path, "--enable-debug-command", "yes") as server,
        TestNode(tmp_path, backed_by(server.url(), "cache = true")) as node,
        Wire(storage_url(node)) as wire,
        server.client() as operator,
    ):
        operator.execute_command("DEBUG", "SET-ACTIVE-EXPIRE", 0)
        wire.ask("SET", "brief", 1, "PX", 1000)
        ends = time.monotonic() + 1.005
        cached(node, wire, ("GET", "brief"))
        time.sleep(ends - time.monotonic())
        assert wire.ask("GET", "brief") == b"$-1\r\n"


@pytest.mark.parametrize("read", [("HGET", "table", "brief"), ("HGETALL", "table")])
def test_a_field_expires_on_time_though_redis_has_not_noticed(tmp_path, read):
    with (
        RedisServer(tmp_path, "--enable-debug-command", "yes") as server,
        Wire(server.url()) as direct,
    ):
        if b"unknown command" in direct.ask("HPTTL"):
            pytest.skip("needs Redis 7.4 or Valkey 9 as redis-server")
        direct.ask("DEBUG", "SET-ACTIVE-EXPIRE", 0)
        with (
            TestNode(tmp_path, backed_by(server.url(), "cache = true")) as node,
            Wire(storage_url(node)) as wire,
        ):
            wire.ask("HSET", "table", "brief", "stale", "lasting", 1)
            wire.ask("HPEXPIRE", "table", 1000, "FIELDS", 1, "brief")
            ends = time.monotonic() + 1.005
            assert b"stale" in cached(node, wire, read)[0]
            time.sleep(max(0, ends - time.monotonic()))
            assert b"stale" not in wire.ask(*read)


def test_by_default_an_outside_write_is_seen_at_once(start_node, server):
    """Redis's notices are dropped, as they can be late."""
    with Relay(server.port) as relay, server.client() as outsider:
        relay.drops_notices = True
        with connect(storage_url(start_node(backed_by(server.url(port=relay.port))))) as client:
            for number in range(100):
                outsider.set("shared", number)
                assert [int(client.get("shared")) for _ in range(3)] == [number] * 3


@pytest.mark.parametrize("setting", ["", "cache = false"])
def test_a_read_joins_none_that_is_older_than_an_outside_write(start_node, server, setting):
    with Relay(server.port) as relay, server.client() as outsider:
        node = start_node(backed_by(server.url(port=relay.port), setting))
        with Wire(url := storage_url(node)) as early, Wire(url) as late:
            early.ask("SET", "raced", "withheld")
            outsider.config_resetstat()
            relay.held = b"withheld"
            early.send(("GET", "raced"))
            eventually(lambda: outsider.info("stats")["keyspace_hits"])
            outsider.set("raced", "new")
            late.send(("GET", "raced"))
            time.sleep(0.05)
            relay.released.set()
            assert (b"withheld" in early.reply(), b"new" in late.reply()) == (True, True)


def test_a_private_redis_is_cached_by_default(start_node):
    node = start_node()
    with Wire(storage_url(node)) as wire:
        wire.ask("SET", "own", 1)
        assert cached(node, wire, ("GET", "own")) == [b"$1\r\n1\r\n"]


@pytest.mark.parametrize("command", [("SET", "outside", 2), ("FLUSHALL",)])
def test_an_outside_write_is_heard_of(node, server, command):
    with Wire(node.storage) as wire, Wire(server.url()) as direct:
        wire.ask("SET", "outside", 1)
        cached(node, wire, ("GET", "outside"))
        direct.ask(*command)
        eventually(lambda: wire.ask("GET", "outside") == direct.ask("GET", "outside"), 1)


def test_nothing_is_served_once_redis_has_been_silent_for_a_second(node, server):
    with Wire(node.storage) as wire:
        wire.ask("SET", "silent", 1)
        cached(node, wire, ("GET", "silent"))
        server.pause()
        time.sleep(1.1)
        before = hits(node)
        wire.send(("GET", "silent"))
        time.sleep(0.1)
        server.resume()
        assert (wire.reply(), hits(node)) == (b"$1\r\n1\r\n", before)


def test_an_application_keeps_to_its_own_budget(node):
    with connect(node.storage) as client:
        client.mset({"live:a": 1} | {f"small:{number}": bytes(50_000) for number in range(100)})
        before = node.metric("manx_storage_cache_bytes"), hits(node)
        for number in range(100):
            client.get(f"small:{number}")
            client.get("live:a")
        assert hits(node) == before[1]
        assert (len(client.get("small:99")), hits(node)) == (50_000, before[1] + 1)
        storage_url(node)
        eventually(lambda: 800_000 < node.metric("manx_storage_cache_bytes") - before[0] < 1 << 20)


def test_it_takes_only_what_functions_leave_of_their_memory(start_node):
    node = start_node()
    node.deploy("tight", TELL_URL + "held = b'x' * (100 << 20)", limits={"memory": 128})
    with connect(node.result("tight")["url"]) as client:

        def size_mib():
            node.result("tight")
            for number in range(40):
                client.set(number, bytes(1 << 20))
                client.get(number)
            return node.metric("manx_storage_cache_bytes") / 2**20

        eventually(lambda: 8 < size_mib() < 28)


@pytest.mark.parametrize(
    ("flags", "persistence"),
    [((), "none"), (("--save", "60 1"), "snapshots"), (("--appendonly", "yes"), "everysec")],
)
def test_doctor_says_what_redis_would_lose(tmp_path, flags, persistence):
    with RedisServer(tmp_path, *flags) as server:
        found = json.loads(manx("doctor", "--json", "--redis", server.url()).stdout)["storage"]
        assert (found["persistence"], "appendfsync always" in found["fix"]) == (persistence, True)
    assert "storage    unknown" in manx("doctor", "--redis", server.url()).stdout


@pytest.mark.parametrize("is_outside", [False, True])
def test_a_keys_absence_is_cached_until_anyone_makes_the_key(node, server, is_outside):
    reads = [("GET", "unborn"), ("HGET", "unborn:table", "field"), ("HGETALL", "unborn:table")]
    with Wire(node.storage) as wire, server.client() as outside:
        wire.ask("DEL", "unborn", "unborn:table")
        absent = cached(node, wire, *reads)
        assert absent == [b"$-1\r\n", b"$-1\r\n", b"*0\r\n"]
        outside.config_resetstat()
        assert [wire.ask(*read) for read in reads] == absent
        assert outside.info("stats")["keyspace_misses"] == 0
        write = outside.execute_command if is_outside else wire.ask
        write("SET", "unborn", 1)
        write("HSET", "unborn:table", "field", 1)
        eventually(
            lambda: all(wire.ask(*read).endswith(b"$1\r\n1\r\n") for read in reads),
            seconds=20 * is_outside,
        )
