"""Checking and reloading a configuration, logs, what systemd is told, and the generated help."""

import json
import os
import signal
import socket
import subprocess

import pytest
from support import ECHO, TestNode, eventually, manx

from manx_tools.node import MANX, ROOT


def check(tmp_path, text, *flags):
    (tmp_path / "manx.toml").write_text(text)
    return manx("config", "check", tmp_path / "manx.toml", *flags, check=False)


def test_a_good_file_passes_and_absent_work_is_only_noted(tmp_path):
    done = check(tmp_path, '\ufeff[[primary]]\r\nunit = "absent-example.service"\r\n')
    assert done.returncode == 0
    assert done.stdout.startswith("note: nothing matches")
    assert manx("config", "check", ROOT / "deploy/manx.toml").stdout.startswith("ok")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n[server]\nlistne = 1", "line 3: unknown key `listne`; did you mean `listen`?"),
        ('[log]\nformat = "xml"', "expected `text` or `json`"),
        ('server.tls_key = "key.pem"', "needs both"),
        ('functions.python = "/absent/python"', "not a program"),
        ('sandbox.readable = ["/absent"]', "cannot be found"),
        ('server.data_dir = "/dev/null/data"', "cannot be a folder"),
        ('server.listen = "0.0.0.0:1"\nsandbox.enabled = false', "allow_unsandboxed"),
        ("[[primary]]\ncores = 1", "exactly one"),
    ],
)
def test_a_bad_file_fails_with_its_cause(tmp_path, text, cause):
    done = check(tmp_path, text, "--json")
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert cause in json.loads(done.stdout)["problems"][0]


def test_a_reload_applies_limits_and_names_what_needs_a_restart(start_node):
    def reload(text, expected):
        file.write_text(original + text)
        node.process.send_signal(signal.SIGHUP)
        eventually(lambda: expected in node.log.read_text())

    node = start_node()
    file = node.data_dir.parent / "manx.toml"
    original = file.read_text()
    node.deploy("echo", ECHO)
    reload("limits.invocations_per_minute = 1\nrecords.batch_ms = 5", "restart: records.batch_ms")
    assert [node.invoke("echo").status for _ in "ab"] == [200, 429]
    reload("limits = 5", "keeping the old configuration")
    assert node.invoke("echo").status == 429
    # The embedded agent logs the same words, and may be first.
    reload("", "reloaded the configuration\n")
    eventually(lambda: node.invoke("echo").status == 200)


def test_a_json_log_has_one_object_a_line_and_no_secret(start_node):
    node = start_node('log = { format = "json", level = "debug" }')
    key = node.cli("key", "create").stdout.strip()
    node.stop()
    lines = [json.loads(line) for line in node.log.read_text().splitlines()]
    assert all({"timestamp", "level", "message"} <= set(line) for line in lines)
    (created,) = [line for line in lines if line["message"] == "created a key"]
    assert (created["namespace"], created["id"]) == ("guest", key.split(":")[0])
    assert key.split(":")[1] not in node.log.read_text()


def test_a_json_log_has_the_error_that_ends_the_server(tmp_path):
    flags = ("--data-dir", tmp_path, "--listen", "127.0.0.1:0", "--python", "/absent")
    done = manx("serve", *flags, "--log-format", "json", check=False)
    last = json.loads(done.stderr.splitlines()[-1])
    assert (done.returncode, last["level"], "/absent" in last["message"]) == (1, "ERROR", True)


@pytest.mark.parametrize("daemon", ["serve", "agent"])
def test_a_daemon_reports_readiness_life_and_its_stop(tmp_path, daemon):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(30)
        variables = f"NOTIFY_SOCKET={tmp_path}/notify WATCHDOG_USEC=200000 WATCHDOG_PID=$$"
        command = ("sh", "-c", f'{variables} exec "$@"', "sh", MANX)
        if daemon == "serve":
            process = TestNode(tmp_path, command=command).process
        else:
            (tmp_path / "manx.toml").write_text("lending.adopt_batch_jobs = false")
            flags = ("--state-dir", ".", "--socket", "agent.sock", "--config", "manx.toml")
            process = subprocess.Popen([*command, "agent", *flags], cwd=tmp_path)
        with process:
            try:
                heard = [manager.recv(100).strip() for _ in range(3)]
            finally:
                process.terminate()
            assert heard == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
            eventually(lambda: manager.recv(100).strip() == b"STOPPING=1")
        assert process.returncode == 0


def test_bash_completes_commands_and_flags():
    def complete(*words):
        script = f"""
            source <({MANX} completions bash)
            COMP_WORDS=({" ".join(words)}) COMP_CWORD={len(words) - 1}
            _manx manx {words[-1]} {words[-2]}; echo "${{COMPREPLY[@]}}" """
        return subprocess.check_output(["bash", "-c", script], text=True).split()

    assert complete("manx", "trig") == ["trigger"]
    assert complete("manx", "serve", "--tls") == ["--tls-cert", "--tls-key"]


def test_every_command_has_a_man_page(tmp_path):
    manx("manual", tmp_path)
    assert {"manx.1", "manx-serve.1", "manx-key-rotate.1"} <= set(os.listdir(tmp_path))
    assert r"\-\-tls\-cert" in (tmp_path / "manx-serve.1").read_text()
