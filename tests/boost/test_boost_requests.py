"""Asking for boosts: by command, by metric and by schedule."""

import datetime
import json
import os
import socket
import time

import pytest
from support import eventually, manx
from support.boost import BOOSTED, IDLE, ON, RESTING, draw, primary, with_meter
from support.power import AS_FOUND, limits, policies

pytestmark = pytest.mark.usefixtures("strict_cpufreq")

BY_QUEUE = "metric = 'queue'\nstart = 10\nstop = 2\nhold_seconds = 1\n"


def request(text, workload="db"):
    return f"\n[[boost.request]]\nworkload = '{workload}'\n{text}\n"


def span(begins_in, seconds):
    times = [
        datetime.datetime.now() + datetime.timedelta(seconds=it)
        for it in (begins_in, begins_in + seconds)
    ]
    return "daily " + "-".join(f"{it:%H:%M:%S}" for it in times)


def test_cores_rest_at_the_sustained_frequency_and_a_request_raises_its_own(start_booster):
    booster = start_booster()
    booster.await_rest()
    assert booster.run("ask", "db").stdout.startswith("db runs at 3000 MHz on core")
    assert limits(booster.root) == (
        {RESTING, BOOSTED} if len(policies(booster.root)) > 1 else {BOOSTED}
    )
    shown = booster.run().stdout
    assert "The server draws 300 W, by its BMC, and its share is 500 W, as configured." in shown
    assert shown.split("GRANTED")[1].split()[3:7] == ["db", "db", "3000", "MHz"]
    assert "BUDGET LEFT" in manx("power", "--socket", booster.agent.socket).stdout

    booster.run("release", "db")
    assert limits(booster.root) == {RESTING}
    booster.run("ask", "db")
    assert booster.agent.stop() == 0
    assert limits(booster.root) == AS_FOUND


def test_a_dead_requesters_grant_lapses(start_booster):
    booster = start_booster("boost.max_mhz = 2450")
    booster.run("ask", "db", "--seconds", 2)
    assert booster.granted() == {"db": 2450}
    booster.await_rest()
    assert (booster.granted(), booster.status().requests) == ({}, [])


def test_a_metric_starts_at_one_threshold_and_stops_at_the_other(start_booster):
    booster = start_booster(request(BY_QUEUE))
    for value, expected in [(9, {}), (10, {"db": 3000}), (3, {"db": 3000})]:
        booster.run("report", "db", "queue", value)
        assert booster.granted() == expected
    time.sleep(1.5)
    assert booster.granted()
    assert json.loads(booster.run("report", "db", "queue", 2, "--json").stdout)["grants"]
    booster.await_rest()


def test_manx_report_feeds_a_latency_request(start_booster):
    booster = start_booster(request("metric = 'latency_us'\nstart = 900\nstop = 500"))
    manx("report", "db", 1000, "--socket", booster.agent.socket)
    eventually(booster.granted)


def test_the_agent_measures_utilisation(start_booster):
    spike = (
        "import sys, time\nend = time.time() + 4\nwhile time.time() < end: pass\nsys.stdin.read()"
    )
    by_load = request("metric = 'utilisation'\nstart = 12\nstop = 5\nhold_seconds = 0")
    booster = start_booster(by_load, code=spike)
    eventually(booster.granted)
    booster.await_rest()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_deployments_mean_starts_all_of_its_instances(start, start_booster):
    across = request(BY_QUEUE + "across = 'deployment'", "db*")
    booster = start_booster(across + primary("db2", start(IDLE)))
    booster.run("report", "db2", "queue", 0)
    booster.run("report", "db", "queue", 19)
    assert booster.granted() == {}
    booster.run("report", "db2", "queue", 1)
    assert booster.granted() == {"db": 3000, "db2": 3000}


def test_a_schedule_reserves_its_time_and_is_kept(start_booster):
    booster = start_booster()
    assert "db waits for daily" in booster.run("ask", "db", "--schedule", span(3, 3)).stdout
    reserved = max(it["reserved_seconds"] for it in booster.status().lifetime["budgets"])
    assert reserved == 7 * 3
    assert eventually(lambda: booster.status().grants)[0]["priority"] == "schedule"
    booster.await_rest()


def test_requests_that_cannot_be_kept_are_refused_with_the_reason(start_booster):
    booster = start_booster(request("name = 'peak'\nschedule = 'Mon-Fri 09:00-10:00'"))
    queue = ("--metric", "queue", "--start")
    for arguments, reason in [
        (
            ("ask", "db", "--schedule", "fri,sat 09:30-11:00"),
            '"peak" and "db" overlap at fri 09:30',
        ),
        (("ask", "db", "--schedule", "sat 00:00-24:00"), "scheduled for 29.0 hours a week"),
        (("ask", "db", "--schedule", "sat 9:00-9:00"), "it ends as it starts"),
        (("ask", "db", "--schedule", "caturday 9:00-9:30"), '"caturday" is not a day'),
        (("ask", "db", "--schedule", "sat 9:00-25:00"), '"25:00" is not a time of day'),
        (("ask", "db", *queue, 2, "--stop", 2), "less than `start`"),
        (("ask", "db", *queue, "nan", "--stop", 2), "not a finite number"),
        (("ask", "db", "--seconds", 0), "from 1 to 604800 seconds"),
        (("ask", "db", "--name", "peak"), "the configuration has a request named"),
        (("ask", "web"), 'no Primary named "web"'),
        (("release", "peak"), "remove it there"),
        (("release", "db"), "there is no request"),
        (("report", "db", "queue", 1), "no request follows db's queue"),
        (("power", 0), "1 to 100000 watts"),
    ]:
        assert reason in booster.refusal_of(*arguments)
    assert [it["ask"]["name"] for it in booster.status().requests] == ["peak"]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("boost.sustained_mhz = 2000", "set `boost.share_watts`, or join a `[rack]`"),
        ("boost = { sustained_mhz = 2, share_watts = 9 }", "are in MHz"),
        (ON + "boost.max_mhz = 2000", "must be above"),
        (ON + "boost.lifetime_percent = 0", "is above 0"),
        (request(BY_QUEUE), "need `boost.sustained_mhz`"),
        (ON + request(""), "needs a `metric` or a `schedule`"),
        (ON + request(BY_QUEUE) * 2, "give each a `name`"),
        (
            ON
            + request("schedule = '23:30-00:30'")
            + request("name = 'b'\nschedule = 'mon 0:00-0:10'"),
            "overlap at mon 00:00",
        ),
        (ON + "scale_out.webhook = 'ftp://x/secret'", "an http:// or https:// address"),
        (
            ON + "rack = { etcd = '127.0.0.1:1', name = 'a/b', limit_watts = 9, servers = 1 }",
            "`rack.name` must be",
        ),
        (ON + "rack = { etcd = '127.0.0.1:1', name = 'a', servers = 1 }", "limit_watts"),
    ],
)
def test_a_bad_configuration_is_refused(tmp_path, config, reason):
    (tmp_path / "manx.toml").write_text(config)
    done = manx("config", "check", tmp_path / "manx.toml", check=False)
    assert (done.returncode, reason in done.stderr) == (1, True), done.stderr


def test_the_socket_takes_the_same_commands_but_not_the_racks(start_booster):
    booster = start_booster()

    def send(**fields):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(str(booster.agent.socket))
            link.sendall(json.dumps({"version": 1, "request": "boost", **fields}).encode() + b"\n")
            return json.loads(link.makefile().readline())

    assert send(command="ask", ask={"workload": "db"})["boost"]["grants"][0]["khz"] == 3_000_000
    news = {"status": {"name": "a", "servers": 1}, "offer": [9999, 1e9], "deployments": {}}
    assert send(command="rack", news=news) == {"error": "only the agent hears from its rack"}


def test_a_reload_turns_it_off_and_on(start_booster):
    booster = start_booster()
    booster.run("ask", "db")
    config = booster.agent.config.read_text()
    booster.agent.config.write_text(config.replace(ON, ""))
    manx("reload", "--socket", booster.agent.socket)
    assert limits(booster.root) == AS_FOUND
    assert "boosting is off" in booster.refusal_of()
    booster.agent.config.write_text(config)
    manx("reload", "--socket", booster.agent.socket)
    booster.await_rest()


def test_a_table_driver_gets_only_frequencies_that_it_lists(tmp_path, start_booster):
    table = {"scaling_governor": "userspace", "scaling_setspeed": 2_600_000}
    table["scaling_available_frequencies"] = "3000000 2600000 1800000 1000000"
    booster = start_booster("boost.max_mhz = 2900", with_meter(tmp_path / "sysroot", **table))

    def speeds():
        return {
            int(eventually((it / "scaling_setspeed").read_text)) for it in policies(booster.root)
        }

    assert speeds() == {1_800_000}
    booster.run("ask", "db")
    assert max(speeds()) == 2_600_000
    draw(booster.root, 900)
    eventually(lambda: speeds() == {1_800_000})
