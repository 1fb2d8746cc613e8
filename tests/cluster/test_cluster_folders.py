"""A data folder's way from a single node into a cluster, and out again."""

import os
import re
import shutil
import sqlite3
import zipfile
from contextlib import chdir, closing

import pytest
from redis import Redis
from support import ECHO, TestNode, eventually, manx
from support.cluster import Cluster, refusal
from support.storage import storage_url

from manx_tools.redis_server import connect

OLD, NEW = (f"def main(args):\n    return ['{age}']\n" for age in ("old", "new"))
LIBRARY = "#!lua name=mine\nredis.register_function('seven', function() return 7 end)"


def leave(folder, *flags):
    return manx("cluster", "leave", "--data-dir", folder / "data", *flags, check=False)


def refusal_alone(folder):
    with pytest.raises(RuntimeError) as refused:
        TestNode(folder).stop()
    return str(refused.value)


def fill(store):
    store.mset({f"plain{number}": number for number in range(500)} | {b"\xff\r\n": b"\x00"})
    store.set("brief", 1, ex=1000)
    store.hset("hash", mapping={f"field{number}": number for number in range(600)})
    store.sadd("set", *(f"member{number}" for number in range(600)))
    store.rpush("list", "b", "a")
    store.zadd("ranked", {"a": 1.5})
    store.xadd("stream", {"a": 1}, id="1-1")
    store.function_load(LIBRARY)


def assert_filled(store):
    assert (store.dbsize(), store.get("plain499"), store.get(b"\xff\r\n")) == (507, b"499", b"\0")
    assert (900 < store.ttl("brief") <= 1000, store.ttl("plain0")) == (True, -1)
    assert (store.hlen("hash"), store.scard("set"), store.xlen("stream")) == (600, 600, 1)
    assert (store.lrange("list", 0, -1), store.zscore("ranked", "a")) == ([b"b", b"a"], 1.5)
    assert store.fcall("seven", 0) == 7


@pytest.fixture
def single(tmp_path):
    """A stopped node, named a, with an action and with two namespaces' data."""
    with TestNode(tmp_path / "a") as node:
        node.deploy("latest", OLD)
        node.team_key = node.new_namespace("team")
        with connect(storage_url(node)) as own, connect(storage_url(node, node.team_key)) as team:
            fill(own)
            team.set("plain0", "team's")
        folder = node.data_dir / "redis"
        password = re.search(r"requirepass (\w+)", (folder / "redis.conf").read_text())[1]
        with chdir(folder), Redis(unix_socket_path="redis.sock", password=password, db=15) as own:
            own.sadd("manx:records", "the node's")
    return node


@pytest.fixture
def member(tmp_path, single):
    """That node, killed just after its cluster changed its action and its key."""
    with Cluster(tmp_path, "") as cluster:
        node, other = cluster.add("a", "--import"), cluster.add("b")
        other.deploy("latest", NEW)
        node.key = other.cli("key", "rotate", "--grace", 0).stdout.strip()
        node.crash()
    return node


def test_import_brings_every_namespaces_data(tmp_path, single):
    with Cluster(tmp_path, "") as cluster:
        cluster.add("a", "--import")
        other = cluster.add("b")
        with connect(storage_url(other)) as own:
            assert_filled(own)
        with connect(storage_url(other, single.team_key)) as team:
            assert (team.keys(), team.get("plain0")) == ([b"plain0"], b"team's")
        with cluster.redis.client(15) as registry:
            assert registry.smembers("manx:records") == {b"the node's"}


def test_import_overwrites_nothing_and_passes_over_what_is_there(tmp_path, single):
    with Cluster(tmp_path, "") as cluster, cluster.redis.client() as shared:
        shared.set("plain7", "another's")
        assert 'has guest\'s key "plain7" already' in refusal(cluster, "a", "--import")
        assert (shared.keys(), shared.get("plain7")) == ([b"plain7"], b"another's")
        fill(shared)
        shared.delete("plain8", "list")
        cluster.add("a", "--import")
        assert_filled(shared)


def test_import_needs_somewhere_for_the_data_and_a_failed_one_changes_nothing(tmp_path, single):
    with Cluster(tmp_path, "") as cluster, pytest.raises(RuntimeError, match="pass --redis"):
        TestNode(tmp_path / "a", flags=("--etcd", cluster.etcd.url, "--import")).stop()
    assert "not the data folder of a cluster's member" in leave(tmp_path / "a").stderr
    with TestNode(tmp_path / "a") as again, connect(storage_url(again)) as store:
        assert_filled(store)


def test_a_members_folder_is_not_served_alone_until_it_has_left(tmp_path, single, member):
    assert "manx cluster leave" in refusal_alone(tmp_path / "a")
    assert "before-leaving" in leave(tmp_path / "a").stdout
    with TestNode(tmp_path / "a") as alone:
        assert (alone.key, alone.result("latest")) == (member.key, ["new"])
        assert alone.request("GET", "/api/v1/namespaces", key=single.key).status == 401
        with connect(storage_url(alone)) as store:
            assert store.dbsize() == 0
    [aside] = member.data_dir.glob("before-leaving-*")
    assert {"entities.db", "redis"} <= set(os.listdir(aside))


def test_a_folder_that_was_used_alone_since_leaves_only_as_it_is_told(tmp_path, single, member):
    (member.data_dir / "entities.db").touch()
    assert "`--keep own` or `--keep cluster`" in leave(tmp_path / "a").stderr
    assert leave(tmp_path / "a", "--keep", "own").returncode == 0
    with TestNode(tmp_path / "a") as alone, connect(storage_url(alone)) as store:
        assert (alone.key, alone.result("latest")) == (single.key, ["old"])
        assert_filled(store)


def test_a_folder_that_lacks_code_does_not_leave(tmp_path, member):
    with closing(sqlite3.connect(member.data_dir / "cluster.db")) as copy, copy:
        copy.execute("DELETE FROM code")
    assert "lacks the code of 3 actions" in leave(tmp_path / "a").stderr


def test_a_members_backup_has_nothing_from_before_it_joined_and_restores_over_it(tmp_path, member):
    manx("backup", tmp_path / "a.zip", "--data-dir", member.data_dir)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert not any(name.startswith("redis") for name in archive.namelist())
    manx("backup", "--restore", "--force", tmp_path / "a.zip", "--data-dir", member.data_dir)
    with TestNode(tmp_path / "a") as alone:
        assert (alone.key, alone.result("latest")) == (member.key, ["new"])


def test_a_write_is_in_every_members_copy_when_it_is_acknowledged(tmp_path):
    def entities(node):
        with closing(sqlite3.connect(node.data_dir / "cluster.db")) as copy:
            return copy.execute("SELECT count(*) FROM entities").fetchone()[0]

    with Cluster(tmp_path, "ab") as cluster:
        first, second = cluster
        before = eventually(lambda: entities(second))
        for number in range(1, 41):
            first.write(f"packages/p{number}").expect(200)
            assert (entities(second), entities(first)) == (before + number,) * 2
        first.deploy("echo", ECHO)
        assert "in use by another server" in leave(tmp_path / "b").stderr
        second.crash()
    shutil.copytree(second.data_dir, tmp_path / "c/data", ignore=shutil.ignore_patterns("*.sock"))
    assert leave(tmp_path / "c").returncode == 0
    with TestNode(tmp_path / "c") as alone:
        assert alone.result("echo", {"n": 1}) == {"n": 1}
