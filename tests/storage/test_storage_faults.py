"""Redis dies, hangs and returns; and the private Redis keeps what it has acknowledged."""

import os
import signal
import stat
from pathlib import Path

import pytest
from support import TestNode, eventually, is_alive
from support.storage import Wire, await_blocked, backed_by, storage_url

from manx_tools.redis_server import RedisServer, connect

UNAVAILABLE = b"-ERR storage is unavailable"


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis") as started:
        yield started


def await_service(wire):
    eventually(lambda: wire.ask("PING") == b"+PONG\r\n")


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_every_waiter_gets_an_error_and_service_resumes(start_node, server, fault):
    node = start_node(backed_by(server.url(), "timeout_ms = 1000"))
    url = storage_url(node, node.new_namespace("second"))
    reader, joiner, writer, popper, newcomer, watcher, listener = (Wire(url) for _ in range(7))
    watcher.ask("WATCH", "k")
    listener.ask("SUBSCRIBE", "news")
    popper.send(["BLPOP", "jobs", 0])
    await_blocked(server.client())

    server.pause()
    reader.send(["GET", "k"], ["GET", "other"], ["DBSIZE"])
    joiner.send(["GET", "k"])
    writer.send(["INCR", "count"])
    newcomer.send(["MULTI"], ["SET", "half", 1], ["EXEC"])
    eventually(lambda: node.metric("manx_storage_reads_total") == 3)
    if fault == "dies":
        server.kill()
    for wire in (reader, reader, reader, joiner, writer, popper, newcomer, newcomer, newcomer):
        assert wire.reply().startswith(UNAVAILABLE)
    # Their state is gone, and a new connection to Redis would hide that.
    assert [wire.reply() for wire in (watcher, listener, newcomer)] == [b""] * 3
    assert reader.ask("GET", "k").startswith(UNAVAILABLE)
    assert node.metric("manx_storage_up") == 0

    server.start() if fault == "dies" else server.resume()
    await_service(reader)
    assert popper.ask("EVAL", "return redis.call('EXISTS', 'half')", 0) == b":0\r\n"
    assert popper.ask("EVAL", "return redis.call('SELECT', 0)", 0).startswith(b"-")
    assert writer.ask("INCR", "count") in (b":1\r\n", b":2\r\n")
    assert node.metric("manx_storage_up") == 1
    assert "not-for-functions" not in node.log.read_text()


def test_a_pop_outlasts_the_time_out_while_redis_answers(start_node, server):
    node = start_node(backed_by(server.url(), "timeout_ms = 1000"))
    assert Wire(storage_url(node)).ask("BLPOP", "jobs", 2) == b"*-1\r\n"


def test_a_lost_connection_is_replaced_only_if_it_had_no_state(start_node, server):
    url, operator = storage_url(start_node(backed_by(server.url()))), server.client()
    idle, queuing = Wire(url), Wire(url)
    ids = [int(wire.ask("CLIENT", "ID")[1:]) for wire in (idle, queuing)]
    queuing.ask("MULTI")
    for client_id in ids:
        operator.client_kill_filter(_id=client_id)
    assert queuing.reply() == b""
    assert idle.ask("DBSIZE") == b":0\r\n"

    operator.acl_deluser(*(name for name in operator.acl_users() if name[:4] in ("manx", b"manx")))
    eventually(lambda: idle.ask("DBSIZE") == b":0\r\n")


def test_a_wrong_password_is_reported(start_node, server):
    node = start_node(backed_by(f"redis://:wrong@127.0.0.1:{server.port}"))
    assert b"Redis refused AUTH: WRONGPASS" in Wire(storage_url(node)).ask("GET", "k")


def private_pid(url):
    return connect(url).info("server")["process_id"]


def test_the_private_redis_starts_on_first_use_and_is_closed_to_others(tmp_path):
    # A socket's address has no room for this.
    with TestNode(tmp_path / ("long: name" * 12)) as node:
        url, folder = storage_url(node), node.data_dir / "redis"
        assert not folder.exists()
        info = connect(url).info()
        assert (info["tcp_port"], info["aof_enabled"]) == (0, 1)
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        settings = dict(line.split(" ", 1) for line in (folder / "redis.conf").open())
        command_line = Path(f"/proc/{info['process_id']}/cmdline").read_text()
        assert settings["requirepass"].strip() not in command_line
    assert not is_alive(info["process_id"])


def test_acknowledged_writes_outlive_the_node_and_its_redis(start_node):
    node = start_node()
    keys = [None, node.new_namespace("second")]
    for crashes in range(3):
        urls = [storage_url(node, key) for key in keys]
        assert [connect(url).incr("count") for url in urls] == [crashes + 1] * 2
        pid = private_pid(urls[0])
        node.crash()
        node.start()
        eventually(lambda pid=pid: not is_alive(pid))

    url = storage_url(node, keys[1])
    pid, wire = private_pid(url), Wire(url)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_alive(pid))
    await_service(wire)
    assert wire.ask("GET", "count") == b"$1\r\n3\r\n"


@pytest.mark.full
def test_an_endless_script_is_undone_by_a_restart(start_node):
    wire = Wire(storage_url(start_node("[storage]\nmax_script_seconds = 1")))
    endless = "redis.call('SET', 'k', 1) while true do end"
    assert wire.ask("EVAL", endless, 0).startswith(UNAVAILABLE)
    await_service(wire)
    assert wire.ask("GET", "k") == b"$-1\r\n"


def test_a_missing_program_is_explained(start_node):
    node = start_node('[storage]\nredis_server = "/no/such/redis-server"')
    assert b"/no/such/redis-server was not found; install" in Wire(storage_url(node)).ask("PING")
    assert "was not found" in node.log.read_text()
