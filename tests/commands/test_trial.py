"""`manx trial`, on this machine and on fakes of the hardware that it lacks."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from support import eventually, is_alive, manx
from support.boost import with_meter
from support.cache import CPUS, xeon
from support.power import AS_FOUND, SLOWEST, count, limits, zone

from manx_tools.clocks import with_clocks
from manx_tools.node import MANX
from manx_tools.processes import descendants

pytestmark = [
    pytest.mark.alone,
    pytest.mark.usefixtures("strict_cpufreq"),
    pytest.mark.skipif(len(CPUS) < 2 or os.geteuid() != 0, reason="needs root and two cores"),
]


def words(folder, *more):
    files = ("--state-dir", folder / "state", "--html", folder / "trial.html")
    brief = ("--rounds", "1", "--seconds", "0.6", "--python", sys.executable)
    return ["trial", *files, *brief, *more]


def trial(folder, *more, check=True):
    done = manx(*words(folder, "--json", "--yes", *more), check=check)
    assert (done.returncode == 0) == check
    report = json.loads(done.stdout)
    return report, {it["name"]: it for it in report["mechanisms"]}


def medians(outcome, name):
    (figure,) = (it for it in outcome["figures"] if it["name"] == name)
    return {case: it["median"] for case, it in figure["values"].items()}


def test_it_asks_first_and_silence_is_no(tmp_path):
    root = with_clocks(tmp_path / "sysroot")
    for answer in ("", "no\n"):
        done = manx(*words(tmp_path, "--sysroot", root), input=answer, check=False)
        assert "frequency limits" in done.stderr
        assert (done.returncode, "nothing was changed" in done.stderr) == (1, True)
        assert os.listdir(tmp_path) == ["sysroot"]


def test_lending_is_measured_and_each_figure_has_a_tier_or_a_reason(tmp_path):
    done = manx(*words(tmp_path, "--only", "lending", "--json"), input="Y\r\n")
    (lending,) = json.loads(done.stdout)["mechanisms"]
    assert set(medians(lending, "p99 µs")) == {"alone", "off", "on"}
    assert all(100 < it < 1000 * len(CPUS) for it in medians(lending, "requests/s").values())
    assert min(medians(lending, "job's MiB/s").values()) > 0
    missing = [name for names in lending["unavailable"].values() for name in names]
    assert {"watts", "IPC", "memory MB/s"} <= {*missing, *(it["name"] for it in lending["figures"])}
    page = (tmp_path / "trial.html").read_text()
    assert f"<td>p99 µs</td><td>{lending['tier']}</td>" in page
    assert "<svg" in page


def test_regions_and_tiles_come_into_force_and_resctrl_is_left_as_found(tmp_path, server):
    machine = server(xeon())
    before = machine.resctrl.snapshot()
    report, tried = trial(tmp_path, "--sysroot", machine.root, "--only", "regions,tiles,boost")
    assert {it["name"]: it["tier"] for it in tried.values()} == dict.fromkeys(
        ("regions", "tiles"), "hardware"
    )
    assert "not of this machine" in report["method"]
    assert "no cpufreq driver" in report["skipped"][0]["reason"]
    assert (machine.resctrl.snapshot(), machine.served.refusals) == (before, [])


def test_frequencies_move_and_rapl_is_read_beside_them(tmp_path):
    root, ended = with_meter(tmp_path / "sysroot", base_frequency=2_000_000), threading.Event()
    zone(root, ":0", "package-0")

    def draw():
        """50 W with a core held to the lowest frequency, and otherwise 100 W."""
        uj, then = 0, time.monotonic()
        while not ended.wait(0.005):
            step, then = time.monotonic() - then, time.monotonic()
            uj += round(step * (50e6 if SLOWEST & limits(root) else 100e6))
            count(root, ":0", uj)

    threading.Thread(target=draw).start()
    try:
        flags = ("--only", "frequency,boost", "--share-watts", "500")
        report, tried = trial(tmp_path, "--sysroot", root, *flags)
    finally:
        ended.set()
    watts = medians(tried["frequency"], "watts")
    assert watts["off"] == pytest.approx(100, rel=0.25)
    assert watts["on"] < 125
    assert "at 2000 MHz" in tried["boost"]["method"]
    assert (limits(root), report["not_restored"]) == (AS_FOUND, [])


def test_a_mechanism_that_never_came_on_gets_no_figures(tmp_path):
    root = with_meter(tmp_path / "sysroot", watts=600)
    flags = ("--only", "boost", "--sustained-mhz", "2000", "--share-watts", "500")
    _, tried = trial(tmp_path, "--sysroot", root, *flags, check=False)
    assert (tried["boost"]["figures"], "in force" in tried["boost"]["failure"]) == ([], True)
    assert "share of power" in (tmp_path / "trial.html").read_text()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_however_it_ends_its_settings_and_processes_go(tmp_path, ending):
    root = with_meter(tmp_path / "sysroot", base_frequency=2_000_000)
    flags = ("--sysroot", root, "--yes", "--only", "boost", "--share-watts", "500")
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([MANX, *words(tmp_path, *flags)], env=env) as process:
        eventually(lambda: limits(root) != AS_FOUND)
        family = descendants(process.pid)
        process.send_signal(ending)
    assert process.returncode != 0
    eventually(lambda: not any(map(is_alive, family)))
    assert limits(root) == AS_FOUND


def test_a_setting_that_another_program_changes_is_reported(tmp_path):
    root = with_clocks(tmp_path / "sysroot")
    zone(root, ":0", "package-0", constraint_0_name="long_term")
    limit = root / "sys/class/powercap/intel-rapl:0/constraint_0_power_limit_uw"
    limit.write_text("90000000")
    flags = ("--sysroot", root, "--yes", "--only", "lending")
    with subprocess.Popen([MANX, *words(tmp_path, *flags)], stdout=subprocess.PIPE) as process:
        eventually(lambda: descendants(process.pid))
        limit.write_text("80000000")
        assert b"was 90 W, and is 80 W" in process.stdout.read()
    assert process.returncode == 1


def test_it_does_not_run_beside_an_agent(tmp_path, start_agent):
    env = {"MANX_AGENT_SOCKET": str(start_agent().socket)}
    assert "stop it first" in manx(*words(tmp_path, "--yes"), env=env, check=False).stderr
