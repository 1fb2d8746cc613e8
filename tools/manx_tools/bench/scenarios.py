"""The measurements. Manx and its peer take turns, and each figure is a median."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .. import burst, processes
from ..node import Node, result_path
from . import functions, peers
from .load import Load

SOURCE = Path(functions.__file__).read_text()
NO_OP = "def main(args):\n    return args\n"
ROUNDS = 15
ROUND_SECONDS = 1
BURST_SIZE = 64
BURSTS = 31
COLD_STARTS = 50
REGISTERED, IN_USE = 1000, 100


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    manx: float
    peer: float
    peer_name: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return self.manx / self.peer


def medians_in_turn(rounds: int, *measures: Callable[[], float]) -> list[float]:
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def rates_in_turn(rounds: int, connections: int, *loads: Load) -> list[float]:
    rates = (partial(load.per_second, connections, ROUND_SECONDS) for load in loads)
    return medians_in_turn(rounds, *rates)


def throughputs(connections: int, *loads: Load) -> list[float]:
    """After a round that warms them up."""
    rates_in_turn(1, connections, *loads)
    return rates_in_turn(ROUNDS, connections, *loads)


def took_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def bursts(node: Node) -> Iterator[Figure]:
    node.deploy("burst", f"import numpy\n{SOURCE}", "wait_compute_wait")
    node.result("burst", {"n": 0})
    requests = [burst.post(result_path("burst"), node.key, {"n": n}) for n in range(BURST_SIZE)]
    peer = peers.gunicorn(BURST_SIZE)
    with peers.running(peer) as (port, pid):
        first_ours, first_theirs = burst.fire(node.port, requests), burst.fire(port, requests)
        pairs, our_mib = [], 0.0
        for _ in range(BURSTS):
            pairs.append((burst.fire(node.port, requests), burst.fire(port, requests)))
            our_mib = max(our_mib, processes.pss_mib(node.process.pid))
        their_mib = processes.pss_mib(pid)
    ours, theirs = map(burst.Latency.median_of, zip(*pairs, strict=True))
    name = f"burst of {BURST_SIZE}"
    yield Figure(f"{name}, mean", "ms", ours.mean_ms, theirs.mean_ms, peer.name, at_most=0.75)
    yield Figure(f"{name}, slowest", "ms", ours.slowest_ms, theirs.slowest_ms, peer.name, at_most=1)
    yield Figure(f"{name}, peak PSS", "MiB", our_mib, their_mib, peer.name, at_most=0.4)
    yield Figure(
        f"first {name}, from one handler, mean",
        "ms",
        first_ours.mean_ms,
        first_theirs.mean_ms,
        peer.name,
    )


def cold_start(node: Node) -> Iterator[Figure]:
    def create_and_invoke() -> None:
        name = f"new{time.monotonic_ns()}"
        node.deploy(name, f"{SOURCE}\nNAME = {name!r}\n", "noop")
        node.result(name, {"n": 1})

    def start_python() -> None:
        subprocess.run([sys.executable, "-c", "import json"], check=True)

    sides = (partial(took_ms, work) for work in (create_and_invoke, start_python))
    ours, theirs = medians_in_turn(COLD_STARTS, *sides)
    peer = 'python -c "import json"'
    yield Figure("create an action and get a reply", "ms", ours, theirs, peer, at_most=0.75)


def many_actions(node: Node) -> Iterator[Figure]:
    names = [f"action{number}" for number in range(REGISTERED)]
    for name in names:
        node.deploy(name, f"{SOURCE}\nNAME = {name!r}\n", "noop")
    used = names[:: REGISTERED // IN_USE]
    many, one = throughputs(32, Load.on(node, *used), Load.on(node, used[0]))
    yield Figure(
        f"{REGISTERED:,} actions, {IN_USE} in use", "/s", many, one, "one action", at_least=0.5
    )
