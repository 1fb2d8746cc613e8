"""The guard against real neighbours, in cgroups of the test's own."""

import contextlib
import json
import os
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from support import eventually, is_alive, manx

from manx_tools.agent import Agent
from manx_tools.bench.neighbours import groups
from manx_tools.node import MANX, ROOT

MIB = 1 << 20
# Takes as many more MiB as each line of input says, and then answers.
GROW = """
import sys
held = []
for line in sys.stdin:
    for _ in range(int(line)):
        held.append(bytearray(b"x") * 2**20)
        __import__("time").sleep(0.004)
    print(flush=True)
"""
SYNC = """
import os, time
file = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
while True:
    if not os.path.exists("quiet"):
        os.write(file, b"x" * 100)
        os.fdatasync(file)
    time.sleep(0.002)
"""
FLOOD = "for n in $(seq {}); do while :; do dd if=/dev/zero of=$n {} 2>&-; done & done; wait"
FLOODS = {
    "direct": FLOOD.format(8, "bs=4M count=16 oflag=direct conv=notrunc"),
    "buffered": FLOOD.format(2, "bs=1M count=400 conv=notrunc"),
}

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(groups.lack() is not None, reason=f"needs {groups.lack()}"),
]


class Machine(contextlib.ExitStack):
    """A Primary named web and Harvest work named job, which share 500 MiB."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        parent = self.enter_context(groups.Group.home().child(f"manx-test-{os.getpid()}"))
        parent.limit_memory(500)
        self.web, self.job = (self.enter_context(parent.child(name)) for name in ("web", "job"))
        # /tmp may be in memory.
        self.disk = Path(self.enter_context(tempfile.TemporaryDirectory(dir=ROOT / "build")))

    def run(self, group, *command):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self.enter_context(group.start(*command, cwd=self.disk, bufsize=0, **streams))
        self.callback(group.kill)
        return process

    def python(self, group, code, *launcher):
        return self.run(group, *launcher, sys.executable, "-S", "-c", code)

    def start_agent(self, adopts=False):
        harvest = "" if adopts else f"harvest = [{{ name = 'job', cgroup = '{self.job.rule}' }}]"
        config = f"""
            primary = [{{ name = 'web', cgroup = '{self.web.rule}' }}]
            {harvest}
            lending = {{ module = false, adopt_batch_jobs = {json.dumps(adopts)} }}
        """
        self.agent = Agent(self.folder, config)
        self.callback(manx, "restore", "--state-dir", self.agent.state_dir)
        self.callback(self.agent.stop)

    def restraint(self, name="job"):
        found = [it["restraint"] for it in self.agent.status()["workloads"] if it["name"] == name]
        return found[0] if found else {}

    def why(self, resource):
        episodes = json.loads(manx("why", "--json", "--socket", self.agent.socket).stdout)
        return [(it["culprit"], it["action"]) for it in episodes if it["resource"] == resource]

    def settings(self, pid):
        """All that the guard may change for a process of the job."""
        own = [Path(f"/proc/{pid}/{name}").read_text() for name in ("cgroup", "oom_score_adj")]
        names = ("memory.max", "memory.limit_in_bytes", "io.max", "cgroup.freeze")
        files = [folder / name for folder in self.job.folders for name in names]
        return own, {file: file.read_text() for file in files if file.exists()}


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


def grow(process, mib):
    """False if it was killed on the way."""
    process.stdin.write(b"%d\n" % mib)
    return bool(process.stdout.readline())


def written_mib_per_second(group):
    def written():
        total = 0
        for pid in (group.unified / "cgroup.procs").read_text().split():
            with contextlib.suppress(OSError):
                total += int(Path(f"/proc/{pid}/io").read_text().split()[11])
        return total

    before = written()
    time.sleep(2)
    return (written() - before) / 2 / MIB


def test_a_job_that_outgrows_what_its_primary_leaves_is_killed_whole(machine):
    web, hog = machine.python(machine.web, GROW), machine.python(machine.job, GROW)
    bystander = machine.run(machine.job, "sleep", 600)
    assert grow(web, 300)
    machine.start_agent()
    assert 100 * MIB < eventually(lambda: machine.restraint()["memory_limit"]) < 200 * MIB
    assert not grow(hog, 250)
    eventually(lambda: not is_alive(bystander.pid))
    assert grow(web, 1)
    eventually(lambda: machine.why("memory") == [("job", "killed it")])


@pytest.mark.skipif(groups.IS_V2, reason="on cgroup v2 a job leaves its caller's group")
def test_a_primary_that_grows_takes_memory_back_and_the_job_says_why_it_ended(machine):
    web = machine.python(machine.web, GROW)
    machine.start_agent(adopts=True)
    hog = machine.python(machine.job, GROW, MANX, "batch", "--name", "hog", "--")
    assert grow(hog, 300)
    assert grow(web, 400)
    assert hog.wait(20) == 137
    assert b"killed because a Primary needed its memory" in hog.stderr.read()
    assert machine.why("memory") == [("hog", "killed it")]


def test_a_killed_jobs_memory_comes_back_though_the_job_gets_no_cpu(machine):
    web, hog = machine.python(machine.web, GROW), machine.python(machine.job, GROW)
    assert grow(hog, 300)
    machine.start_agent()
    eventually(lambda: machine.restraint().get("memory_limit"))
    # Twice the spinners that the cores can run leave the idle class next to nothing.
    spin = ("sh", "-c", "while :; do :; done")
    spinners = [machine.run(machine.web, *spin) for _ in range(2 * len(groups.CORES))]
    assert grow(web, 400)
    for spinner in spinners:
        spinner.kill()
    assert hog.wait(60) == -9


def test_a_jobs_page_cache_goes_to_a_growing_primary_and_the_job_lives(machine):
    web = machine.python(machine.web, GROW)
    job = machine.run(
        machine.job, "sh", "-c", "read _; head -c 350M /dev/zero >f; sync f; echo; cat"
    )
    machine.start_agent()
    job.stdin.write(b"\n")
    assert job.stdout.readline()
    assert grow(web, 380)
    eventually(lambda: machine.restraint()["memory_limit"] < 80 * MIB)
    assert (job.poll(), machine.why("memory")) == (None, [])


def test_a_job_is_not_killed_for_pages_that_have_yet_to_be_written(machine):
    assert grow(machine.python(machine.web, GROW), 1)
    # Dirty pages fill all but a part of the headroom before the agent has set any limit.
    job = machine.run(machine.job, "sh", "-c", "head -c 462M /dev/zero >f; echo; cat")
    assert job.stdout.readline()
    machine.start_agent()
    eventually(lambda: machine.restraint().get("memory_limit"))
    time.sleep(0.5)
    assert (job.poll(), machine.why("memory")) == (None, [])


def test_a_job_keeps_its_owners_lower_memory_limit(machine):
    machine.job.limit_memory(50)
    machine.python(machine.web, GROW)
    job = machine.python(machine.job, GROW)
    before = machine.settings(job.pid)
    machine.start_agent()
    assert eventually(lambda: machine.restraint()["memory_limit"]) == 50 * MIB
    machine.job.limit_memory(70)
    eventually(lambda: machine.restraint()["memory_limit"] == 70 * MIB)
    machine.job.limit_memory(50)
    machine.agent.stop()
    assert machine.settings(job.pid) == before


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_is_capped_while_a_primary_uses_the_disk_and_no_longer(machine, kind):
    machine.python(machine.web, SYNC)
    machine.start_agent()
    machine.run(machine.job, "sh", "-c", FLOODS[kind])
    eventually(lambda: machine.restraint().get("disk_caps"))
    assert machine.why("disk")[0][0] == "job"

    def keeps_to_its_cap():
        caps = [*machine.restraint()["disk_caps"].values()]
        rate = written_mib_per_second(machine.job)
        caps += machine.restraint()["disk_caps"].values()
        return len(caps) == 2 and 0 < rate < 2 * max(caps) / MIB

    eventually(keeps_to_its_cap, seconds=40)
    assert " step " in manx("status", "--socket", machine.agent.socket).stdout
    (machine.disk / "quiet").touch()
    eventually(lambda: not machine.restraint()["disk_caps"], seconds=40)
    assert machine.restraint()["slowed_seconds"] > 1


def test_a_disk_that_no_primary_uses_is_not_capped(machine):
    machine.python(machine.web, "import time\nwhile True: time.sleep(0.002)")
    machine.run(machine.job, "sh", "-c", FLOODS["direct"])
    machine.start_agent()
    time.sleep(3)
    assert machine.why("disk") == []


def test_restraints_that_a_crash_left_are_undone(machine):
    machine.python(machine.web, SYNC)
    job = machine.run(machine.job, "sh", "-c", FLOODS["direct"])
    before = machine.settings(job.pid)
    machine.start_agent()
    eventually(lambda: machine.restraint().get("disk_caps"))
    machine.agent.process.kill()
    machine.agent.process.wait()
    assert machine.settings(job.pid) != before
    manx("restore", "--state-dir", machine.agent.state_dir)
    assert machine.settings(job.pid) == before
    assert not list(machine.agent.state_dir.glob("*-journal.json"))


def test_a_job_that_slows_a_primarys_instructions_is_frozen_but_never_for_good(
    machine, preload, monkeypatch, tmp_path
):
    counters, is_done = tmp_path / "counters", threading.Event()
    counters.write_bytes(bytes(32))

    def is_frozen():
        return (machine.job.unified / "cgroup.freeze").read_text() == "1\n"

    def count():
        """Each instruction takes two cycles while the job runs, and one while it is frozen."""
        totals = [0] * 4
        with counters.open("r+b", buffering=0) as file:
            while not is_done.wait(0.01):
                more = (10**7, 10**7, 0, 0) if is_frozen() else (2 * 10**7, 10**7, 10**6, 10**6)
                totals = [total + part for total, part in zip(totals, more, strict=True)]
                os.pwrite(file.fileno(), struct.pack("4Q", *totals), 0)

    machine.python(machine.web, GROW)
    machine.python(machine.job, "while True: pass")
    monkeypatch.setenv("FAKE_COUNTERS", str(counters))
    preload("fake_counters")
    counter = threading.Thread(target=count)
    counter.start()
    machine.callback(counter.join)
    machine.callback(is_done.set)
    machine.start_agent()
    eventually(lambda: ("job", "froze it") in machine.why("cache"))
    eventually(is_frozen)
    eventually(lambda: not is_frozen(), seconds=10)
