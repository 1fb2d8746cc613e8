"""How the agent explains itself: `manx why`, warnings, metrics and `manx top`."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import STORED, eventually, manx, needs_root

from manx_tools.agent import Agent
from manx_tools.daemon import free_port
from manx_tools.node import MANX, ROOT, find_program

IDLE, SPIN = "input()", "while True: pass"

pytestmark = [pytest.mark.alone, needs_root]


@pytest.fixture
def agent(start, start_agent):
    port = free_port()
    agent = start_agent(f"""
        agent.metrics_listen = "127.0.0.1:{port}"
        primary = [{{ name = 'web "1"', pid = {start(IDLE).pid}, latency_target_us = 2000 }}]
        harvest = [{{ name = "job", pid = {start(SPIN).pid} }}]
    """)
    agent.port = port
    return agent


def report(agent, latency_us):
    manx("report", "--socket", agent.socket, 'web "1"', latency_us)


def why(*flags):
    return json.loads(manx("why", "--json", *flags).stdout)


def scrape(port, path="/metrics"):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=20) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return [sample for family in families for sample in family.samples]


def test_a_missed_target_is_a_warning_even_with_no_job_to_blame(start, start_agent):
    rule = f"name = 'web \"1\"', pid = {start(IDLE).pid}, latency_target_us = 2000"
    agent = start_agent(f"primary = [{{ {rule} }}]")
    report(agent, 200_000)
    shown = manx("status", "--socket", agent.socket).stdout
    assert "over target" in shown
    assert 'warning: web "1" is missing its target: the reported latency was 200.0 ms' in shown
    told = eventually(lambda: why("--socket", agent.socket))
    assert [(it["value"], it["limit"], it["culprit"]) for it in told] == [(200_000, 2000, None)]
    report(agent, 500)
    assert agent.status()["warnings"] == []


def test_a_job_that_is_not_running_is_not_blamed(start, start_agent):
    agent = start_agent(f"""
        primary = [{{ name = 'web "1"', pid = {start(IDLE).pid}, latency_target_us = 2000 }}]
        harvest = [{{ name = "job", pid = {start(IDLE).pid} }}]
    """)
    # The job has started, and the guard has had a round and a tick to see that it is asleep.
    time.sleep(3)
    report(agent, 200_000)
    assert eventually(lambda: why("--socket", agent.socket))[0]["culprit"] is None
    for _ in range(5):
        report(agent, 200_000)
        time.sleep(0.3)
    assert "Harvest work seemed idle" in manx("why", "--socket", agent.socket).stdout


def test_an_episode_is_logged_and_is_told_after_a_restart_or_with_no_agent(agent):
    report(agent, 200_000)
    eventually(lambda: why("--socket", agent.socket))
    eventually(lambda: report(agent, 100) or why("--socket", agent.socket)[0]["end"])
    [episode] = why("--socket", agent.socket)
    assert (episode["resource"], episode["culprit"], episode["helped"]) == ("cpu", "job", True)
    agent.stop()
    assert "The likely culprit was job" in agent.log.read_text()
    assert why("--state-dir", agent.state_dir) == [episode]
    agent.start()
    assert why("--socket", agent.socket, 'web "1"', "--since", "10m") == [episode]
    assert why("--socket", agent.socket, "--since", "2200-01-01") == []
    assert "There are some of web" in manx("why", "--socket", agent.socket, "db").stdout
    assert "That helped: it fell to 100 µs" in manx("why", "--socket", agent.socket).stdout


@pytest.mark.parametrize(
    ("since", "count"),
    [
        ("2026-01-01", 2),
        ("2026-12-31 12:00", 1),
        ("2026-12-31T13:00:00+01:00", 1),
        ("100 years ago", 2),
        ("1s", 0),
        ("9:30", 0),
    ],
)
def test_the_first_format_of_the_history_is_read_since_a_time(since, count):
    assert len(why("--state-dir", STORED / "guard-1", "--since", since)) == count


@pytest.mark.parametrize("since", ["10", "yesterdayish", "25:00", ""])
def test_a_time_that_is_unclear_is_refused(since):
    assert "such as 10m" in manx("why", "--since", since, check=False).stderr


def test_a_damaged_history_is_set_aside_and_the_agent_starts(agent):
    agent.stop()
    (agent.state_dir / "episodes.json").write_text("{")
    assert "cannot read" in manx("why", "--state-dir", agent.state_dir, check=False).stderr
    agent.start()
    assert (agent.state_dir / "episodes.unreadable").read_text() == "{"


def test_the_history_keeps_its_latest_thousand(agent):
    agent.stop()
    stored = json.loads((STORED / "guard-1/episodes.json").read_text())
    stored["episodes"] *= 500
    (agent.state_dir / "episodes.json").write_text(json.dumps(stored))
    agent.start()
    report(agent, 200_000)
    eventually(lambda: why("--socket", agent.socket)[-1]["primary"] == 'web "1"')
    assert len(why("--socket", agent.socket)) == 1000


def test_metrics_cover_each_workload_and_all_that_the_alerts_and_panels_use(agent):
    def values():
        report(agent, 200_000)
        return {(it.name, it.labels.get("workload")): it.value for it in scrape(agent.port)}

    eventually(lambda: values().get(("manx_guard_step", 'web "1"')))
    eventually(lambda: values()["manx_workload_cpu_seconds_total", "job"] > 0)
    seen = values()
    assert seen["manx_reported_latency_seconds", 'web "1"'] == 0.2
    assert seen["manx_latency_target_seconds", 'web "1"'] == 0.002
    assert seen["manx_pressure_ratio", 'web "1"'] == 100
    files = [ROOT / "deploy" / name for name in ("alerts.yaml", "grafana-agent.json")]
    used = set(re.findall(r"manx_[a-z_]+", " ".join(file.read_text() for file in files)))
    assert len(used) > 8
    assert used <= {name for name, _ in seen}
    with pytest.raises(urllib.error.HTTPError, match="404"):
        scrape(agent.port, "/")


def test_prometheus_accepts_the_alert_rules():
    subprocess.run(
        [find_program("promtool"), "check", "rules", ROOT / "deploy/alerts.yaml"], check=True
    )


def test_a_reload_moves_the_metrics_unless_the_new_address_is_taken(agent):
    def move_to(port):
        config = re.sub(r"(?<=127.0.0.1:)\d+", str(port), agent.config.read_text())
        agent.config.write_text(config)
        return manx("reload", "--socket", agent.socket, check=False).stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot serve metrics on" in move_to(taken.getsockname()[1])
    assert scrape(agent.port)
    assert move_to(port := free_port()) == ""
    assert scrape(port)


def test_an_agent_whose_metrics_address_is_taken_starts_and_listens_once_it_is_free(start_agent):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        agent = start_agent(f'agent.metrics_listen = "127.0.0.1:{port}"')
        assert "cannot serve metrics on" in agent.status()["warnings"][0]
    eventually(lambda: agent.status()["warnings"] == [])
    assert scrape(port)


def test_the_status_shows_a_job_that_its_user_has_paused(tmp_path):
    job = [MANX, "batch", "--name", "resting", "--", "cat"]

    def row():
        lines = manx("status", "--socket", agent.socket).stdout.splitlines()
        return next((line for line in lines if line.startswith("resting")), "")

    with (
        Agent(tmp_path, "lending.module = false") as agent,
        subprocess.Popen(job, stdin=subprocess.PIPE),
    ):
        assert "paused" not in eventually(row)
        manx("job", "pause", "resting")
        shown = row()
        manx("job", "resume", "resting")
        assert "paused" in shown
        assert "paused" not in row()


def test_a_job_does_not_inherit_the_losses_of_the_last_with_its_name(start, tmp_path):
    config = f"""
        primary = [{{ name = 'web "1"', pid = {start(IDLE).pid}, latency_target_us = 2000 }}]
        lending.module = false
        guard.relax_seconds = 60
    """
    job = (MANX, "batch", "--name", "again", "--", "sh", "-c", "timeout 1.5 yes >/dev/null")
    with Agent(tmp_path, config) as agent:
        for _ in range(3):
            with subprocess.Popen(job, stderr=subprocess.PIPE, text=True) as running:
                time.sleep(0.7)
                # A further step would freeze the job.
                is_held_back = agent.status()["workloads"][0]["lending"]["is_paused"]
                report(agent, 100 if is_held_back else 9000)
                said = running.stderr.read()
        ran, slowed = (re.search(rf"{verb} for ([\d.]+) s", said) for verb in ("ran", "slowed it"))
        assert 0 < float(slowed[1]) <= float(ran[1]) + 0.2, said


def test_a_job_with_a_primarys_name_is_told_apart_from_it(start, tmp_path):
    config = f"primary = [{{ name = 'twin', pid = {start(IDLE).pid} }}]\nlending.module = false"
    job = [MANX, "batch", "--name", "twin", "--", "cat"]
    with Agent(tmp_path, config) as agent, subprocess.Popen(job, stdin=subprocess.PIPE):
        eventually(
            lambda: {"twin", "twin (2)"} <= {it["name"] for it in agent.status()["workloads"]}
        )


def test_a_mistyped_state_folder_is_not_taken_for_a_clean_one(tmp_path):
    assert "is not a folder" in manx("restore", "--state-dir", tmp_path / "x", check=False).stderr


def test_top_shows_work_that_no_rule_names(start, start_agent):
    core = max(os.sched_getaffinity(0))
    agent = start_agent()
    os.sched_setaffinity(start(SPIN).pid, {core})

    def shown():
        return next(it for it in agent.status()["cores"] if it["core"] == core)

    eventually(lambda: shown()["other_percent"] > 80 and shown()["running"] == "other")
    eventually(lambda: "o" * 15 in manx("top", "--socket", agent.socket, "--count", 1).stdout)
