"""Closed-loop load from wrk, and open-loop load from arrivals.c."""

import itertools
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..node import ROOT, Node, basic, result_path

SCRIPT = Path(__file__).with_name("load.lua")

_seeds = itertools.count(1)


@dataclass(frozen=True)
class Load:
    port: int
    key: str
    paths: Sequence[str]

    @classmethod
    def on(cls, node: Node, *actions: str) -> Self:
        return cls(node.port, node.key, [result_path(name) for name in actions])

    def per_second(self, connections: int, seconds: int) -> float:
        command = [
            *("wrk", "--threads=1", f"--connections={connections}", f"--duration={seconds}s"),
            *(f"--script={SCRIPT}", f"--header=Authorization: {basic(self.key)}"),
            *(f"http://127.0.0.1:{self.port}", "--", *self.paths),
        ]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        rate = re.search(r"Requests/sec:\s*([\d.]+)", report)
        if rate is None or "Non-2xx" in report or "Socket errors" in report:
            raise RuntimeError(f"some requests failed:\n{report}")
        return float(rate[1])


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
