"""`manx trial`, on this machine and on fakes of the hardware that it lacks."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from support import eventually, is_alive, manx
from support.boost import with_meter
from support.cache import CPUS, xeon
from support.power import AS_FOUND, SLOWEST, count, limits, zone

from manx_tools import cgroups, tour
from manx_tools.clocks import with_clocks
from manx_tools.daemon import free_port
from manx_tools.node import MANX
from manx_tools.processes import descendants

pytestmark = [
    pytest.mark.alone,
    pytest.mark.usefixtures("strict_cpufreq"),
    pytest.mark.skipif(len(CPUS) < 2 or os.geteuid() != 0, reason="needs root and two cores"),
]


def words(folder, *more):
    files = ("--state-dir", folder / "state", "--html", folder / "trial.html")
    brief = ("--rounds", "1", "--python", sys.executable)
    if "--seconds" not in more:
        brief += ("--seconds", "0.6")
    return ["trial", *files, *brief, *more]


def trial(folder, *more, check=True):
    done = manx(*words(folder, "--json", "--yes", *more), check=check)
    assert (done.returncode == 0) == check
    report = json.loads(done.stdout)
    return report, {it["name"]: it for it in report["mechanisms"]}


def medians(outcome, name):
    (figure,) = (it for it in outcome["figures"] if it["name"] == name)
    return {case: it["median"] for case, it in figure["values"].items()}


def groups_left():
    return [group for group in cgroups.below() if group.name.startswith("manx-trial-")]


def own_redis(folder, *more):
    """The flag for a Redis, whose shell stays and notes its id, and a client's command."""
    port = free_port()
    server = f"redis-server --bind 127.0.0.1 --port {port} --dir {folder} --save ''"
    service = f"{server} {' '.join(more)} & echo $! >>{folder}/pids; wait $!"
    return ("--service", service), f"redis-cli -e -p {port}"


def services_left(folder):
    return [pid for pid in map(int, (folder / "pids").read_text().split()) if is_alive(pid)]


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


def test_a_hog_kills_the_service_only_without_the_guard(tmp_path):
    _, tried = trial(tmp_path, "--only", "memory", "--seconds", "2")
    assert tried["memory"]["service_kills"] == {"off": 1}
    told = [(it["resource"], it["culprit"], it["action"]) for it in tried["memory"]["episodes"]]
    assert ("memory", "trial-job", "killed it") in told
    assert "killed the service in 1 round" in (tmp_path / "trial.html").read_text()
    assert groups_left() == []


def test_a_flood_is_measured_and_leaves_no_file(tmp_path):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk:
        _, tried = trial(tmp_path, "--only", "disk", "--disk", disk)
        assert (os.listdir(disk), groups_left()) == ([], [])
    assert set(medians(tried["disk"], "p99 µs")) == {"alone", "off", "on"}
    assert medians(tried["disk"], "job's MiB/s")["off"] > 0


@pytest.mark.parametrize(("disk", "why"), [("/dev/shm", "in memory"), (MANX, "not a folder")])
def test_only_a_folder_on_a_disk_is_flooded(tmp_path, disk, why):
    report, tried = trial(tmp_path, "--only", "disk", "--disk", disk)
    assert (tried, why in report["skipped"][0]["reason"]) == ({}, True)


def test_the_operators_service_is_started_for_each_run_and_its_load_is_timed(tmp_path):
    service, client = own_redis(tmp_path)
    _, tried = trial(tmp_path, "--only", "lending", *service, "--load", f"sleep .05; {client} ping")
    assert all(it > 50_000 for it in medians(tried["lending"], "p50 µs").values())
    assert len((tmp_path / "pids").read_text().split()) == 3
    assert (services_left(tmp_path), groups_left()) == ([], [])


def test_a_killed_service_is_a_result_and_printed_latencies_are_used(tmp_path):
    service, client = own_redis(tmp_path)
    load = f"{client} setrange data {300 << 20} x && printf 'latency_us %s\\n' 7 7 9.5"
    _, tried = trial(tmp_path, "--only", "memory", "--seconds", "2", *service, "--load", load)
    assert tried["memory"]["service_kills"] == {"off": 1}
    assert medians(tried["memory"], "p50 µs") == pytest.approx({"alone": 7, "on": 7})
    assert medians(tried["memory"], "p99 µs")["on"] == pytest.approx(9.5)


@pytest.mark.parametrize(
    ("service", "load", "why"),
    [
        ("echo no port >&2; exit 3", "false", "the service failed: no port"),
        ("sleep 60 &", "true", "keep it in the foreground"),
        ("sleep 60", "no-such-command", "no-such-command: not found"),
        ("sleep 60", "mkdir once", "the load failed: mkdir"),
        ("sleep 60", "echo latency_us soon", 'printed "soon"'),
    ],
)
def test_a_command_that_fails_is_named(tmp_path, monkeypatch, service, load, why):
    monkeypatch.chdir(tmp_path)
    flags = ("--only", "lending", "--service", service, "--load", load)
    _, tried = trial(tmp_path, *flags, check=False)
    assert why in tried["lending"]["failure"]
    assert groups_left() == []


def test_a_service_needs_a_load(tmp_path):
    assert "--load" in manx(*words(tmp_path, "--service", "sleep 60"), check=False).stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_service_and_the_groups_go_at_ctrl_c_or_else_at_the_next_trial(tmp_path, ending):
    service, client = own_redis(tmp_path)
    flags = ("--yes", "--only", "disk", *service, "--load", f"{client} ping")
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([MANX, *words(tmp_path, *flags)], env=env) as process:
        jobs = f"**/manx-trial-{process.pid}/shared/job/cgroup.procs"
        eventually(lambda: any(map(is_listing_a_process, Path("/sys/fs/cgroup").glob(jobs))))
        family = descendants(process.pid)
        process.send_signal(ending)
    if ending == signal.SIGKILL:
        trial(tmp_path, "--only", "lending", "--service", "false", "--load", "true", check=False)
    assert groups_left() == []
    eventually(lambda: not any(map(is_alive, family)))


def is_listing_a_process(file):
    with contextlib.suppress(OSError):
        return file.read_text()


def test_the_tour_shows_a_flood(capsys):
    tour.show_guard()
    assert re.search(r"under the guard +[\d.]+ ms +[\d.]+ ms +\d+ MiB/s", capsys.readouterr().out)


def test_the_tour_says_when_it_lacks_the_privileges(capsys, monkeypatch):
    as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups"
    # Another user cannot pass through the parent of pytest's own temporary folders.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        # The tour made the report's folder as root.
        script = f'chmod 777 {folder}/* && exec {as_nobody} "$@"'
        tour.show_guard(("sh", "-c", script, "sh", shutil.copy(MANX, folder)))
    assert "not measured: it makes cgroups, which needs root" in capsys.readouterr().out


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
