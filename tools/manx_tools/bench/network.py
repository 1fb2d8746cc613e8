"""Redis beside a job that fills its link, between network namespaces."""

import argparse
import contextlib
import json
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

from ..agent import Agent
from ..networks import Host, hub
from ..node import MANX
from ..redis_server import RedisServer
from .neighbours import cells, groups
from .neighbours.primaries import PROGRAMS, Answer, Primary

QUEUE_MS = 50
PER_SECOND, CONNECTIONS = 250, 24
SETTLING_SECONDS = 3
LINE = "{:<45}{:<7}{:>16}{:>16}{:>14}{:>14}  {}"


@dataclass(frozen=True)
class Case:
    mbit: int
    kind: str
    """`udp`, or one of TCP's congestion controls."""
    flows: int
    is_queue_local: bool
    """Whether the bottleneck is the sender's own device, or the switch beyond it."""
    is_shared: bool = True
    """Whether the Primary's clients are behind the bottleneck too."""

    def __str__(self) -> str:
        place = "own device" if self.is_queue_local else "switch"
        place += "" if self.is_shared else ", not shared"
        return f"{self.flows} {self.kind}, {self.mbit} Mb/s at the {place}"


CASES = (
    Case(100, "cubic", 1, is_queue_local=False),
    Case(100, "cubic", 8, is_queue_local=True),
    Case(100, "bbr", 8, is_queue_local=False),
    Case(100, "udp", 1, is_queue_local=True),
    Case(1000, "cubic", 4, is_queue_local=False),
    Case(100, "cubic", 1, is_queue_local=False, is_shared=False),
)


def lack() -> str | None:
    return groups.lack() or (None if shutil.which("tc") else "tc")


class RemoteRedis(Primary):
    """It keeps nothing on disk, so that only the network delays it."""

    def __init__(self, folder: Path, group: groups.Group, address: str) -> None:
        super().__init__(folder, group)
        listening = ("--bind", "127.0.0.1", address, "--protected-mode", "no")
        self.server, self.address = RedisServer(folder, *listening, password=""), address
        self.process = self.server.process
        group.add(self.process.pid)

    def _generator(self, seconds: float, results: Path) -> tuple[list[object], bytes]:
        settings = (self.server.port, PER_SECOND, seconds, 1, CONNECTIONS, self.address)
        return [PROGRAMS / "arrivals", *settings], b"PING\r\n"


class Link(contextlib.ExitStack):
    """While it is open, this thread is in the switch's namespace."""

    def __init__(self, folder: Path, parent: groups.Group, case: Case) -> None:
        super().__init__()
        self.folder, self.case = folder, case
        with contextlib.ExitStack() as stack:
            stack.enter_context(hub("10.77.0.1"))
            self.near, self.far = (stack.enter_context(Host(number)) for number in range(2))
            own, self.job, peers = (
                stack.enter_context(parent.child(name)) for name in ("redis", "job", "peers")
            )
            # The bucket holds one of TCP's largest packets.
            limits = ("rate", f"{case.mbit}mbit", "burst", "70k", "latency", f"{QUEUE_MS}ms")
            self._tc("add", "root", "tbf", *limits)
            with self.near.inside():
                self.redis = stack.enter_context(RemoteRedis(folder, own, self.near.address))
            with self.far.inside():
                command = (PROGRAMS / "traffic", "receive", self.far.address)
                receiver = stack.enter_context(peers.start(*command, stdout=subprocess.PIPE))
            stack.callback(receiver.kill)
            if not receiver.stdout or not receiver.stdout.readline():
                raise RuntimeError("the job's peer did not start")
            self.push(stack.pop_all())

    def _tc(self, verb: str, *words: str) -> bytes:
        is_local = self.case.is_queue_local
        with self.near.inside() if is_local else contextlib.nullcontext():
            device = "uplink" if is_local else self.far.port
            return subprocess.check_output(["tc", "-s", "-j", "qdisc", verb, "dev", device, *words])

    def agent(self, more_config: str = "") -> Agent:
        rule = f"primary = [{{ name = 'redis', cgroup = '{self.redis.group.rule}' }}]\n"
        return Agent(self.folder / "agent", rule + more_config)

    @contextlib.contextmanager
    def flood(self, *launcher: object) -> Iterator["subprocess.Popen[bytes]"]:
        sender = (PROGRAMS / "traffic", "send", self.far.address, self.case.kind, self.case.flows)
        with self.near.inside():
            job = self.job.start(*launcher, *sender)
        with job:
            try:
                yield job
            finally:
                job.terminate()

    @contextlib.contextmanager
    def load(self, seconds: float) -> Iterator[list[Answer]]:
        with contextlib.ExitStack() as stack:
            with self.far.inside() if self.case.is_shared else contextlib.nullcontext():
                answers = stack.enter_context(self.redis.load(seconds))
            yield answers

    def used_share(self, seconds: float) -> float:
        """Waits that long, and returns the part of the link's rate that was used meanwhile."""
        began, before = time.monotonic(), json.loads(self._tc("show"))[0]["bytes"]
        time.sleep(seconds)
        sent = int(json.loads(self._tc("show"))[0]["bytes"] - before)
        return sent * 8 / (time.monotonic() - began) / (self.case.mbit * 1e6)


@dataclass(frozen=True)
class Measurement:
    p50_ms: float
    p99_ms: float
    busy_share: float
    quiet_share: float
    """The link's use from two seconds after the Primary's load has ended."""
    blamed: list[str]


def measure(link: Link, mode: str, seconds: int) -> Measurement:
    with contextlib.ExitStack() as stack:
        agent = stack.enter_context(link.agent()) if mode == "manx" else None
        launcher = (MANX, "batch", "--quiet", "--name", "upload", "--") if agent else ()
        with link.load(cells.LEAD_SECONDS + SETTLING_SECONDS + seconds) as answers:
            time.sleep(cells.LEAD_SECONDS)
            if mode != "alone":
                stack.enter_context(link.flood(*launcher))
            time.sleep(SETTLING_SECONDS)
            since = time.time()
            busy_share = link.used_share(seconds)
        time.sleep(cells.QUIET_SECONDS if agent else 0)
        quiet_share = link.used_share(1)
        cell, episodes = cells.Cell(), cells.episodes(agent) if agent else []
        cell.time(answers, since)
        if agent:
            agent.stop()
    blamed = sorted({f"{episode.resource}, {episode.culprit}" for episode in episodes})
    return Measurement(cell.p50_ms, cell.p99_ms, busy_share, quiet_share, blamed)


def spread(values: Iterator[float], form: str) -> str:
    least, *others = sorted(values)
    return f"{least:{form}}" + (f"-{others[-1]:{form}}" if others else "")


def row(case: Case, mode: str, rounds: list[Measurement]) -> str:
    return LINE.format(
        str(case),
        mode,
        spread((it.p50_ms for it in rounds), ".2f"),
        spread((it.p99_ms for it in rounds), ".2f"),
        spread((it.busy_share for it in rounds), ".0%"),
        spread((it.quiet_share for it in rounds), ".0%"),
        "; ".join(sorted({blamed for it in rounds for blamed in it.blamed})),
    ).rstrip()


def report(options: argparse.Namespace, out: TextIO) -> list[dict[str, object]]:
    if missing := lack():
        print(f"The network is left out: it needs {missing}.", file=out)
        return []
    # However it is stopped, its groups and files must go.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    titles = ("Redis beside an upload", "mode", "p50 ms", "p99 ms", "link in use", "once quiet")
    print(LINE.format(*titles, "manx why"), file=out, flush=True)
    figures: list[dict[str, object]] = []
    with cells.parent_group() as parent:
        for case in CASES:
            modes = ("alone", "plain", "manx") if case == CASES[0] else ("plain", "manx")
            measured: dict[str, list[Measurement]] = {mode: [] for mode in modes}
            for mode in modes * options.rounds:
                with tempfile.TemporaryDirectory() as at, Link(Path(at), parent, case) as link:
                    measured[mode].append(measure(link, mode, options.seconds))
            for mode, rounds in measured.items():
                print(row(case, mode, rounds), file=out, flush=True)
                figures += ({"name": f"{case}: {mode}", **asdict(it)} for it in rounds)
    return figures
