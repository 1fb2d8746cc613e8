"""One namespace cannot reach another's keys or messages."""

import pytest
import redis
from support import TestNode, eventually
from support.storage import Wire, backed_by, storage_url

from manx_tools.redis_server import RedisServer, connect

# With sixteen databases, 15 is the registry's and claims start below it.
DATABASES = {"first": 0, "second": 14, "third": 13}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), "--notify-keyspace-events", "KA") as started:
        yield started


@pytest.fixture(scope="module")
def urls(tmp_path_factory, server):
    with TestNode(tmp_path_factory.mktemp("node"), backed_by(server.url())) as node:
        keys = {name: None if name == "first" else node.new_namespace(name) for name in DATABASES}
        found = {name: storage_url(node, key) for name, key in keys.items()}
        for url in found.values():
            connect(url).ping()
        yield found


@pytest.fixture
def stores(urls):
    """Each holds one key, whose value is its namespace's name."""
    found = {name: connect(url) for name, url in urls.items()}
    for name, store in found.items():
        store.flushall()
        store.set("owner", name)
    return found


def test_each_namespace_sees_only_its_own_keys(stores, server):
    stores["second"].set("extra", 1)
    stores["third"].flushall()
    assert [store.get("owner") for store in stores.values()] == [b"first", b"second", None]
    assert [len(list(store.scan_iter())) for store in stores.values()] == [1, 2, 0]
    assert server.client(15).hget("manx:databases", "namespace:0/second") == b"14"


@pytest.mark.parametrize(("name", "other"), [("first", 14), ("second", 0), ("second", 13)])
def test_commands_that_leave_a_database_are_refused_in_scripts_too(urls, stores, name, other):
    commands = [
        *(["SELECT", other], ["SWAPDB", DATABASES[name], other], ["MOVE", "owner", other]),
        *(["COPY", "owner", "copied", "DB", other or 13], ["MIGRATE"], ["MONITOR"], ["SYNC"]),
        *(["ACL", "LIST"], ["CONFIG", "GET", "requirepass"]),
        *(["CLIENT", "LIST"], ["SLOWLOG", "GET"]),
        *(["CLIENT", "TRACKING", "ON", "BCAST"], ["SCRIPT", "DEBUG", "YES"], [b"RESET\0"]),
        ["AUTH", "default", "not-for-functions"],
    ]
    with Wire(urls[name], protocol=3) as wire:
        for command in commands:
            # Every namespace calls its own database 0.
            assert wire.ask(*command).startswith(b"-") or command == ["SELECT", 0], command
        for command in [*commands, ["FLUSHALL"], ["RESET"], ["PUBSUB", "CHANNELS"]]:
            reply = wire.ask("EVAL", "return redis.call(unpack(ARGV))", 0, *command)
            assert reply.startswith(b"-"), command
        replies = wire.pipeline(["MULTI"], ["DEL", "owner"], ["MOVE", "owner", other], ["EXEC"])
        assert replies[-1].startswith(b"-EXECABORT")
    for owner, store in stores.items():
        assert (store.keys(), store.get("owner")) == ([b"owner"], owner.encode())


def test_reset_and_failed_logins_never_lift_a_connection(urls, stores):
    whose = ["EVAL", "return redis.call('GET', 'owner')", 0]
    with Wire(urls["second"]) as wire, Wire(urls["first"]) as first:
        wrong = first.token.partition("-")[0] + "-" + wire.token.partition("-")[2]
        for attempt in (["AUTH", wrong], ["HELLO", 3, "AUTH", "default", ""], ["AUTH", "-"]):
            refusal, owner = wire.pipeline(attempt, whose)
            assert refusal.startswith(b"-WRONGPASS")
            assert b"second" in owner
        assert wire.pipeline(["RESET"], whose)[1].startswith(b"-NOAUTH")
        assert b"second" in wire.pipeline(["AUTH", wire.token], whose)[1]


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("name", ["first", "second"])
def test_info_counts_only_a_namespaces_own_keys(urls, stores, name, protocol):
    stores[name].mset({"a": 1, "b": 2})
    with connect(urls[name], protocol=protocol) as store:
        for sections in [(), ("keyspace",), ("everything",)]:
            info = store.info(*sections)
            assert {key: it["keys"] for key, it in info.items() if key[:2] == "db"} == {"db0": 3}
        assert info["redis_version"]
        assert not {"keyspace_hits", "used_memory", "connected_clients", "cmdstat_set"} & set(info)


@pytest.mark.parametrize("name", ["first", "second"])
@pytest.mark.parametrize(
    "command", ["INFO keyspace", "MEMORY STATS", "MEMORY DOCTOR", "PUBSUB NUMPAT"]
)
def test_the_whole_server_is_described_by_no_other_way(urls, name, command):
    with Wire(urls[name]) as wire:
        replies = [
            wire.ask("EVAL", "return redis.call(unpack(ARGV))", 0, *command.split()),
            wire.pipeline(["MULTI"], command.split(), ["EXEC"])[2],
            *([] if command.startswith("INFO") else [wire.ask(*command.split())]),
        ]
        assert {reply[:1] for reply in replies} == {b"-"}
        assert wire.pipeline(["SET", "own", 1], ["MEMORY", "USAGE", "own"])[1].startswith(b":")


def test_a_namespace_finds_only_its_own_scripts(stores):
    digest = stores["second"].script_load("return 'a secret'")
    assert [store.script_exists(digest) for store in stores.values()] == [[False], [True], [False]]
    assert stores["second"].evalsha(digest.upper(), 0) == b"a secret"
    with pytest.raises(redis.exceptions.NoScriptError):
        stores["third"].evalsha(digest, 0)


def test_subscriptions_and_writes_are_not_seen_from_another_namespace(urls, stores):
    with Wire(urls["first"]) as first, Wire(urls["second"], protocol=3) as second:
        assert first.ask("PSUBSCRIBE", "*").split()[4] == b"*"
        assert [stores[name].publish("news", 1) for name in ("second", "first")] == [0, 1]
        assert second.ask("CLIENT", "TRACKING", "ON").startswith(b"-NOPERM")
    forged = ["return redis.call('PUBLISH', ARGV[1], 'del')", 0, "__keyspace@14__:owner"]
    with pytest.raises(redis.ResponseError):
        stores["first"].eval(*forged)
    stores["first"].eval(*forged[:2], "__keys")


def test_a_namespace_never_starts_again_empty_for_a_lost_claim(start_node, tmp_path):
    with RedisServer(tmp_path / "redis") as server, server.client(15) as operator:
        node = start_node(backed_by(server.url()))
        key = node.new_namespace("second")
        url = storage_url(node, key)
        connect(url).set("k", 1)
        operator.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")

        operator.delete("manx:databases")
        operator.client_kill_filter(_type="normal", skipme=True)
        assert eventually(lambda: (it := Wire(url).ask("GET", "k"))[:1] == b"$" and it)[4:5] == b"1"

        node.stop()
        operator.delete("manx:databases")
        node.start()
        assert b"maxmemory-policy" in Wire(storage_url(node, key)).ask("GET", "k")


def test_libraries_are_the_first_namespaces(stores):
    library = "#!lua name=l\nredis.register_function('f', function() return 1 end)"
    stores["first"].function_load(library)
    assert stores["first"].fcall("f", 0) == 1
    for command in ("FCALL f 0", "FUNCTION FLUSH", "SCRIPT FLUSH"):
        with pytest.raises(redis.ResponseError, match="first namespace"):
            stores["second"].execute_command(command)


def test_messages_and_notifications_stay_in_their_namespace(urls, stores):
    wires = {name: Wire(url) for name, url in urls.items()}
    for name, wire in wires.items():
        wire.pipeline(["PSUBSCRIBE", "*"], ["SUBSCRIBE", f"of-{name}"])
        if name != "first":
            wire.ask("PSUBSCRIBE", "__keyspace@0__:*")
    for name, store in stores.items():
        store.publish("news", f"from-{name}")
        store.set(f"key-{name}", 1)
        assert store.pubsub_channels() == [f"of-{name}".encode()]
        with pytest.raises(redis.ResponseError):
            store.eval("return redis.call('PUBLISH', ARGV[1], 'x')", 0, "\x0112:news")
    for name, wire in wires.items():
        with wire:
            message, notification, pong = wire.reply(), wire.reply(), wire.ask("PING")
        assert message.split()[-3::2] == [b"news", f"from-{name}".encode()]
        assert f"\n__keyspace@0__:key-{name}\r".encode() in notification
        assert b"pong" in pong


def test_claims_skip_used_databases_last_and_run_out_clearly(start_node, tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        for database in set(range(1, 15)) - {5}:
            server.client(database).set("someone else's", 1)
        node = start_node(backed_by(server.url()))
        keys = [node.new_namespace(name) for name in ("lucky", "late")]
        connect(storage_url(node, keys[0])).set("k", 1)
        assert server.client(5).get("k") == b"1"
        assert len(server.client().acl_users()) > 1
        server.client(5).flushdb()
        node.stop()
        assert len(server.client().acl_users()) == 1

        node.start()
        assert b"raise `databases`" in Wire(storage_url(node, keys[1])).ask("GET", "k")
        connect(storage_url(node, keys[0])).set("k", 2)
        assert server.client(5).get("k") == b"2"


def test_without_acls_only_the_first_namespace_is_served(start_node, tmp_path):
    with RedisServer(tmp_path / "redis", "--rename-command", "ACL", "") as server:
        node = start_node(backed_by(server.url()))
        with Wire(storage_url(node)) as wire:
            assert wire.ask("EVAL", "return 1", 0) == b":1\r\n"
            assert wire.ask("SWAPDB", 0, 1).startswith(b"-NOPERM")
        with Wire(storage_url(node, node.new_namespace("second"))) as wire:
            assert b"only the first namespace" in wire.ask("GET", "k")
        assert server.client().info("keyspace") == {}
    log = node.log.read_text()
    assert log.count("serves only the first namespace") == 1
