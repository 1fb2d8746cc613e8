"""Boosts within a share of power and each core's lifetime, across crashes."""

import json
import os
import shutil
import threading
import time

import pytest
from support import STORED, eventually, manx
from support.boost import BOOSTED, METER, draw, speed_select, webhook, with_meter
from support.power import AS_FOUND, count, limits, zone

from manx_tools.clocks import with_clocks, write_tree

pytestmark = pytest.mark.usefixtures("strict_cpufreq")

WEEK = 7 * 86_400
LIMIT = "sys/class/powercap/intel-rapl:0/constraint_0_power_limit_uw"


def lasting(seconds):
    return f"boost.lifetime_percent = {100 * seconds / WEEK}\n"


@pytest.fixture
def rapl(tmp_path):
    """A sysroot with no BMC, whose one package draws 100 W under a limit of 400 W."""
    root, done = with_clocks(tmp_path / "sysroot"), threading.Event()
    limit = {"constraint_0_name": "long_term", "constraint_0_power_limit_uw": 400_000_000}
    zone(root, ":0", "package-0", enabled=1, **limit)

    def run():
        began = time.monotonic()
        while not done.wait(0.005):
            count(root, ":0", int((time.monotonic() - began) * 100e6))

    thread = threading.Thread(target=run)
    thread.start()
    yield root
    done.set()
    thread.join()


def test_with_no_reading_there_is_no_boost(start_booster):
    booster = start_booster()
    booster.run("ask", "db")
    shutil.rmtree(booster.root / METER)
    booster.await_rest()
    assert booster.refused() == {"db": "no_reading"}
    assert "nothing is boosted: there is no power reading" in booster.run().stdout
    booster.run("power", 320)
    assert (booster.status().draw, booster.granted()) == ([320, "fed"], {"db": 3000})


def test_a_machine_with_no_turbo_range_says_so(tmp_path, start_booster):
    booster = start_booster(root=with_meter(tmp_path / "sysroot", scaling_max_freq=2_000_000))
    assert "cannot be set above the sustained" in booster.run("ask", "db").stdout


def test_rapl_counts_only_with_a_margin(rapl, start_booster):
    booster = start_booster(root=rapl)
    eventually(lambda: booster.agent.status()["power"]["tier"] == "hardware")
    assert "there is no reading" in booster.run("ask", "db").stdout


def test_rapl_is_the_backstop_of_a_boost_and_after_capping(rapl, start_booster):
    def limit():
        return int(eventually((rapl / LIMIT).read_text)) / 1e6

    booster = start_booster("boost.margin_watts = 250", rapl)
    assert eventually(lambda: booster.status().draw)[1] == "rapl"
    assert limit() == 400
    booster.run("ask", "db")
    eventually(lambda: 240 <= limit() <= 250)
    booster.run("release", "db")
    eventually(lambda: limit() == 400)
    booster.run("capping")
    eventually(lambda: 240 <= limit() <= 250)
    booster.agent.stop()
    assert limit() == 400


def test_a_boost_gets_what_the_share_leaves_and_its_refusal_is_sent_on(tmp_path, start_booster):
    with webhook(failures=1) as (url, notices):
        config = f"boost.core_watts = 50\nscale_out.webhook = '{url}'\nserver.node_name = 'n7'"
        booster = start_booster(config, with_meter(tmp_path / "sysroot", 470))
        booster.run("ask", "db")
        assert 2000 < booster.granted()["db"] < 3000
        draw(booster.root, 600)
        eventually(lambda: booster.refused() == {"db": "power"})
        eventually(lambda: len(notices) == 2)
    why = "the server's share of power is used up"
    sent = {"version": 1, "server": "n7", "workload": "db", "reason": "power", "in_seconds": 0}
    assert notices == [sent | {"why": why}] * 2
    log = booster.agent.log.read_text()
    assert ("took no signal" in log, "secret-path" in log) == (True, False)


def test_it_explores_above_its_share_until_it_is_warned_or_capped(tmp_path, start_booster):
    for alert in ("warning", "capping"):
        booster = start_booster("boost.explore = true", with_meter(tmp_path / "sysroot", 505))
        booster.run("ask", "db")
        eventually(booster.granted)
        assert booster.status().extra_watts == 20
        booster.run(alert)
        assert booster.status().extra_watts == 0
        booster.await_rest()
        booster.agent.stop()


def test_a_budget_that_will_run_out_is_signalled_ahead_and_then_ends_the_boost(start_booster):
    booster = start_booster(lasting(7), cores=len(os.sched_getaffinity(0)))
    booster.run("ask", "db")
    (signal,) = eventually(lambda: booster.status().signals)
    assert (signal["reason"], signal["in_seconds"] > 0) == ("lifetime", True)
    booster.await_rest()
    assert booster.refused() == {"db": "lifetime"}
    left = booster.least_left()
    assert 0 <= left <= 2

    booster.agent.stop()
    booster.agent.start()
    assert booster.least_left() == left
    assert "lifetime budget is spent" in booster.run("ask", "db").stdout


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_workload_moves_to_less_worn_cores(start_booster):
    booster = start_booster(lasting(8))
    booster.run("ask", "db")
    (first,) = booster.status().grants
    eventually(lambda: [it for it in booster.status().grants if it["cores"] != first["cores"]])
    pid = int(booster.agent.config.read_text().split("pid = ")[1].split()[0])
    eventually(lambda: int(first["cores"]) not in os.sched_getaffinity(pid))


def test_a_crash_is_charged_until_the_cores_are_put_back(start_booster):
    booster = start_booster(lasting(1000))
    booster.run("ask", "db")
    began = time.monotonic()
    booster.agent.process.kill()
    time.sleep(2)
    assert BOOSTED in limits(booster.root)
    manx("restore", "--state-dir", booster.agent.state_dir)
    boosted = time.monotonic() - began
    assert limits(booster.root) == AS_FOUND
    time.sleep(3)
    booster.agent.start()
    assert 2 <= 1000 - booster.least_left() <= boosted + 2


def test_the_files_of_version_1_open_and_no_date_renews_the_budget(start_booster, monkeypatch):
    booster = start_booster()
    for zone_name in ("Pacific/Kiritimati", "Etc/GMT+12"):
        booster.agent.stop()
        shutil.copytree(STORED / "boost-1", booster.agent.state_dir, dirs_exist_ok=True)
        os.utime(booster.agent.state_dir / "boost-ledger.json", (0, 0))
        monkeypatch.setenv("TZ", zone_name)
        booster.agent.start()
        ledger = json.loads((booster.agent.state_dir / "boost-ledger.json").read_text())["ledger"]
        # It is from another boot, which ended with core 0 boosted.
        uptime = time.clock_gettime(time.CLOCK_BOOTTIME)
        if uptime < WEEK - 2000:
            assert ledger["cores"][0] == {"carried_seconds": 500, "spent_seconds": 40_030}
        assert ledger["age_seconds"] == pytest.approx((1000 + uptime) % WEEK, abs=30)
    refusal = booster.refusal_of("ask", "db", "--schedule", "mon 00:00-00:10")
    assert "at mon 00:00 the server usually draws 500 W" in refusal


@pytest.mark.parametrize(
    ("text", "problem"), [('{"version": 1, "led', "is damaged"), ('{"version": 2}', "has format 2")]
)
def test_a_ledger_that_cannot_be_read_is_kept_and_nothing_is_boosted(start_booster, text, problem):
    booster = start_booster()
    booster.agent.stop()
    ledger = booster.agent.state_dir / "boost-ledger.json"
    ledger.write_text(text)
    booster.agent.start()
    booster.run("ask", "db")
    assert booster.refused() == {"db": "no_ledger"}
    assert problem in booster.run().stdout
    assert ledger.read_text() == text
    ledger.unlink()
    eventually(booster.granted)


def test_speed_select_favours_boosted_cores_and_is_put_back(tmp_path, start_booster, monkeypatch):
    classes = speed_select(tmp_path / "bin", monkeypatch)
    root = write_tree(with_meter(tmp_path / "sysroot"), {"dev/isst_interface": ""})
    booster = start_booster(root=root)
    for command, expected in [("ask", [0]), ("release", [3]), ("ask", [0])]:
        booster.run(command, "db")
        assert classes() == expected
    booster.agent.process.kill()
    booster.agent.process.wait()
    manx("restore", "--state-dir", booster.agent.state_dir)
    assert classes() == [3]
