"""Joining, leaving, failing, and who may be a node."""

import itertools
import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time

import pytest
from support import ECHO, TestNode, at_once, error_of, eventually, is_alive, manx, pairs
from support.cluster import LEASE_SECONDS, Cluster, certify, local_storage_url, ran_on, refusal
from support.slow_relay import Relay
from support.workflow import SCRIPTED, put_workflow

from manx_tools.cluster import EtcdServer
from manx_tools.daemon import free_port
from manx_tools.node import ROOT
from manx_tools.processes import descendants
from manx_tools.redis_server import connect


def versioned(number):
    return f"def main(args):\n    return [{number}]\n"


def test_a_killed_nodes_work_ends_or_moves_and_it_can_come_back(tmp_path):
    with Cluster(tmp_path) as cluster:
        node, slow = cluster["a"], {"on-b": "store.incr(args['key']) > 1 or time.sleep(30)"}
        cluster["b"].deploy("on-b", SCRIPTED, annotations=pairs(node="b"))
        put_workflow(node, "once", ["on-b"], node="a")
        put_workflow(node, "again", ["on-b"], node="a", resume=True)
        runs = [node.invoke_later(name, slow | {"key": name}) for name in ("once", "again")]
        with cluster.redis.client() as operator:
            eventually(lambda: operator.exists("once", "again") == 2)

            def kill(_):
                eventually(lambda: operator.exists("direct"))
                cluster["b"].crash()

            calls = [lambda _: node.invoke("on-b", slow | {"key": "direct"}), kill]
            lost, _ = at_once(lambda call: call(None), calls)
            assert (lost.status, "may or may not have run" in lost.json["error"]) == (503, True)
            once, again = map(node.record, runs)
            assert "The node b was lost with the stage at root[0]" in error_of(once)[1]
            assert again["response"]["success"]
            assert operator.mget("once", "again", "direct") == [b"1", b"2", b"1"]
        assert ran_on(node, "on-b") != "b"
        node.deploy("meanwhile", ECHO, annotations=pairs(node="b"))
        cluster["b"].start()
        eventually(lambda: ran_on(node, "meanwhile") == "b")


def test_a_paused_node_serves_nothing_old_when_it_wakes(tmp_path):
    with Cluster(tmp_path, "ab") as cluster:
        first, paused = cluster
        first.deploy("latest", versioned(1), annotations=pairs(node="*"))
        assert paused.result("latest") == [1]
        paused.process.send_signal(signal.SIGSTOP)
        first.deploy("latest", versioned(2))
        paused.process.send_signal(signal.SIGCONT)
        reply = eventually(lambda: (it := paused.invoke("latest")).status != 503 and it)
        assert reply.json["response"]["result"] == [2]


def test_without_etcd_nodes_refuse_and_then_catch_up_past_a_compaction(tmp_path):
    with Cluster(tmp_path, "ab") as cluster:
        first, second = cluster
        first.deploy("kept", ECHO)
        first.deploy("doomed", ECHO)
        cluster.etcd.kill()
        assert first.put("refused", {"exec": {"kind": "python:3", "code": ECHO}}).status == 503
        eventually(lambda: second.request("GET", "/healthz").status == 503, 2 * LEASE_SECONDS)
        assert "lost touch with etcd" in second.invoke("kept").json["error"]
        second.process.send_signal(signal.SIGSTOP)
        cluster.etcd.start()
        eventually(lambda: first.delete("actions/doomed").status in (200, 404))
        first.deploy("added", ECHO)
        revision = cluster.etcd.call("kv/range", key="AA==")["header"]["revision"]
        cluster.etcd.call("kv/compaction", revision=revision)
        second.process.send_signal(signal.SIGCONT)
        cluster.await_ready()
        assert sorted(action["name"] for action in second.get("actions").json) == ["added", "kept"]


def test_a_single_nodes_folder_is_imported_and_outlives_that_node(tmp_path):
    with TestNode(tmp_path / "a") as alone:
        alone.deploy("old", ECHO, parameters=pairs(kept=1))
        earlier, keys = alone.invoke("old").json, (alone.key, alone.new_namespace("team"))
    with Cluster(tmp_path, "") as cluster:
        first, second = cluster.add("a", "--import"), cluster.add("b")
        assert second.key == keys[0]
        assert second.request("GET", "/api/v1/namespaces", key=keys[1]).json == ["team"]
        assert second.record(earlier["activationId"])["response"] == earlier["response"]
        second.cli("cluster", "drain", "a")
        assert first.stop() == 0
        cluster.await_ready("b")
        assert second.result("old") == {"kept": 1}
        first.start()
        first.stop()
        assert "entities already" in refusal(cluster, "c", "--import", folder="a")
        manx("backup", tmp_path / "b.zip", "--data-dir", second.data_dir)
    manx("backup", "--restore", tmp_path / "b.zip", "--data-dir", tmp_path / "again/data")
    with TestNode(tmp_path / "again") as restored:
        assert (restored.key, restored.result("old")) == (keys[0], {"kept": 1})


def test_a_members_copy_restores_an_etcd_that_has_lost_its_data(tmp_path):
    with Cluster(tmp_path, "a") as cluster:
        node = cluster["a"]
        node.deploy("kept", ECHO)
        node.cli("cluster", "drain", "a")
        node.stop()
        cluster.etcd.kill()
        shutil.rmtree(tmp_path / "etcd")
        cluster.etcd.start()
        assert "pass --import to put them back" in refusal(cluster, "a")
        again = cluster.add("a", "--import")
        assert (again.key, again.result("kept", {"n": 1})) == (node.key, {"n": 1})


def test_a_node_that_does_not_fit_is_refused(tmp_path):
    with Cluster(tmp_path, "a") as cluster:
        assert "named a is in it already" in refusal(cluster, "a", folder="twin")
        assert "all nodes must agree" in refusal(cluster, "b", config="storage.cache = false")
        cluster.etcd.kill()
        assert "cannot join the cluster: etcd at 127.0.0.1" in refusal(cluster, "c")
    bad = manx("serve", "--etcd", "ftp://root:secret@host", "--data-dir", tmp_path, check=False)
    assert ("http://HOST:PORT" in bad.stderr, "secret" in bad.stderr) == (True, False)


def test_a_caller_without_the_secret_is_hung_up_on(tmp_path):
    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
    with Cluster(tmp_path, "a") as cluster:
        [node] = json.loads(cluster["a"].cli("cluster", "status", "--json").stdout)["nodes"]
        host, port = node["address"].split(":")
        with socket.create_connection((host, port), 5) as caller:
            caller.sendall(b"manx\x02\x00")
            with pytest.raises(ssl.SSLError, match="ALERT"):
                stranger.wrap_socket(caller)
        assert "ready" in cluster["a"].cli("cluster", "status").stdout


def test_what_passes_between_nodes_is_encrypted_without_certificates(tmp_path):
    port = free_port()
    with Relay(port) as relay, Cluster(tmp_path, "a") as cluster:
        relay.heard = bytearray()
        behind = ("--peer-listen", f"127.0.0.1:{port}", "--advertise", f"127.0.0.1:{relay.port}")
        first, second = cluster["a"], cluster.add("b", *behind)
        cluster.await_ready()
        first.deploy("on-b", f"# plain-code\n{ECHO}", annotations=pairs(node="b"))
        eventually(lambda: ran_on(first, "on-b", {"word": "plain-payload"}) == "b")
        with connect(local_storage_url(first)) as near, connect(local_storage_url(second)) as far:
            for number in range(20):
                near.set(f"plain-key{number}", 1)
                assert far.get(f"plain-key{number}") == b"1"
    assert b"manx" in relay.heard
    assert re.findall(rb"plain-[a-z]{3}", relay.heard) == []


def test_nodes_and_etcd_speak_tls_under_one_authority(tmp_path):
    (authority, _), _ = certify(tmp_path, "ours"), certify(tmp_path, "theirs")

    def settings(certificate, key):
        paths = {"authority": authority, "certificate": certificate, "key": key}
        return "".join(f'cluster.tls_{name} = "{path}"\n' for name, path in paths.items())

    certificate, key = certify(tmp_path, "node", "ours")
    flags = ("--cert-file", certificate, "--key-file", key, "--trusted-ca-file", authority)
    etcd = EtcdServer(tmp_path, *flags, "--client-cert-auth", scheme="https", password="")
    with Cluster(tmp_path, "", etcd=etcd) as cluster:
        first, _ = (cluster.add(name, config=settings(certificate, key)) for name in "ab")
        first.deploy("on-b", SCRIPTED, annotations=pairs(node="b"))
        eventually(lambda: ran_on(first, "on-b", {"on-b": "store.incr('n')"}) == "b")
        assert first.new_namespace("second")
        stranger = settings(*certify(tmp_path, "stranger", "theirs"))
        assert "cannot join" in refusal(cluster, "c", config=stranger)
        assert "needs `cluster.tls_authority`" in refusal(cluster, "d")


def test_etcd_can_ask_for_a_password(tmp_path):
    with Cluster(tmp_path, "", etcd=EtcdServer(tmp_path, password="p@ss")) as cluster:
        node = cluster.add("b")
        node.deploy("echo", ECHO)
        assert ran_on(node, "echo") == "b"
        assert "p%40ss" not in node.log.read_text()
        cluster.etcd.url = cluster.etcd.bare_url
        assert "cannot join" in refusal(cluster, "a")


def add_behind(relay, cluster, name):
    """A node that reaches etcd through the relay."""
    direct = cluster.etcd.url
    cluster.etcd.url = direct.replace(f":{cluster.etcd.address[1]}", f":{relay.port}")
    node = cluster.add(name)
    cluster.etcd.url = direct
    cluster.await_ready()
    return node


def test_a_node_follows_changes_after_its_token_has_lapsed(tmp_path):
    etcd = EtcdServer(tmp_path, "--auth-token-ttl", "1")
    with Cluster(tmp_path, "a", etcd=etcd) as cluster, Relay(etcd.address[1]) as relay:
        first, second = cluster["a"], add_behind(relay, cluster, "b")
        first.deploy("latest", versioned(1), annotations=pairs(node="*"))
        # etcd looks for lapsed tokens once a second.
        time.sleep(2.5)
        # The watch is the one connection that lasts.
        relay.cut(older_than=1)
        first.deploy("latest", versioned(2))
        assert second.result("latest") == [2]
        second.stop()


def test_a_node_whose_watch_falls_silent_serves_nothing_old(tmp_path):
    with Cluster(tmp_path, "a") as cluster, Relay(cluster.etcd.address[1]) as relay:
        first, second = cluster["a"], add_behind(relay, cluster, "b")
        first.deploy("latest", versioned(1), annotations=pairs(node="*"))
        relay.held = b'"events"'
        first.deploy("latest", versioned(2))
        reply = second.invoke("latest")
        assert reply.status == 503 or reply.json["response"]["result"] == [2]
        relay.released.set()
        eventually(lambda: second.invoke("latest").status == 200)
        assert second.result("latest") == [2]
        second.stop()


def test_the_guides_configuration_passes_with_its_certificates(tmp_path):
    guide = (ROOT / "deploy/cluster/README.md").read_text()
    subprocess.run(
        ["sh", "-ec", guide.split("```sh\n")[1].split("```")[0]], cwd=tmp_path, check=True
    )
    settings = (
        (ROOT / "deploy/cluster/manx.toml").read_text().replace("/etc/manx/cluster", str(tmp_path))
    )
    (tmp_path / "manx.toml").write_text(settings)
    assert "node.pem" in manx("config", "check", tmp_path / "manx.toml", check=False).stderr
    (tmp_path / "manx.toml").write_text(settings.replace("/node.", "/node1."))
    manx("config", "check", tmp_path / "manx.toml")


def test_the_trial_starts_three_nodes_and_leaves_none(tmp_path):
    command = [sys.executable, "-m", "manx_tools.cluster", tmp_path, "--port", "0"]
    with subprocess.Popen(command, cwd=ROOT / "tools", stdout=subprocess.PIPE, text=True) as trial:
        shown = "".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, trial.stdout))
        started = descendants(trial.pid)
        second = manx("namespace", "create", "b", "--data-dir", tmp_path / "a/data", check=False)
        trial.terminate()
    assert (shown.count(" ready "), second.returncode, trial.returncode) == (3, 0, 0)
    assert "storage.cache = true" in (tmp_path / "a/manx.toml").read_text()
    eventually(lambda: not any(map(is_alive, started)))
