"""Closed-loop load from wrk, and open-loop load from arrivals.c."""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .. import processes
from ..node import ROOT, Node, basic, result_path

SCRIPT = Path(__file__).with_name("load.lua")

_seeds = itertools.count(1)


@dataclass(frozen=True)
class Run:
    per_second: float
    cpu_us: dict[str, float]
    """The server's CPU time for a call, by thread."""

    @property
    def total_cpu_us(self) -> float:
        return sum(self.cpu_us.values())


@dataclass(frozen=True)
class Load:
    port: int
    key: str
    paths: Sequence[str]
    pid: int
    """The server's first process."""
    body: bytes = b'{"n":1}'

    @classmethod
    def on(cls, node: Node, *actions: str) -> Self:
        return cls(node.port, node.key, [result_path(name) for name in actions], node.process.pid)

    def run(self, connections: int, seconds: int) -> Run:
        with tempfile.NamedTemporaryFile(buffering=0) as body:
            body.write(self.body)
            command = [
                *("wrk", "--threads=1", f"--connections={connections}", f"--duration={seconds}s"),
                *(f"--script={SCRIPT}", f"--header=Authorization: {basic(self.key)}"),
                *(f"http://127.0.0.1:{self.port}", "--", body.name, *self.paths),
            ]
            before = processes.cpu_seconds_by_thread(self.pid)
            report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            used = processes.cpu_seconds_by_thread(self.pid)
        totals = re.search(r"(\d+) requests in.*Requests/sec:\s*([\d.]+)", report, re.S)
        if totals is None or "Non-2xx" in report or "Socket errors" in report:
            raise RuntimeError(f"some requests failed:\n{report}")
        calls, per_second = map(float, totals.groups())
        cpu_us = {name: 1e6 * (used[name] - before.get(name, 0)) / calls for name in used}
        return Run(per_second, cpu_us)

    def per_second(self, connections: int, seconds: int) -> float:
        return self.run(connections, seconds).per_second


@dataclass(frozen=True)
class Answer:
    # 0 if the connection was lost.
    status: int
    latency_ms: float
    at_seconds: float


@dataclass(frozen=True)
class Arrivals:
    """A run of `~` in the request becomes a serial number, which is never repeated."""

    port: int
    request: bytes

    def send(self, rate: float, seconds: float, connections: int = 4000) -> list[Answer]:
        words = [ROOT / "build/bench/arrivals", self.port, rate, seconds, next(_seeds), connections]
        report = subprocess.check_output(list(map(str, words)), input=self.request)
        rows = (map(int, line.split()) for line in report.splitlines())
        return [Answer(status, taken_us / 1e3, at_us / 1e6) for status, taken_us, at_us in rows]
