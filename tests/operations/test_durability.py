"""What survives a crash or a stop, and what does not outlive one."""

import contextlib
import http.client
import os
import random
import resource
import signal
import socket
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    ECHO,
    GATED,
    OWN,
    TestNode,
    error_of,
    eventually,
    is_alive,
    manx,
    needs_root,
    pairs,
    zipped,
)

from manx_tools import burst
from manx_tools.node import MANX, result_path
from manx_tools.processes import descendants

ONE_AT_A_TIME = "[functions]\nmax_handlers_per_action = 1\n"


def gated(tmp_path, number):
    return {"started": str(tmp_path / f"started{number}"), "gate": str(tmp_path / "gate")}


def test_acknowledged_writes_and_the_key_survive_sigkill(start_node):
    node = start_node()
    key = node.key
    assert (node.data_dir / "auth").stat().st_mode & 0o777 == 0o600
    node.deploy("kept", zipped({"__main__.py": ECHO}), parameters=pairs(a=1))
    node.deploy("deleted", ECHO)
    node.request("DELETE", f"{OWN}/actions/deleted").expect(200)
    stored = node.sequence("chain", "kept", "kept").expect(200).json
    node.crash()
    node.start()
    assert node.key == key
    assert node.get("actions/chain").json == stored
    assert node.result("chain") == {"a": 1}
    assert node.get("actions/deleted").status == 404


def test_after_a_crash_unstarted_calls_run_and_started_ones_never_run_twice(start_node, tmp_path):
    node = start_node(ONE_AT_A_TIME)
    node.deploy("gated", GATED)
    started, *waiting = (node.invoke_later("gated", gated(tmp_path, n)) for n in range(4))
    eventually((tmp_path / "started0").exists)
    outlasted = node.invoke("gated", gated(tmp_path, 4), "blocking=true&timeout=1").expect(202)
    node.crash()
    (tmp_path / "gate").touch()
    node.start()
    assert error_of(node.record(started))[0] == "whisk internal error"
    waiting.append(outlasted.json["activationId"])
    assert all(node.record(activation)["response"]["success"] for activation in waiting)
    assert [(tmp_path / f"started{n}").read_text() for n in range(5)] == ["x"] * 5


def test_a_blocking_calls_record_is_stored_within_its_window(start_node):
    node = start_node()
    node.deploy("echo", ECHO)
    record = node.invoke("echo").json
    with contextlib.closing(sqlite3.connect(node.data_dir / "activations.db")) as database:
        eventually(lambda: database.execute("SELECT count(*) FROM runs").fetchone()[0], seconds=2)
    node.crash()
    node.start()
    assert node.get(f"activations/{record['activationId']}").json == record


def test_a_call_whose_client_hangs_up_still_gets_its_record(start_node, tmp_path):
    node = start_node()
    node.deploy("gated", GATED)
    with socket.create_connection(("127.0.0.1", node.port)) as connection:
        connection.sendall(burst.post(result_path("gated"), node.key, gated(tmp_path, 0)))
        eventually((tmp_path / "started0").exists)
    time.sleep(0.1)
    (tmp_path / "gate").touch()
    assert eventually(lambda: node.get("activations").json)[0]["statusCode"] == 0


@pytest.mark.parametrize("crashes", [3, pytest.param(40, marks=pytest.mark.full)])
def test_crashes_under_load_lose_no_accepted_call_and_repeat_none(start_node, tmp_path, crashes):
    node, chance, accepted = start_node(), random.Random(1), {}
    code = f"""
        import time
        def main(args):
            with open({str(tmp_path / "runs")!r}, "a") as runs:
                runs.write(args["n"] + "\\n")
            time.sleep(0.002)
    """
    node.deploy("counted", code)

    def submit(prefix):
        with contextlib.suppress(OSError, http.client.HTTPException):
            for number in range(10_000):
                name = f"{prefix}.{number}"
                accepted[node.invoke_later("counted", {"n": name})] = name

    for crash in range(crashes):
        with ThreadPoolExecutor() as pool:
            submitters = [pool.submit(submit, f"{crash}.{client}") for client in range(4)]
            time.sleep(chance.uniform(0.1, 0.4))
            node.crash()
        for submitter in submitters:
            submitter.result()
        node.start()
    succeeded = {
        n for activation, n in accepted.items() if node.record(activation)["response"]["success"]
    }
    runs = (tmp_path / "runs").read_text().split()
    assert len(succeeded) > 20
    assert succeeded <= set(runs)
    assert len(runs) == len(set(runs))


def test_sigterm_lets_calls_finish_and_takes_no_new_ones(start_node, tmp_path):
    node = start_node()
    node.deploy("gated", GATED)
    later = node.invoke_later("gated", gated(tmp_path, 0))
    with ThreadPoolExecutor() as pool:
        blocking = pool.submit(node.invoke, "gated", gated(tmp_path, 1))
        eventually((tmp_path / "started1").exists)
        node.process.terminate()
        eventually(lambda: "stopping" in node.log.read_text())
        time.sleep(0.1)
        with pytest.raises(ConnectionError):
            node.request("GET", "/healthz")
        (tmp_path / "gate").touch()
        assert blocking.result().status == 200
    assert node.process.wait(10) == 0
    node.start()
    for activation in (later, blocking.result().json["activationId"]):
        assert node.get(f"activations/{activation}").json["response"]["success"]


def test_a_stop_starts_nothing_and_keeps_what_waited_blocking_or_not(start_node, tmp_path):
    node = start_node(ONE_AT_A_TIME)
    node.deploy("gated", GATED)
    node.deploy("conducts", GATED, annotations=pairs(conductor=True))
    node.sequence("chain", "gated").expect(200)
    names = ["gated", "conducts"] * 2 + ["chain"]
    running = [node.invoke_later(names[n], gated(tmp_path, n)) for n in range(2)]
    eventually(lambda: len(list(tmp_path.glob("started*"))) == 2)
    waiting = [node.invoke_later(names[n], gated(tmp_path, n)) for n in range(2, 5)]
    with ThreadPoolExecutor() as pool:
        blocking = pool.submit(node.invoke, "gated", gated(tmp_path, 5))
        eventually(lambda: node.metric("manx_in_flight") == 6)
        node.process.terminate()
        try:
            waiting.append(blocking.result(5).expect(202).json["activationId"])
        finally:
            (tmp_path / "gate").touch()
    assert node.process.wait(10) == 0
    assert len(list(tmp_path.glob("started*"))) == 2
    node.start()
    assert all(node.record(activation)["response"]["success"] for activation in running + waiting)
    assert [path.read_text() for path in tmp_path.glob("started*")] == ["x"] * 6
    assert {record["statusCode"] for record in node.get("activations").json} == {0}


def test_a_stop_lets_a_started_invocation_make_its_further_calls(start_node, tmp_path):
    node = start_node()
    node.deploy("gated", GATED)
    node.deploy("echo", ECHO)
    node.deploy("calls", "import manx\ndef main(args):\n    return manx.invoke('echo', args)")
    node.sequence("chain", "gated", "calls").expect(200)
    activation = node.invoke_later("chain", gated(tmp_path, 0))
    eventually((tmp_path / "started0").exists)
    node.process.terminate()
    eventually(lambda: "stopping" in node.log.read_text())
    (tmp_path / "gate").touch()
    assert node.process.wait(10) == 0
    node.start()
    assert node.record(activation)["response"]["result"] == {"passed": True}


@needs_root
@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_after_a_reboot_waiting_calls_run_if_the_stop_was_clean(tmp_path, sharing, ending):
    boot_id = tmp_path / "boot_id"
    boot_id.write_text(f"{uuid.uuid4()}\n")
    script = 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'
    command = ("unshare", "--mount", "sh", "-c", script, boot_id, MANX)
    config = f"{sharing}{ONE_AT_A_TIME}[server]\ndrain_seconds = 0"
    with TestNode(tmp_path / "node", config, command=command) as node:
        node.deploy("gated", GATED)
        calls = [node.invoke_later("gated", gated(tmp_path, n)) for n in range(4)]
        eventually((tmp_path / "started0").exists)
        getattr(node, ending)()
        boot_id.write_text(f"{uuid.uuid4()}\n")
        (tmp_path / "gate").touch()
        node.start()
        have_run = [node.record(activation)["response"]["success"] for activation in calls]
        assert have_run == [False] + [ending == "stop"] * 3


@pytest.mark.parametrize("ending", ["deadline", "second signal"])
def test_a_drain_that_is_cut_short_keeps_unstarted_calls_for_later(start_node, tmp_path, ending):
    node = start_node(
        f"{ONE_AT_A_TIME}[server]\ndrain_seconds = {0 if ending == 'deadline' else 60}"
    )
    node.deploy("gated", GATED)
    running, waiting = (node.invoke_later("gated", gated(tmp_path, n)) for n in range(2))
    eventually((tmp_path / "started0").exists)
    node.process.terminate()
    if ending == "second signal":
        threading.Timer(0.2, node.process.send_signal, [signal.SIGINT]).start()
    assert node.process.wait(10) == 0
    (tmp_path / "gate").touch()
    node.start()
    assert "the node is stopping" in error_of(node.record(running))[1]
    assert node.record(waiting)["response"]["success"]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_no_process_outlives_the_server(start_node, ending):
    node = start_node("[server]\ndrain_seconds = 0\n[dispatch]\ncores = 1")
    code = """
        import subprocess, time
        def main(args):
            subprocess.run("setsid sleep 300 >/dev/null 2>&1 &", shell=True)
            time.sleep(0.2)
            while args: pass
    """
    node.deploy("forked", code)
    node.deploy("spawned", code, annotations=pairs(share_import="never"))
    node.result("spawned")
    for _ in range(3):
        node.invoke_later("forked", {"spin": True})
    eventually(lambda: node.metric("manx_handlers", state="held") == 2)
    family = descendants(node.process.pid)
    assert len(node.processes()) == 9
    os.killpg(node.process.pid, ending)
    node.process.wait(10)
    eventually(lambda: not any(map(is_alive, family)), seconds=0 if ending == signal.SIGTERM else 5)


def test_a_disk_that_refuses_writes_acknowledges_nothing_and_loses_nothing(start_node):
    node = start_node()
    node.deploy("echo", ECHO)
    node.result("echo")
    unlimited = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (1, unlimited[1]))
    assert node.put("other", {"exec": {"kind": "python:3", "code": ECHO}}).status == 500
    blocking = node.invoke("echo").expect(200).json
    assert node.invoke("echo", query="").status == 500
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, unlimited)
    assert node.record(blocking["activationId"]) == blocking
    assert node.record(node.invoke_later("echo"))["response"]["success"]
    assert node.get("activations?count=true").json == {"activations": 3}


@pytest.mark.parametrize("file", ["entities.db", "activations.db"])
def test_data_from_a_newer_release_is_refused_and_left_alone(start_node, file):
    node = start_node()
    node.stop()
    with contextlib.closing(sqlite3.connect(node.data_dir / file)) as database:
        database.execute("PRAGMA user_version = 99")
    before = (node.data_dir / file).read_bytes()
    done = manx("serve", "--listen", "127.0.0.1:0", "--data-dir", node.data_dir, check=False)
    assert "has format 99" in done.stderr
    assert (node.data_dir / file).read_bytes() == before
