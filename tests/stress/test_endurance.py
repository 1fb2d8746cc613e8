"""Mixed load while each part is killed, the disk fills and calls flood in."""

import collections
import contextlib
import os
import random
import signal
import time
from pathlib import Path

import pytest
from support import TestNode, eventually, is_alive, read_proc
from support.endurance_clients import Clients
from support.resctrl_mount import mount, own_mounts

from manx_tools import burst
from manx_tools.bench import poisson
from manx_tools.bench.load import Arrivals
from manx_tools.bench.scenarios import SOURCE
from manx_tools.node import result_path
from manx_tools.processes import descendants

pytestmark = pytest.mark.alone

CONFIG = """
functions = { keep_alive_seconds = 2, spare_handler_seconds = 1 }
limits.max_in_flight_per_action = 256
records.max_count = 50000
"""


class Faults:
    def __init__(self, node, agent):
        self.node, self.agent, self.chance = node, agent, random.Random(1)
        self.counts, self.owners = collections.Counter(), set()
        node.deploy("compute", SOURCE, "compute")
        self.peak = max(poisson.peak(self._flood()) for _ in range(2))

    def _flood(self):
        return Arrivals(self.node.port, burst.post(result_path("compute"), self.node.key, {}))

    def _kill_one(self, pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.chance.choice(pids), signal.SIGKILL)

    def _restart(self, daemon):
        self.owners.add(daemon.process.pid)
        daemon.process.kill()
        assert daemon.process.wait() == -signal.SIGKILL
        time.sleep(self.chance.uniform(0, 0.5))
        daemon.start()

    def handler(self):
        self._kill_one(self.node.processes())

    def redis(self):
        family = descendants(self.node.process.pid)
        self._kill_one([pid for pid in family if read_proc(pid, "comm") == "redis-server"])

    def server(self):
        self._restart(self.node)

    def the_agent(self):
        self._restart(self.agent)

    def full_disk(self):
        ballast = self.node.data_dir.parent / "ballast"
        end = time.monotonic() + self.chance.uniform(1, 2)
        with ballast.open("wb", buffering=0) as file:
            while time.monotonic() < end:
                try:
                    file.write(bytes(1 << 20))
                except OSError:
                    time.sleep(0.01)
        ballast.unlink()

    def overload(self):
        assert {it.status for it in self._flood().send(10 * self.peak, 1.5)} == {200, 429}

    def inflict(self, kinds, seconds, recover):
        """Each comes at least once."""
        end = time.monotonic() + seconds
        while True:
            for fault in self.chance.sample(kinds, len(kinds)):
                recover()
                time.sleep(self.chance.uniform(0, 2 if seconds else 0.3))
                fault()
                self.counts[fault.__name__] += 1
            if time.monotonic() >= end:
                return recover()

    def cgroups(self):
        """Those of this test's servers and agents, living or dead."""
        owners = {str(it) for it in self.owners | {self.node.process.pid, self.agent.process.pid}}
        names = (name for _, folders, _ in os.walk("/sys/fs/cgroup") for name in folders)
        return sum(
            it.startswith("manx-") and it.split("-")[2:3] in ([pid] for pid in owners)
            for it in names
        )

    def held(self):
        pids = [daemon.process.pid for daemon in (self.node, self.agent)]
        return collections.Counter(
            descriptors=sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
            threads=sum(len(os.listdir(f"/proc/{pid}/task")) for pid in pids),
            processes=sum(map(is_alive, descendants(pids[0]))),
            cgroups=self.cgroups(),
        )

    def memory_mib(self):
        statuses = (read_proc(it.process.pid, "status") for it in (self.node, self.agent))
        return [int(it.partition("RssAnon:")[2].split()[0]) / 1024 for it in statuses]

    def rest(self):
        eventually(lambda: self.node.metric("manx_loaded_actions") == 0)


@pytest.fixture
def small_disk(tmp_path):
    with own_mounts():
        (tmp_path / "disk").mkdir()
        mount("-t", "tmpfs", "-o", "size=256m", "none", tmp_path / "disk")
        yield tmp_path / "disk"


@pytest.mark.parametrize("minutes", [0, pytest.param(30, marks=pytest.mark.full)])
def test_nothing_acknowledged_is_lost_and_nothing_grows(
    small_disk, tmp_path, sharing, start, start_agent, monkeypatch, minutes
):
    job = start("while True: pass")
    agent = start_agent(f"harvest = [{{ pid = {job.pid} }}]", "harvest_cores = 0")
    monkeypatch.setenv("MANX_AGENT_SOCKET", str(agent.socket))
    with TestNode(small_disk, sharing + CONFIG) as node:
        clients, faults = Clients(node, tmp_path / "runs"), Faults(node, agent)
        survivable = [faults.handler, faults.redis, faults.full_disk, faults.overload]

        def endure(kinds, share):
            with clients.running() as recover:
                faults.inflict(kinds, share * minutes * 60, recover)
            faults.rest()

        endure([], 0)
        at_first = faults.held()
        endure([*survivable, faults.server, faults.the_agent], 0.5)
        # A new process would hide a leak, so the same two see out the second half.
        endure(survivable, 0.15)
        settled_mib = faults.memory_mib()
        endure(survivable, 0.35)

        print(faults.counts, clients.successes, at_first, faults.held())
        print(settled_mib, faults.memory_mib())
        eventually(lambda: faults.held() <= at_first)
        for before, after in zip(settled_mib, faults.memory_mib(), strict=True):
            assert after < 1.1 * before + 4
        assert node.metric("manx_speculated_total", fate="committed") > 0
        assert Path(node.log).read_text().count("panicked") == 0
