"""Without the module, the agent ends the turns that Harvest work gets while a Primary waits."""

import os
import resource
import time
from pathlib import Path

import pytest
from support import eventually, manx

from manx_tools.processes import cpu_seconds

ALLOWED = os.sched_getaffinity(0)
CORE = max(ALLOWED)
SPIN = "while True: pass"
BURSTS = 50
# Each byte of input starts a burst in a process that the scheduler owes nothing, since it has not
# run before and has an autogroup of its own. A real-time thread keeps preempting it for a
# moment. It then writes down whether it had to wait for the core for over a millisecond.
INTERRUPTED = """
import os, time
out, into = os.pipe()
if os.fork() == 0:
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(2))
    while os.read(out, 1): pass
def waited_ns():
    with open("/proc/self/schedstat", "rb", 0) as file: return int(file.read().split()[1])
def burst():
    os.setsid()
    if not os.read(0, 1): return
    is_late = False
    for _ in range(100):
        began, waited_before = time.monotonic(), waited_ns()
        while time.monotonic() < began + 0.0001: pass
        os.write(into, b"x")
        is_late |= waited_ns() - waited_before > 1e6
    os.write(result, b"%d" % is_late)
result = os.open({result!r}, os.O_WRONLY | os.O_APPEND)
for _ in range({count}):
    if os.fork() == 0: burst(), os._exit(0)
os.write(result, b"!")
time.sleep(600)
"""
RESTLESS = """
import ctypes, time
ctypes.CDLL(None).prctl(29, 1)  # PR_SET_TIMERSLACK
while True: time.sleep(0.00002)
"""

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(os.geteuid() != 0 or len(ALLOWED) < 2, reason="needs root and two cores"),
]


@pytest.fixture
def lend(start, start_agent):
    """Starts a Primary on one core, a spinner that can use no other, and an agent."""

    def lend(code, lending=""):
        primary, harvest = start(code), start(SPIN)
        os.sched_setaffinity(harvest.pid, {CORE})
        rules = f"""
            primary = [{{ name = "web", pid = {primary.pid}, cpus = "{CORE}" }}]
            harvest = [{{ name = "job", pid = {harvest.pid} }}]
            guard.enabled = false
        """
        return primary, harvest, start_agent(rules, lending)

    return lend


def reschedulers(agent):
    """The folder in /proc of each, by its name."""
    threads = Path(f"/proc/{agent.process.pid}/task").iterdir()
    named = {(folder / "comm").read_text().strip(): folder for folder in threads}
    return {name: folder for name, folder in named.items() if name.startswith("resched")}


def usage(folder):
    """A thread's seconds on a core, and its turns."""
    ran_ns, _, turns = map(int, (folder / "schedstat").read_text().split())
    return ran_ns / 1e9, turns


def test_an_interrupted_primary_does_not_wait_for_the_next_tick(lend, tmp_path):
    result = tmp_path / "late"
    result.touch()
    code = INTERRUPTED.format(result=str(result), count=2 * BURSTS)
    primary, _, agent = lend(code, "reschedule = false")

    def late_bursts():
        before = len(eventually(result.read_text))
        for _ in range(BURSTS):
            os.write(primary.stdin.fileno(), b"x")
            time.sleep(0.04)
        eventually(lambda: len(result.read_text()) == before + BURSTS)
        return result.read_text()[before:].count("1")

    assert not reschedulers(agent)
    if (unaided := late_bursts()) < 8:
        pytest.skip("this kernel seldom picks idle-class work after an interruption")
    agent.config.write_text(agent.config.read_text().replace("reschedule = false", ""))
    manx("reload", "--socket", agent.socket)
    eventually(lambda: reschedulers(agent))
    assert late_bursts() < unaided / 2


def test_its_thread_sleeps_beside_a_quiet_primary_and_goes_with_the_harvest_work(lend):
    _, harvest, agent = lend("input()")
    [(name, folder)] = eventually(lambda: reschedulers(agent)).items()
    eventually(lambda: os.sched_getaffinity(int(folder.name)) == {CORE})
    assert (name, os.sched_getscheduler(int(folder.name))) == (f"resched-{CORE}", os.SCHED_FIFO)
    before, _ = usage(folder)
    time.sleep(1)
    assert usage(folder)[0] - before < 0.01
    harvest.kill()
    eventually(lambda: not folder.exists())


def test_it_takes_little_of_a_core_however_often_the_primary_sleeps(lend):
    _, harvest, agent = lend(RESTLESS)
    [folder] = eventually(lambda: reschedulers(agent)).values()
    (ran, turns), harvested, began = usage(folder), cpu_seconds(harvest.pid), time.monotonic()
    time.sleep(2)
    assert usage(folder)[0] - ran < 0.07 * (time.monotonic() - began)
    assert usage(folder)[1] - turns > 1000
    assert cpu_seconds(harvest.pid) > harvested


def test_the_agent_may_open_enough_files_for_a_large_machines_cores(start_agent):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard // 2, hard))
    try:
        agent = start_agent()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
