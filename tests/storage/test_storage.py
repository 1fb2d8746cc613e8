"""The storage service in front of the operator's Redis, while that Redis is well."""

import pytest
import redis
from support import TestNode, at_once, eventually, manx
from support.storage import TELL_URL, Wire, await_blocked, backed_by, encode, storage_url

from manx_tools.redis_server import RedisServer, connect

pytestmark = pytest.mark.alone

DATABASE = 3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as started:
        yield started


@pytest.fixture(scope="module")
def node(tmp_path_factory, server):
    # Reads join those in flight, and none is taken from the combiner by the cache.
    config = backed_by(server.url(DATABASE), "cache = true\ncache_mib = 0")
    with TestNode(tmp_path_factory.mktemp("node"), config) as started:
        yield started


@pytest.fixture(scope="module")
def url(node):
    return storage_url(node)


@pytest.fixture(autouse=True)
def operator(server):
    with server.client(DATABASE) as client:
        client.flushall()
        yield client


def test_functions_share_plain_keys_with_outside_writers(node, operator):
    code = """
        import os, redis
        def main(args):
            store = redis.Redis.from_url(os.environ["REDIS_URL"], protocol=args["protocol"])
            def add(pipe):
                total = int(pipe.get("total"))
                pipe.multi()
                pipe.set("total", total + 1)
            store.transaction(add, "total")
            with store.lock("lock", sleep=0.001):
                store.set("locked", int(store.get("locked") or 0) + 1)
    """
    node.deploy("count", code)
    operator.set("total", 100)
    at_once(lambda n: node.result("count", {"protocol": 2 + n % 2}), range(24), threads=6)
    assert operator.mget("total", "locked") == [b"124", b"24"]
    assert list(operator.info("keyspace")) == [f"db{DATABASE}"]


def test_a_redis_url_that_the_user_has_set_wins(node, start_node):
    own = [{"key": "REDIS_URL", "value": "redis://mine", "init": True}]
    node.deploy("own", TELL_URL, parameters=own)
    assert node.result("own") == {"url": "redis://mine"}
    configured = start_node('[functions.env]\nREDIS_URL = "redis://ours"')
    assert storage_url(configured) == "redis://ours"


def test_reads_in_flight_combine_and_the_rest_merge(node, url, server, operator):
    operator.mset({"hot": "h", "a": "1", "b": "2"})
    wires = [Wire(url) for _ in range(20)]
    wires[0].ask("PING")
    operator.config_resetstat()
    before = node.metric("manx_storage_reads_total")
    server.pause()
    try:
        for wire in wires:
            wire.send(["GET", "hot"])
        eventually(lambda: node.metric("manx_storage_reads_total") == before + len(wires))
    finally:
        server.resume()
    assert {wire.reply() for wire in wires} == {b"$1\r\nh\r\n"}
    assert operator.info("stats")["keyspace_hits"] == 1
    assert node.metric("manx_storage_reads_combined_total") >= len(wires) - 1

    wires[0].pipeline(["GET", "a"], ["GET", "b"], ["SET", "x", 1], ["SET", "y", 2])
    calls = {name: row["calls"] for name, row in operator.info("commandstats").items()}
    assert [calls.get(f"cmdstat_{name}") for name in ("get", "mget", "mset")] == [1, 1, 1]


def test_connecting_and_simple_commands_need_no_connection_of_their_own(start_node, server):
    node = start_node(backed_by(server.url()))
    url = storage_url(node)
    with connect(url, client_name="me") as store:
        assert store.ping()
        assert store.info()["redis_version"]
        assert [store.incr("n"), store.set("k", 1, ex=9), store.get("k")] == [1, True, b"1"]
        assert node.metric("manx_storage_dedicated_connections") == 0
        assert store.client_info()["name"] == "me"


def test_no_read_is_older_than_an_acknowledged_write(url):
    acknowledged, rounds = [0], 600
    writes = [["SET", "k"], ["EVAL", "redis.call('SET', 'k', ARGV[1])", 0], ["GETSET", "k"]]

    def work(role):
        with Wire(url) as wire:
            while (floor := acknowledged[0]) < rounds:
                if role == 0:
                    wire.ask(*writes[floor % len(writes)], floor + 1)
                    acknowledged[0] += 1
                else:
                    assert int(wire.ask("GET", "k").split()[1]) >= floor

    connect(url).set("k", 0)
    at_once(work, range(5))


def test_a_refused_merged_write_fails_for_every_writer(url, operator):
    operator.config_set("maxmemory", 1)
    try:
        with Wire(url) as wire:
            replies = wire.pipeline(["SET", "a", 1], ["SET", "b", 2], ["GET", "a"])
    finally:
        operator.config_set("maxmemory", 0)
    assert [reply[:4] for reply in replies] == [b"-OOM", b"-OOM", b"$-1\r"]


def test_keys_expire(url):
    store = connect(url)
    store.set("brief", 1, px=30)
    eventually(lambda: store.get("brief") is None)


def test_an_abandoned_pop_takes_nothing(url, operator):
    with Wire(url) as wire:
        wire.send(["BLPOP", "jobs", 0], ["SELECT", 0], ["SET", "after", 1])
        await_blocked(operator)
    await_blocked(operator, 0)
    store = connect(url)
    store.rpush("jobs", "one")
    assert (store.lpop("jobs"), store.get("after")) == (b"one", None)


def test_what_a_client_sent_before_it_left_still_runs(url, operator):
    with Wire(url) as wire:
        wire.send(*[["INCR", "n"], ["INCRBYFLOAT", "n", 1]] * 500)
        wire.socket.shutdown(1)
        assert wire.file.read().endswith(b"1000\r\n")


def test_a_huge_pipeline_can_be_written_before_any_reply_is_read(url):
    value, count = bytes(2000), 10_000
    with Wire(url) as wire:
        wire.socket.sendall((encode("SET", "k", value) + encode("GET", "k")) * count)
        expected = b"+OK\r\n$2000\r\n%s\r\n" % value * count
        assert wire.file.read(len(expected)) == expected


def test_a_large_value_and_a_long_list_pass(url):
    store, value = connect(url), bytes(range(256)) * (128 << 10)
    store.set("large", value)
    assert store.get("large") == value
    assert store.rpush("long", *range(100_000)) == len(store.lrange("long", 0, -1))


def test_tracking_tells_a_client_of_changes(url, operator):
    with Wire(url, protocol=3) as wire:
        wire.pipeline(["CLIENT", "TRACKING", "ON"], ["GET", "other"])
        wire.ask("GET", "k")
        operator.set("k", 1)
        assert wire.reply() == b">2\r\n$10\r\ninvalidate\r\n*1\r\n$1\r\nk\r\n"


@pytest.mark.parametrize("log_in", [False, True])
@pytest.mark.parametrize(
    "junk",
    [
        pytest.param(b"*1\r\n" * 100_000, id="nested"),
        pytest.param(b"x" * 100_000, id="endless line"),
        pytest.param(b"*1\r\n$" + b"1" * 100, id="endless length"),
        *(b"*x\r\n", b"*99999999999\r\n", b"*1\r\n$-1\r\n", b"*1\r\n$999999999999\r\n"),
        *(b"*1\r\n:1\r\n", b'GET "a\r\n'),
    ],
)
def test_bad_input_gets_an_error_and_ends_only_its_connection(url, junk, log_in):
    with Wire(url, log_in=log_in) as wire:
        wire.socket.sendall(junk)
        assert wire.reply().startswith(b"-ERR Protocol error")
        assert wire.reply() == b""
    assert connect(url).ping()


def test_only_small_requests_are_read_before_auth(url):
    with Wire(url, log_in=False) as wire:
        assert b"at most 4096 bytes" in wire.ask("AUTH", "x" * 5000)


@pytest.mark.full
def test_a_client_that_never_authenticates_is_closed(url):
    with Wire(url, log_in=False) as wire:
        assert wire.reply() == b""


def test_limits_fall_on_the_client_that_passes_them(start_node, server, operator):
    limits = "max_connections = 3\nmax_buffered_mib = 8\nmax_request_mib = 1"
    node = start_node(backed_by(server.url(DATABASE), limits))
    url = storage_url(node)
    operator.set("k", bytes(500_000))
    with Wire(url) as modest, Wire(url) as deaf, Wire(url) as bulky:
        with pytest.raises(redis.ConnectionError, match="max number of clients"):
            connect(url).ping()
        assert b"at most 1048576 bytes" in bulky.ask("SET", "k", bytes(1 << 20))
        deaf.send(*[["GET", "k"]] * 200)
        eventually(lambda: node.metric("manx_storage_clients") == 1)
        assert len(modest.ask("GET", "k")) > 500_000
    assert "max_buffered_mib" in node.log.read_text()


def test_redis_can_be_on_a_unix_socket_with_a_user(start_node, tmp_path):
    with RedisServer(tmp_path / "my redis", "--unixsocket", "socket") as server:
        server.client().execute_command("ACL SETUSER op on >p@ss ~* &* +@all")
        node = start_node(backed_by(f"unix://op:p%40ss@{server.folder}/socket?db=2"))
        assert connect(storage_url(node)).eval("return redis.call('INCR', 'n')", 0) == 1
        assert server.client(2).get("n") == b"1"


@pytest.mark.parametrize("bad", ["rediss://:hunter2@127.0.0.1", "redis://:hunter2@127.0.0.1:x"])
def test_a_bad_url_is_refused_without_showing_its_password(tmp_path, bad):
    (tmp_path / "manx.toml").write_text(backed_by(bad))
    serve = ("serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data")
    for done in (
        manx(*serve, "--redis", bad, check=False),
        manx(*serve, "--config", tmp_path / "manx.toml", check=False),
        manx(*serve, env={"MANX_REDIS": bad}, check=False),
    ):
        assert done.returncode != 0
        assert "Redis" in done.stderr
        assert "hunter2" not in done.stderr
