"""A second namespace is served only while functions cannot go around the node."""

import json

import pytest
from support import ECHO, EVALUATE, eventually, manx
from support.boost import ON, with_meter
from support.cluster import Cluster, certify
from support.storage import backed_by

from manx_tools.cluster import EtcdServer
from manx_tools.node import OWN, result_path
from manx_tools.redis_server import PASSWORD, RedisServer

ACTION = {"exec": {"kind": "python:3", "code": ECHO}}


def second_namespace(node):
    """Returns what calls its action."""
    key = node.new_namespace("team")
    node.request("PUT", f"{OWN}/actions/echo", ACTION, key).expect(200)
    return lambda: node.request("POST", result_path("echo"), {}, key)


def refusal(node):
    node.deploy("echo", ECHO)
    assert node.result("echo", {"n": 1}) == {"n": 1}
    refused = node.cli("namespace", "create", "another", check=False)
    assert refused.returncode != 0
    return refused.stderr


def test_an_etcd_without_a_password_leaves_one_namespace_until_it_has_one(tmp_path):
    etcd = EtcdServer(tmp_path, password="")
    etcd.url = etcd.url.replace("//", f"//root:{PASSWORD}@")
    with Cluster(tmp_path, "a", etcd=etcd) as cluster:
        assert "etcd answers without credentials" in refusal(cluster["a"])
        etcd.require_password(PASSWORD)
        call = second_namespace(cluster["a"])
        assert call().status == 200
        etcd.call("auth/disable")
        assert "etcd" in eventually(lambda: (it := call()).status == 503 and it).json["error"]


def test_a_redis_that_drops_its_password_stops_other_namespaces_calls(start_node, tmp_path):
    with RedisServer(tmp_path / "redis") as server, server.client() as operator:
        node = start_node(backed_by(server.url()))
        call = second_namespace(node)
        assert call().status == 200
        operator.config_set("requirepass", "")
        assert "Redis answers without a password" in refusal(node)
        assert call().status == 503
        assert node.metric("manx_refused_total", reason="first_namespace_only") == 1
        operator.config_set("requirepass", PASSWORD)
        eventually(lambda: call().status == 200)


def test_a_user_of_its_own_does_not_guard_a_redis_whose_default_user_is_open(start_node, tmp_path):
    user = ("--user", "manx", "on", ">secret", "~*", "&*", "+@all")
    with RedisServer(tmp_path / "redis", *user, password="") as server:
        node = start_node(backed_by(f"redis://manx:secret@127.0.0.1:{server.port}"))
        assert "turn off Redis's default user" in refusal(node)
        server.client().execute_command("ACL SETUSER default off")
        assert second_namespace(node)().status == 200


def test_a_redis_that_is_down_is_taken_for_open_if_its_url_has_no_password(start_node, tmp_path):
    with RedisServer(tmp_path / "redis", password="") as server:
        server.kill()
        assert "without a password" in refusal(start_node(backed_by(server.url())))


@pytest.mark.parametrize("is_shown", [False, True])
def test_a_redis_with_only_a_socket_needs_no_password_unless_that_is_shown(
    start_node, tmp_path, is_shown
):
    folder = tmp_path / "redis"
    with RedisServer(folder, "--unixsocket", "redis.sock", password="") as server:
        server.client().config_set("port", 0)
        hidden = "" if is_shown else f'sandbox.hidden = ["{folder}"]\n'
        node = start_node(hidden + backed_by(f"unix://{folder}/redis.sock"))
        assert node.cli("namespace", "create", "team", check=False).returncode == is_shown


def test_without_the_sandbox_nothing_of_another_namespace_runs(start_node):
    node = start_node()
    key = node.new_namespace("team")
    node.write("packages/shared", {"publish": True}, key).expect(200)
    node.write("actions/shared/echo", ACTION, key).expect(200)
    stages = {"exec": {"kind": "sequence", "components": ["/team/shared/echo"]}}
    node.put("borrowing", stages).expect(200)
    assert node.result("borrowing", {"n": 1}) == {"n": 1}
    node.stop()
    with (node.log.parent / "manx.toml").open("a") as config:
        config.write("sandbox.enabled = false")
    node.start()
    assert "no whole sandbox" in refusal(node)
    assert node.request("POST", f"{OWN}/actions/shared/echo", {}, key).status == 503
    borrowed = node.invoke("borrowing")
    assert (borrowed.status, b"Only the first namespace" in borrowed.body) == (500, True)


def test_the_key_for_a_racks_etcd_is_hidden(start_node, tmp_path):
    authority, _ = certify(tmp_path, "ours")
    certificate, key = certify(tmp_path, "node", "ours")
    key.chmod(0o644)
    paths = {"authority": authority, "certificate": certificate, "key": key}
    with EtcdServer(tmp_path) as etcd:
        rack = f'[rack]\netcd = "{etcd.url}"\nname = "r"\nlimit_watts = 900\nservers = 2\n'
        rack += "".join(f'tls_{it} = "{path}"\n' for it, path in paths.items())
        node = start_node(ON + rack, flags=("--sysroot", with_meter(tmp_path / "sysroot")))
        node.deploy("try", EVALUATE)
        sizes = [node.evaluate("try", f"len(open('{it}').read())") for it in (certificate, key)]
    assert sizes == [certificate.stat().st_size, 0]


def test_the_doctor_says_which_services_are_open(tmp_path):
    with EtcdServer(tmp_path, password="") as etcd, RedisServer(tmp_path) as server:
        report = manx("doctor", "--json", "--etcd", etcd.url, "--redis", server.url()).stdout
    found = {it["service"]: it["access"] for it in json.loads(report)["services"]}
    assert found == {"etcd": "open", "redis": "guarded"}
