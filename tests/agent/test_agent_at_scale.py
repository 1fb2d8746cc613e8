"""`manx agent` with more workloads and threads than one round inspects."""

import os
import signal
import time
from pathlib import Path

import pytest
from support import eventually, manx

from manx_tools.cgroups import Cgroups
from manx_tools.processes import descendants

ALLOWED = os.sched_getaffinity(0)
FIRST, LAST = min(ALLOWED), max(ALLOWED)
# With this many, each workload's turn comes once in about 20 seconds.
QUIET_GROUPS = 450
WAIT = "import sys\nsys.stdin.read()"
# At each line of input, starts a child that runs the line.
LAUNCHER = "import subprocess, sys\nfor line in sys.stdin: subprocess.Popen(line, shell=True)"
# Once it is given a line, it keeps starting children that each compute for a few milliseconds.
BUILD = """
import os, sys
sys.stdin.readline()
while True:
    if os.fork() == 0:
        sum(range(500_000))
        os._exit(0)
    os.wait()
"""
THREADS = 2000
# The last of its threads spins once it is given a line.
CROWD = f"""
import sys, threading
threading.stack_size(1 << 17)
for _ in range({THREADS} - 2):
    threading.Thread(target=threading.Event().wait).start()
def spin():
    sys.stdin.readline()
    while True: pass
threading.Thread(target=spin).start()
"""

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(os.geteuid() != 0 or len(ALLOWED) < 2, reason="needs root and two cores"),
]


@pytest.fixture
def cgroups():
    with Cgroups(f"manx-test-{os.getpid()}") as made:
        yield made


@pytest.fixture
def crowded(cgroups, start, start_agent):
    """Starts an agent for whom the group `web` is a Primary, and each `job-*` is Harvest work."""

    def crowded(quiet_groups=QUIET_GROUPS, web="web"):
        cgroups.move(start(WAIT).pid, web)
        for number in range(quiet_groups):
            cgroups.make(f"job-{number}")
        terms = f'name = "web", cpus = "{LAST}", latency_target_us = 1000'
        return start_agent(f"""
            primary = [{{ cgroup = "{cgroups.name}/{web}", {terms} }}]
            harvest = [{{ name = "jobs", cgroup = "{cgroups.name}/job-*" }}]
        """)

    return crowded


def tell(process, line=""):
    process.stdin.write(f"{line}\n".encode())
    process.stdin.flush()


def is_idle(pid):
    return os.sched_getscheduler(pid) == os.SCHED_IDLE


def test_new_processes_and_groups_do_not_wait_for_their_turn(cgroups, start, crowded):
    agent = crowded()
    started = []
    for group in ("job-0", "job-200", "job-400", "job-new"):
        started.append(start(WAIT).pid)
        cgroups.move(started[-1], group)
        eventually(lambda: is_idle(started[-1]), seconds=8)
    agent.process.send_signal(signal.SIGKILL)
    agent.process.wait()
    manx("restore", "--state-dir", agent.state_dir)
    assert not any(map(is_idle, started))


def test_what_others_change_quietly_is_found_in_its_turn(cgroups, start, crowded):
    moved, reset = start(WAIT).pid, start(WAIT).pid
    cgroups.move(reset, "job-7")
    crowded(quiet_groups=60)
    time.sleep(2)
    cgroups.move(moved, "job-30")
    os.sched_setscheduler(reset, os.SCHED_OTHER, os.sched_param(0))
    eventually(lambda: is_idle(moved) and is_idle(reset))


def test_the_guard_keeps_a_pinning_that_no_inspection_has_seen(cgroups, start, crowded):
    pinned, free = start(WAIT).pid, start(WAIT).pid
    cgroups.move(pinned, "job-7")
    cgroups.move(free, "job-8")
    agent = crowded()
    time.sleep(3)
    os.sched_setaffinity(pinned, {LAST})
    manx("report", "--socket", agent.socket, "web", 9000)
    eventually(lambda: LAST not in os.sched_getaffinity(free))
    assert os.sched_getaffinity(pinned) == {LAST}
    agent.stop()
    assert [os.sched_getaffinity(pid) for pid in (pinned, free)] == [{LAST}, ALLOWED]


def test_a_process_that_moves_into_a_nested_primary_is_never_taken_for_harvest(
    cgroups, start, crowded
):
    launcher, late = start(LAUNCHER), start(WAIT).pid
    cgroups.move(launcher.pid, "job-7/batch")
    crowded(web="job-7/web")
    time.sleep(2)
    # Only the outer group has news, and its list has the Primary's new process too.
    cgroups.move(late, "job-7/web")
    tell(launcher, "exec sleep 60")
    eventually(lambda: is_idle(late) or os.sched_getaffinity(late) == {LAST})
    assert not is_idle(late)
    assert all(map(is_idle, descendants(launcher.pid)))


def test_quiet_threads_are_not_read_and_one_that_wakes_is_found(cgroups, start, crowded):
    crowd = start(CROWD)
    eventually(lambda: len(os.listdir(f"/proc/{crowd.pid}/task")) == THREADS, seconds=60)
    spinner = max(
        map(int, os.listdir(f"/proc/{crowd.pid}/task")), key=lambda tid: (tid < crowd.pid, tid)
    )
    os.sched_setaffinity(spinner, {LAST})
    cgroups.move(crowd.pid, "job-0")
    agent = crowded(quiet_groups=0)

    def reads():
        return int(Path(f"/proc/{agent.process.pid}/io").read_text().split("syscr:")[1].split()[0])

    def reads_in_two_seconds():
        before = reads()
        time.sleep(2)
        return reads() - before

    eventually(lambda: reads_in_two_seconds() < THREADS, seconds=60)
    tell(crowd)

    def is_found():
        percents = {core["core"]: core["harvest_percent"] for core in agent.status()["cores"]}
        return percents[LAST] > 20 + 10 * percents[FIRST]

    eventually(is_found, seconds=60)


def seconds_with_children(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def described(agent, name):
    return next(it for it in agent.status()["workloads"] if it["name"] == name)


@pytest.mark.parametrize("rule", ["cgroup", "pid"])
def test_short_lived_processes_count_as_their_workloads_cpu_time(cgroups, start, start_agent, rule):
    build = start(BUILD)
    cgroups.move(build.pid, "outer/build")
    cgroups.move(start(WAIT).pid, "outer/web")
    selector = f'"{cgroups.name}/outer/build"' if rule == "cgroup" else build.pid
    agent = start_agent(f"""
        primary = [{{ name = "outer", cgroup = "{cgroups.name}/outer" }}]
        harvest = [{{ name = "build", {rule} = {selector} }}]
    """)
    time.sleep(1)
    before = seconds_with_children(build.pid)
    tell(build)
    eventually(lambda: described(agent, "build")["cpu_percent"] > 20)
    eventually(lambda: seconds_with_children(build.pid) - before > 1, seconds=60)
    os.kill(build.pid, signal.SIGSTOP)
    used = pytest.approx(seconds_with_children(build.pid) - before, rel=0.15)
    eventually(lambda: described(agent, "build")["cpu_seconds"] == used)
    # The outer group's own counter includes the build.
    assert described(agent, "outer")["cpu_seconds"] < 0.2
