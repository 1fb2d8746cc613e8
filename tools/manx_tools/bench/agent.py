"""The agent's own CPU time, and how soon its guard acts, with many workloads and many threads."""

import contextlib
import json
import os
import random
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

from ..agent import Agent
from ..cgroups import Cgroups
from .lending import PROGRAMS, exchange, running

MAX_CPU_PERCENT, MAX_REACTION_MS = 3, 250
PRIMARIES = JOBS = 110
FORKING_JOBS = 10
WAKE_PERIOD_US = 50_000
TARGET_US = 1000
SETTLING_SECONDS, WINDOW_SECONDS, WINDOWS, REPORTS = 5, 10, 3, 9
PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Result:
    name: str
    unit: str
    values: list[float]
    at_most: float | None = None

    def __str__(self) -> str:
        summary = (statistics.median(self.values), min(self.values), max(self.values))
        cells = "".join(f"{value:>8.1f} {self.unit:<2}" for value in summary)
        if self.at_most is None:
            return f"{self.name:<52}{cells}"
        verdict = "met" if max(self.values) <= self.at_most else "MISSED"
        return f"{self.name:<52}{cells}  <= {self.at_most} {self.unit} {verdict}"


class Crowd(contextlib.ExitStack):
    """Workloads in cgroups of their own. Those named `web-*` are Primaries, and `job-*` Harvest."""

    def __init__(self) -> None:
        super().__init__()
        self.cgroups = self.enter_context(Cgroups(f"manx-bench-{os.getpid()}"))
        self.housekeeping = min(os.sched_getaffinity(0))

    def start(self, name: str, *command: object) -> int:
        """Returns the process's id, once it has printed a line."""
        process = self.enter_context(running(*self.cgroups.launcher(name), *command))
        if not exchange(process, ""):
            raise RuntimeError(f"{name} did not start; is there a limit on threads?")
        return process.pid

    def add(self, name: str, threads: int, period_us: int = WAKE_PERIOD_US) -> int:
        return self.start(name, PROGRAMS / "crowd", threads, period_us)

    @contextlib.contextmanager
    def managed(self) -> Iterator[Agent]:
        top = self.cgroups.name
        config = f"""
            agent.housekeeping_cpus = "{self.housekeeping}"
            lending.adopt_batch_jobs = false
            primary = [{{ cgroup = "{top}/web-*", latency_target_us = {TARGET_US} }}]
            harvest = [{{ cgroup = "{top}/job-*" }}]
        """
        with tempfile.TemporaryDirectory() as folder, Agent(Path(folder), config) as agent:
            yield agent


def cpu_percents(agent: Agent) -> list[float]:
    """The share of a core that all of the agent's threads take, in each of a few windows."""

    def used_seconds() -> float:
        fields = Path(f"/proc/{agent.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    time.sleep(SETTLING_SECONDS)
    percents = []
    for _ in range(WINDOWS):
        before = used_seconds()
        time.sleep(WINDOW_SECONDS)
        percents.append(100 * (used_seconds() - before) / WINDOW_SECONDS)
    return percents


def many_workloads() -> Iterator[Result]:
    with Crowd() as crowd:
        for number in range(PRIMARIES):
            crowd.add(f"web-{number}", 4)
        for number in range(JOBS):
            crowd.add(f"job-{number}", 4)
        name = f"its CPU with {PRIMARIES + JOBS} workloads"
        with crowd.managed() as agent:
            yield Result(name, "%", cpu_percents(agent), MAX_CPU_PERCENT)
            for number in range(FORKING_JOBS):
                crowd.start(f"job-{number}", "sh", "-c", "echo; while sleep 1; do :; done")
            name += f", as {FORKING_JOBS} of them fork"
            yield Result(name, "%", cpu_percents(agent), MAX_CPU_PERCENT)


def reaction_ms(agent: Agent, primary: str, harvest_threads: list[int]) -> float:
    """From sending a report far over the target until no Harvest thread may use a lent core."""
    cores = agent.status()["cores"]
    lent = {core["core"] for core in cores if primary in core["owners"]}
    if not all(os.sched_getaffinity(tid) & lent for tid in harvest_threads):
        raise RuntimeError("the agent lends no core, so the guard has nothing to take back")
    request = {"version": 1, "request": "report", "primary": primary, "latency_us": 9 * TARGET_US}
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(str(agent.socket))
        # The report may come at any point of a round.
        time.sleep(random.uniform(1, 2))
        began = time.monotonic()
        link.sendall(json.dumps(request).encode() + b"\n")
        for tid in harvest_threads:
            while os.sched_getaffinity(tid) & lent:
                if time.monotonic() - began > PATIENCE_SECONDS:
                    raise RuntimeError(f"the guard did not act:\n{agent.log.read_text()}")
                time.sleep(0.001)
        return 1000 * (time.monotonic() - began)


def many_threads() -> Iterator[Result]:
    with Crowd() as crowd:
        crowd.add("web-0", 2000)
        jobs = [crowd.add(f"job-{n}", 1000, WAKE_PERIOD_US if n else 0) for n in range(8)]
        threads = [int(tid) for pid in jobs for tid in os.listdir(f"/proc/{pid}/task")]
        with crowd.managed() as agent:
            yield Result("its CPU with 10,000 threads", "%", cpu_percents(agent))
        reactions = []
        for _ in range(REPORTS):
            with crowd.managed() as agent:
                reactions.append(reaction_ms(agent, f"{crowd.cgroups.name}/web-0", threads))
        yield Result(
            "from a report to acting, with 10,000 threads", "ms", reactions, MAX_REACTION_MS
        )


def report(out: TextIO) -> list[dict[str, object]]:
    if os.geteuid() != 0 or len(os.sched_getaffinity(0)) < 2:
        print("The agent's own costs are left out: they need root and two cores.", file=out)
        return []
    print(f"{'the agent':<52}{'median':>11}{'least':>11}{'most':>11}", file=out)
    figures: list[dict[str, object]] = []
    for scenario in (many_workloads, many_threads):
        for result in scenario():
            print(result, file=out, flush=True)
            figures.append(asdict(result))
    return figures
