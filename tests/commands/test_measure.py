"""`manx measure`, with the real perf and pqos."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import eventually, manx
from support.cache import CPUS, PARENT, group_of, name_of, region, xeon
from support.fake_resctrl import Cache, Resctrl
from support.resctrl_mount import mount, own_mounts, serving

from manx_tools.node import MANX

pytestmark = pytest.mark.alone

BUSY = "import time\nwhile time.process_time() < 0.3: pass"
# The events behind each figure that comes from perf.
EVENTS = {
    "cpu_seconds": ["task-clock"],
    "instructions": ["instructions"],
    "ipc": ["instructions", "cycles"],
    "l2_mpki": ["instructions", "cache-references"],
    "l3_mpki": ["instructions", "cache-misses"],
    "branch_mpki": ["instructions", "branch-misses"],
}
# Reports only the events that it is asked for, and refuses one that it does not know.
FAKE_PERF = """#!/bin/sh
for word; do
    case $flag in -e) events=$word ;; -o) file=$word ;; esac; flag=$word
done
IFS=,
for event in $events; do
    case $event in
    task-clock) count=1500 ;; cycles) count=8000 ;; instructions) count=4000 ;;
    cache-references) count=40 ;; cache-misses) count='{cache_misses}' ;; branch-misses) count=20 ;;
    *) echo "event syntax error: $event" >&2; exit 129 ;;
    esac
    echo "$count;;$event" >>"$file"
done
echo ack; exec /bin/sleep 60
"""
# Slow unless its own group has four ways of the L3.
SENSITIVE = """
    masks=$(grep -lx $$ "$0"/*/tasks | sed 's/tasks$/schemata/' | xargs -r grep L3)
    case $masks in *=0000[13]) sleep 1 ;; esac; sleep 0.5
"""


def fake_perf(folder, cache_misses):
    (folder / "perf").write_text(FAKE_PERF.format(cache_misses=cache_misses))
    return folder / "perf"


def measure(*arguments, **options):
    return json.loads(manx("measure", "--json", *arguments, **options).stdout)


def can_count(event):
    """Asks perf itself."""
    command = ["perf", "stat", "-x", ";", "-e", event, "true"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode == 0 and re.search(r"^[\d.,]+;", done.stderr, re.M) is not None


def test_each_figure_that_perf_can_count_is_a_number_and_the_others_have_a_reason():
    if not can_count("task-clock"):
        pytest.skip("the kernel lets perf count nothing")
    report = measure("--", sys.executable, "-c", BUSY)
    missing = {key for key, value in report.items() if value is None} - {"sweep"}
    assert missing == set(report["unavailable"])
    assert all(report["unavailable"].values())
    countable = {figure for figure, events in EVENTS.items() if all(map(can_count, events))}
    assert countable == set(EVENTS) - missing
    assert 0.25 < report["cpu_seconds"] <= report["seconds"] + 0.05
    assert 0 not in [report[key] for key in ("ipc", "instructions", "l3_occupancy_kib")]


def test_every_figure_comes_from_its_own_events(tmp_path):
    fake_perf(tmp_path, cache_misses=8).chmod(0o755)
    report = measure("--", "/bin/true", env={"PATH": str(tmp_path)})
    assert [report[figure] for figure in EVENTS] == [1.5, 4000, 0.5, 10, 2, 5]


def test_counts_become_ratios_and_a_missing_tool_is_named(tmp_path):
    fake_perf(tmp_path, cache_misses="<not supported>")
    nothing = measure("--", "/bin/true", env={"PATH": str(tmp_path / "absent")})
    assert "install linux-perf" in nothing["unavailable"]["ipc"]
    (tmp_path / "perf").chmod(0o755)
    report = measure("--", "/bin/true", env={"PATH": str(tmp_path)})
    assert [report[key] for key in ("ipc", "l2_mpki", "l3_mpki")] == [0.5, 10, None]
    rows = manx("measure", "--", "/bin/true", env={"PATH": str(tmp_path)}).stdout.splitlines()
    assert ["L3", "MPKI", "unavailable"] in [row.split() for row in rows]


def test_the_commands_words_output_and_status_pass_through():
    done = manx("measure", "--json", "--", "sh", "-c", 'echo "$0"; exit 3', "$(a) b", check=False)
    assert (done.returncode, done.stderr) == (3, "$(a) b\n")
    assert json.loads(done.stdout)["exit_status"] == 3
    assert manx("measure", "--", "/absent", check=False).returncode == 127


def test_a_sweep_finds_the_ways_that_suffice_and_plots_them(server, tmp_path):
    machine, page = server(xeon()), tmp_path / "report.html"
    before = machine.resctrl.snapshot()
    flags = ("--sysroot", machine.root, "--state-dir", tmp_path, "--html", page)
    command = ("sh", "-c", SENSITIVE + "# <b>", machine.root / "sys/fs/resctrl")
    sweep = measure("--sweep", *flags, "--", *command)["sweep"]
    times = {point["ways"]: point["seconds"] for point in sweep["points"]}
    assert (sweep["cache"], list(times)) == ("L3", [1, 2, 4, 8, 12])
    assert [ways for ways, seconds in times.items() if seconds > 1.5] == [1, 2]
    assert sweep["enough_ways"] >= 4
    assert ("<svg" in page.read_text(), "<b>" in page.read_text()) == (True, False)
    assert (machine.resctrl.snapshot(), machine.served.unlocked) == (before, [])
    refused = manx("measure", "--ways", "13", *flags, "--", "true", check=False)
    assert "can give 1 to 12 ways, and not 13" in refused.stderr


def test_without_resctrl_the_sweep_is_unavailable_and_the_rest_is_reported(tmp_path):
    report = measure("--sweep", "--sysroot", tmp_path, "--state-dir", tmp_path, "--", "true")
    assert (report["sweep"], report["exit_status"]) == (None, 0)
    assert report["unavailable"]["sweep"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_sweep_that_is_stopped_gives_its_class_back(server, tmp_path, number):
    machine = server(xeon())
    flags = ("--sweep", "--sysroot", machine.root, "--state-dir", tmp_path)
    with subprocess.Popen([MANX, "measure", *flags, "--", "sleep", "1"]) as process:
        eventually(lambda: len(machine.resctrl.groups) == 2)
        process.send_signal(number)
    if number == signal.SIGKILL:
        assert "remove" in manx("restore", "--state-dir", tmp_path).stdout
    assert list(machine.resctrl.groups) == [""]


@pytest.fixture
def for_pqos(tmp_path):
    """pqos takes no sysroot, so in these mounts a fake is the machine's resctrl."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    claims = {
        "filesystems": Path("/proc/filesystems").read_text() + "nodev\tresctrl\n",
        "cpuinfo": cpuinfo.replace(" fpu ", " fpu cat_l3 cqm cqm_llc cqm_occup_llc "),
    }
    l3_ids = Path("/sys/devices/system/cpu").glob("cpu*/cache/index3/id")
    resctrl = Resctrl(CPUS, L3=Cache(sorted({int(it.read_text()) for it in l3_ids}), 12, classes=4))
    with own_mounts():
        for name, text in claims.items():
            (tmp_path / name).write_text(text)
            mount("--bind", tmp_path / name, f"/proc/{name}")
        for hidden in filter(os.path.exists, ("/sys/fs", "/var/lock", "/dev/cpu")):
            mount("-t", "tmpfs", "none", hidden)
        with serving(resctrl, Path("/sys/fs/resctrl")) as served:
            yield SimpleNamespace(resctrl=resctrl, served=served)


def pqos(*arguments):
    done = subprocess.run(["pqos", "-I", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_occupancy_and_bandwidth_come_from_pqos_which_leaves_no_groups(for_pqos):
    traffic = lambda: int(time.monotonic() * 2**27)  # noqa: E731
    for_pqos.resctrl.root.counters |= {
        "llc_occupancy": lambda: 2**20,
        "mbm_total_bytes": traffic,
        "mbm_local_bytes": traffic,
    }
    report = measure("--", "sleep", "1")
    domains = len(for_pqos.resctrl.resources["L3"].domains)
    assert report["l3_occupancy_kib"] == 1024 * domains, report["unavailable"]["l3_occupancy_kib"]
    assert 64 < report["bandwidth_mb_per_second"] / domains < 256
    assert (list(for_pqos.resctrl.groups), for_pqos.resctrl.root.monitors) == ([""], {})


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")
@pytest.mark.parametrize("is_pqos_first", [True, False])
def test_the_agent_and_pqos_work_side_by_side(for_pqos, start, start_agent, is_pqos_first):
    primary, harvest, theirs = (start(PARENT) for _ in range(3))
    if is_pqos_first:
        pqos("-s")
    agent = start_agent(region(primary, harvest))
    ours = eventually(lambda: group_of(for_pqos, harvest.pid))
    pqos("-e", "llc:1=0xf00", "-a", f"pid:1={theirs.pid}")
    assert (name_of(for_pqos, ours), "COS3 => MASK 0x7\n" in pqos("-s")) == ("COS3", True)
    assert agent.stop() == 0
    assert "changed group" not in agent.log.read_text()
    assert set(group_of(for_pqos, theirs.pid).schemata["L3"].values()) == {0xF00}
    assert group_of(for_pqos, harvest.pid) is None
