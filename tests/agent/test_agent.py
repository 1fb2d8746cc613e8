"""`manx agent` in the software tier, on processes of the test's own."""

import json
import os
import pty
import select
import socket
import subprocess
import time
from pathlib import Path

import pytest
from support import ECHO, eventually, manx

from manx_tools.cgroups import below
from manx_tools.node import MANX, Node
from manx_tools.processes import cpu_seconds, descendants

ALLOWED = os.sched_getaffinity(0)
FIRST, LAST = min(ALLOWED), max(ALLOWED)
SPIN = "while True: pass"
# Starts a child for each line of input.
PARENT = "import subprocess, sys\nfor _ in sys.stdin: subprocess.Popen(['sleep', '60'])"

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(os.geteuid() != 0 or len(ALLOWED) < 2, reason="needs root and two cores"),
]


def rules(primary, harvest, terms=""):
    return f"""
        primary = [{{ name = "web", pid = {primary.pid}, cpus = "{LAST}" {terms} }}]
        harvest = [{{ name = "job", pid = {harvest.pid} }}]
    """


def settings(pid):
    return (
        os.sched_getaffinity(pid),
        os.sched_getscheduler(pid),
        os.getpriority(os.PRIO_PROCESS, pid),
        Path(f"/proc/{pid}/cgroup").read_text(),
    )


def workload(agent, name):
    return next((each for each in agent.status()["workloads"] if each["name"] == name), None)


def fork(parent):
    before = set(descendants(parent.pid))
    parent.stdin.write(b"\n")
    parent.stdin.flush()
    return eventually(lambda: set(descendants(parent.pid)) - before).pop()


def test_harvest_yields_a_primarys_core_and_everything_is_put_back(start, start_agent):
    primary, harvest = start(SPIN), start(SPIN)
    os.sched_setaffinity(harvest.pid, {LAST})
    before = [settings(process.pid) for process in (primary, harvest)]
    agent = start_agent(rules(primary, harvest))
    assert os.sched_getaffinity(primary.pid) == os.sched_getaffinity(harvest.pid) == {LAST}
    used = [-cpu_seconds(process.pid) for process in (primary, harvest)]
    time.sleep(1)
    assert used[1] + cpu_seconds(harvest.pid) < 0.05 * (used[0] + cpu_seconds(primary.pid))
    assert "job has no core of its own" in agent.status()["notes"][0]

    assert agent.stop() == 0
    assert [settings(process.pid) for process in (primary, harvest)] == before
    assert f"manx-harvest-{harvest.pid}" not in [group.name for group in below()]
    assert not (agent.state_dir / "agent-journal.json").exists()
    assert not agent.socket.exists()


@pytest.mark.parametrize("remedy", ["restore", "restart"])
def test_a_crash_is_undone_even_for_children_born_after_it(start, start_agent, remedy):
    primary, harvest = start(PARENT), start(PARENT)
    before = settings(harvest.pid)
    agent = start_agent(rules(primary, harvest, ", buffer_cores = 1"))
    members = [primary.pid, harvest.pid, fork(primary), fork(harvest)]
    assert "is running" in manx("restore", "--state-dir", agent.state_dir, check=False).stderr
    agent.process.kill()
    agent.process.wait()
    members += [fork(primary), fork(harvest)]
    assert settings(members[-1])[:2] == (ALLOWED - {LAST}, os.SCHED_IDLE)

    if remedy == "restore":
        restored = json.loads(manx("restore", "--json", "--state-dir", agent.state_dir).stdout)
        assert (
            f"job: give thread {members[-1]} scheduling policy 0 and nice value 0"
            in restored["changes"]
        )
    else:
        start_agent()
    assert [settings(pid) for pid in members] == [before] * len(members)


def test_an_owners_later_pinning_is_kept(start, start_agent):
    primary, harvest = start(PARENT), start(PARENT)
    agent = start_agent(rules(primary, harvest))
    child = fork(harvest)
    eventually(lambda: workload(agent, "job")["threads"] == 2)
    os.sched_setaffinity(child, {FIRST})
    time.sleep(1.5)
    assert os.sched_getaffinity(child) == {FIRST}
    agent.stop()
    assert settings(child)[:2] == ({FIRST}, os.SCHED_OTHER)


def test_each_threads_own_nice_value_comes_back(start, start_agent):
    harvest = start(PARENT)
    members = [harvest.pid, fork(harvest), fork(harvest)]

    def nice_values():
        return [os.getpriority(os.PRIO_PROCESS, pid) for pid in members]

    for pid, nice in zip(members, (3, 19, 0), strict=True):
        os.setpriority(os.PRIO_PROCESS, pid, nice)
    agent = start_agent(f'harvest = [{{ name = "job", pid = {harvest.pid} }}]')
    members.append(fork(harvest))
    assert nice_values() == [19] * 4
    os.setpriority(os.PRIO_PROCESS, members[2], -5)
    eventually(lambda: nice_values() == [19] * 4)
    agent.stop()
    assert nice_values() == [3, 19, -5, 3]
    assert {os.sched_getscheduler(pid) for pid in members} == {os.SCHED_OTHER}


def test_real_time_harvest_work_is_made_idle_at_once_and_is_real_time_again_after(
    start, start_agent
):
    harvest = start(PARENT)
    os.sched_setscheduler(harvest.pid, os.SCHED_FIFO, os.sched_param(5))
    before = settings(harvest.pid)
    agent = start_agent(f'harvest = [{{ name = "job", pid = {harvest.pid} }}]')
    assert os.sched_getscheduler(harvest.pid) == os.SCHED_IDLE
    assert "cannot move" not in agent.log.read_text()
    assert agent.stop() == 0
    assert (settings(harvest.pid), os.sched_getparam(harvest.pid).sched_priority) == (before, 5)


def test_an_owner_may_pin_to_a_mask_that_the_agent_once_gave(start, start_agent):
    primary = start(PARENT)
    agent = start_agent(f'primary = [{{ name = "web", pid = {primary.pid}, cores = 1 }}]')
    given = os.sched_getaffinity(primary.pid)
    for cores in ({max(ALLOWED - given)}, given):
        os.sched_setaffinity(primary.pid, cores)
        eventually(lambda cores=cores: workload(agent, "web")["cores"] == str(*cores))
    agent.stop()
    assert os.sched_getaffinity(primary.pid) == given


def test_forking_work_does_not_keep_the_journal_busy(start, start_agent):
    harvest = start(PARENT)
    agent = start_agent(f'harvest = [{{ name = "job", pid = {harvest.pid} }}]')
    written = (agent.state_dir / "agent-journal.json").stat().st_mtime_ns
    fork(harvest)
    eventually(lambda: workload(agent, "job")["threads"] == 2)
    assert (agent.state_dir / "agent-journal.json").stat().st_mtime_ns == written


def test_harvest_that_cannot_be_flushed_after_gets_a_core_of_its_own(start, start_agent):
    primary, harvest = start(PARENT), start(PARENT)
    config = f"primary = [{{ pid = {primary.pid} }}]\nharvest = [{{ pid = {harvest.pid} }}]"
    agent = start_agent(config, lending="flush_l1d = true")
    assert not os.sched_getaffinity(primary.pid) & os.sched_getaffinity(harvest.pid)
    assert "need the module" in agent.status()["notes"][0]


def test_reported_latency_pauses_harvesting_which_then_resumes(start, start_agent):
    primary, harvest = start(PARENT), start(SPIN)
    agent = start_agent(
        rules(primary, harvest, ", latency_target_us = 1000") + "guard.relax_seconds = 1"
    )

    def after_reporting(latency_us):
        manx("report", "--socket", agent.socket, "web", latency_us)
        return workload(agent, "web")["lending"]["is_paused"], os.sched_getaffinity(harvest.pid)

    eventually(lambda: after_reporting(9000) == (True, ALLOWED - {LAST}))
    used = cpu_seconds(harvest.pid)
    eventually(lambda: after_reporting(400) == (False, ALLOWED))
    assert cpu_seconds(harvest.pid) > used
    refused = manx("report", "--socket", agent.socket, "job", 5, check=False)
    assert 'no Primary named "job"' in refused.stderr


def test_run_queue_delay_pauses_harvesting(start, start_agent):
    primary, harvest = start("import time\nwhile True: time.sleep(0.001)"), start(SPIN)
    agent = start_agent(rules(primary, harvest, ", max_delay_us = 300") + "guard.relax_seconds = 1")
    # A real-time neighbour makes the Primary wait, in bursts of 5 ms.
    neighbour = start(
        f"import os, time\nos.sched_setaffinity(0, {{{LAST}}})\n"
        "os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))\n"
        "while True:\n end = time.monotonic() + 0.005\n"
        " while time.monotonic() < end: pass\n time.sleep(0.002)"
    )
    eventually(lambda: workload(agent, "web")["lending"]["is_paused"])
    neighbour.kill()
    eventually(lambda: os.sched_getaffinity(harvest.pid) == ALLOWED)
    assert "web: the guard lends 0 of 1 cores" in agent.log.read_text()


def test_the_function_server_is_a_primary_of_the_system_agent(
    start, start_agent, start_node, monkeypatch
):
    primary = start(PARENT)
    agent = start_agent(f'primary = [{{ pid = {primary.pid}, cpus = "{LAST}" }}]')
    monkeypatch.setenv("MANX_AGENT_SOCKET", str(agent.socket))
    node = start_node()
    node.deploy("cores", "import os\ndef main(_): return {'cores': list(os.sched_getaffinity(0))}")
    assert (
        set(node.result("cores")["cores"])
        == os.sched_getaffinity(node.process.pid)
        == ALLOWED - {LAST}
    )
    assert workload(agent, "functions")["role"] == "primary"
    assert not (node.data_dir / "agent.sock").exists()

    agent.stop()
    eventually(lambda: node.metric("manx_cores") == len(ALLOWED))
    agent.start()
    eventually(lambda: node.metric("manx_cores") == len(ALLOWED) - 1)
    node.stop()
    eventually(lambda: not workload(agent, "functions"))


def test_a_server_moves_to_a_later_agent_and_takes_the_terms_of_its_rule(
    start_agent, start_node, monkeypatch, tmp_path
):
    monkeypatch.setenv("MANX_AGENT_SOCKET", str(tmp_path / "agent/agent.sock"))
    node = start_node()
    agent = start_agent(f'primary = [{{ pid = {node.process.pid}, cpus = "{LAST}" }}]')
    eventually(lambda: (workload(agent, "functions") or {}).get("cores") == str(LAST))
    eventually(lambda: node.metric("manx_cores") == 1)
    eventually(lambda: agent.status()["notes"] == [])
    agent.stop()
    eventually(lambda: node.metric("manx_cores") == len(ALLOWED))


def test_a_server_starts_in_the_folder_of_the_system_agents_journal(
    start, start_agent, tmp_path, monkeypatch
):
    harvest = start(SPIN)
    agent = start_agent(f"harvest = [{{ pid = {harvest.pid} }}]")
    monkeypatch.setenv("MANX_AGENT_SOCKET", str(agent.socket))
    (tmp_path / "node").mkdir()
    (tmp_path / "node/data").symlink_to(agent.state_dir)
    assert (agent.state_dir / "agent-journal.json").exists()
    with Node(tmp_path / "node"):
        assert os.sched_getscheduler(harvest.pid) == os.SCHED_IDLE


def test_an_embedded_agent_manages_only_what_it_is_told_to(start, start_node):
    plain = start_node()
    plain.deploy("echo", ECHO)
    status = json.loads(plain.cli("status", "--json").stdout)
    assert [each["name"] for each in status["workloads"]] == ["functions"]

    harvest = start(SPIN)
    before = settings(harvest.pid)
    node = start_node(f"lending.module = false\nharvest = [{{ pid = {harvest.pid} }}]")
    assert os.sched_getscheduler(harvest.pid) == os.SCHED_IDLE
    node.crash()
    manx("restore", "--state-dir", node.data_dir)
    assert settings(harvest.pid) == before
    node.start()
    assert f"pid-{harvest.pid}" in node.cli("status").stdout
    node.stop()
    assert settings(harvest.pid) == before


def test_top_shows_each_cores_owner_and_gives_the_terminal_back(start, start_agent):
    agent = start_agent(rules(start(SPIN), start(SPIN)))

    def rows():
        frame = manx("top", "--socket", agent.socket, "--count", 1).stdout
        return {line.split()[0]: line.split()[2:5] for line in frame.splitlines() if line}

    eventually(lambda: rows()[str(LAST)] == ["primary", "web", "web"])
    lines = manx("top", "--socket", agent.socket, "-n2", "-d0.3", "--json").stdout.splitlines()
    assert [json.loads(line)["tier"] for line in lines] == ["software"] * 2
    eventually(lambda: agent.status()["cores"][LAST]["primary_percent"] > 30)

    master, terminal = pty.openpty()
    command = [MANX, "top", "--socket", agent.socket]
    streams = dict.fromkeys(("stdin", "stdout"), terminal)
    subprocess.run(["stty", "rows", "200", "cols", "120"], stdin=terminal, check=True)
    with subprocess.Popen(command, start_new_session=True, **streams) as top:
        shown = bytearray()

        def has_shown(text):
            while select.select([master], [], [], 0)[0]:
                shown.extend(os.read(master, 65536))
            return text in shown

        eventually(lambda: has_shown(b"q quits"))
        os.write(master, b"q")
        assert top.wait(10) == 0
    assert has_shown(b"OWNER")
    assert shown.endswith(b"\x1b[?1049l")
    os.close(master)
    os.close(terminal)


def test_the_socket_is_private_and_survives_bad_requests(start_agent, tmp_path):
    agent = start_agent()
    assert agent.socket.stat().st_mode & 0o777 == 0o600

    def ask(line):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(agent.socket))
            client.sendall(line + b"\n")
            return json.loads(client.makefile().readline())

    assert "bad request" in ask(b"\xff{")["error"]
    assert "version 1, not 2" in ask(b'{"version": 2, "request": "status"}')["error"]
    assert "shorter than" in ask(b"[" * 2**21)["error"]
    assert ask(b'{"version": 1, "request": "status"}')["status"]["tier"] == "software"

    second = manx(
        "agent",
        "--socket",
        agent.socket,
        "--state-dir",
        tmp_path / "second",
        "--config",
        agent.config,
        check=False,
    )
    assert "another agent is running" in second.stderr
    assert "no agent answers" in manx("status", "--socket", tmp_path / "none", check=False).stderr
