"""One measurement: a Primary under load, beside one neighbour, in one mode."""

import contextlib
import json
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...agent import Agent
from ...node import MANX
from .groups import IS_V2, Group
from .jobs import NEIGHBOURS, Progress
from .primaries import PRIMARIES, Answer, Primary

MODES = ("plain", "recipe", "manx")
TOTAL_MIB, PRIMARY_MIB, RECIPE_MIB = 1200, 700, 400
# The load runs this long before a measurement, or before its neighbour starts.
LEAD_SECONDS = 1
# A flood's rate with the Primary quiet is taken after this long, and over as long again.
QUIET_SECONDS = 2


@dataclass(frozen=True)
class Episode:
    resource: str
    culprit: str
    action: str


@dataclass
class Cell:
    """A figure that does not apply, or that could not be had, is NaN."""

    p50_ms: float = math.nan
    p99_ms: float = math.nan
    idle_share: float = math.nan
    busy_mib_per_second: float = math.nan
    quiet_mib_per_second: float = math.nan
    primary_was_killed: bool = False
    job_was_killed: bool = False
    episodes: list[Episode] = field(default_factory=list)
    """Those in which the guard acted."""

    def time(self, answers: list[Answer], since: float) -> None:
        """A request that was due earlier counts too, if it was still waiting."""
        times = sorted(answer.latency_ms for answer in answers if answer.at >= since)
        if times:
            self.p50_ms, self.p99_ms = (times[int(len(times) * part)] for part in (0.5, 0.99))


def sleep_until(then: float) -> None:
    time.sleep(max(0, then - time.time()))


def quiet_rate(pid: int) -> float:
    time.sleep(QUIET_SECONDS)
    before = Progress.of(pid)
    time.sleep(QUIET_SECONDS)
    return Progress.of(pid).mib_per_second_since(before)


def cpu_ticks(agent: Agent | None) -> int:
    return Progress.of(agent.process.pid).cpu_ticks if agent else 0


def episodes(agent: Agent) -> list[Episode]:
    listed = json.loads(subprocess.check_output([MANX, "why", "--json", "--socket", agent.socket]))
    return [Episode(it["resource"], it["culprit"], it["action"]) for it in listed if it["culprit"]]


class Rig(contextlib.ExitStack):
    """A Primary in a group of its own, inside a parent that limits it and its neighbour."""

    def __init__(self, name: str, parent: Group, disk: Path, seconds: int) -> None:
        super().__init__()
        self.name, self.parent, self.disk, self.seconds = name, parent, disk, seconds
        self._primary: Primary | None = None

    def _folder(self, stack: contextlib.ExitStack) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="manx-bench-", dir=self.disk)
        path = Path(stack.enter_context(folder))
        path.chmod(0o755)
        return path

    def _ready_primary(self) -> Primary:
        """Starts it if it is not running, and waits for the last measurement's writes."""
        if self._primary is None or self._primary.was_killed():
            self.close()
            folder, group = self._folder(self), self.enter_context(self.parent.child(self.name))
            self._primary = self.enter_context(PRIMARIES[self.name](folder, group))
        subprocess.run(["sync", "--file-system", self.disk], check=True)
        return self._primary

    def _start_job(
        self, stack: contextlib.ExitStack, group: Group, name: str, launcher: list[object]
    ) -> "subprocess.Popen[bytes]":
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        command = (*launcher, *NEIGHBOURS[name].command)
        job = stack.enter_context(group.start(*command, cwd=self._folder(stack), **streams))
        stack.callback(group.kill)
        if MANX in launcher:
            # On cgroup v2 the job has left the group, and only `manx batch` can end it.
            stack.callback(job.wait)
            stack.callback(job.terminate)
        return job

    def alone(self, neighbour: str) -> Cell:
        primary, cell = self._ready_primary(), Cell()
        with self._data(primary, neighbour), primary.load(LEAD_SECONDS + self.seconds) as answers:
            since = time.time() + LEAD_SECONDS
        cell.time(answers, since)
        return cell

    def free_rate(self, flood: str) -> float:
        """In MiB/s, with no load on the Primary and no restraint."""
        with contextlib.ExitStack() as stack:
            group = stack.enter_context(self.parent.child(flood))
            return quiet_rate(self._start_job(stack, group, flood, []).pid)

    def _data(self, primary: Primary, neighbour: str) -> contextlib.AbstractContextManager[None]:
        is_needed = NEIGHBOURS[neighbour].resource == "memory"
        return primary.holding(PRIMARY_MIB) if is_needed else contextlib.nullcontext()

    def beside(self, name: str, mode: str) -> Cell:
        primary, neighbour, cell = self._ready_primary(), NEIGHBOURS[name], Cell()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._data(primary, name))
            group = stack.enter_context(self.parent.child(name))
            launcher: list[object] = []
            agent = None
            if mode == "recipe":
                group.apply_recipe(RECIPE_MIB)
                launcher = ["ionice", "--class", "idle"]
            elif mode == "manx":
                rules = f"primary = [{{ name = '{self.name}', cgroup = '{primary.group.rule}' }}]\n"
                # On cgroup v2, `manx batch` would take the hog out of the memory that it shares.
                if IS_V2 and neighbour.resource == "memory":
                    rules += f"harvest = [{{ name = '{name}', cgroup = '{group.rule}' }}]"
                else:
                    launcher = [MANX, "batch", "--quiet", "--name", name, "--"]
                agent = stack.enter_context(Agent(self._folder(stack), rules))

            with primary.load(LEAD_SECONDS + neighbour.settling_seconds + self.seconds) as answers:
                since = time.time() + LEAD_SECONDS + neighbour.settling_seconds
                time.sleep(LEAD_SECONDS)
                job = self._start_job(stack, group, name, launcher)
                sleep_until(since)
                before, agent_before = Progress.of(job.pid), cpu_ticks(agent)
                sleep_until(since + self.seconds)
                after, agent_ticks = Progress.of(job.pid), cpu_ticks(agent) - agent_before
            cell.time(answers, since)
            if neighbour.resource == "cpu":
                cell.idle_share = after.idle_share_since(before, agent_ticks)
            if neighbour.resource == "disk":
                cell.busy_mib_per_second = after.mib_per_second_since(before)
                cell.quiet_mib_per_second = quiet_rate(job.pid)
            cell.primary_was_killed = primary.was_killed()
            cell.job_was_killed = job.poll() is not None
            if agent:
                cell.episodes = episodes(agent)
                # That lifts its restraints, under which the job would be slow to end.
                agent.stop()
        return cell


@contextlib.contextmanager
def parent_group() -> Iterator[Group]:
    with Group.home().child(f"manx-bench-{os.getpid()}") as parent:
        parent.limit_memory(TOTAL_MIB)
        yield parent
