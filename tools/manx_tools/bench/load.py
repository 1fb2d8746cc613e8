"""Closed-loop load from wrk."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..node import basic

SCRIPT = Path(__file__).with_name("load.lua")


@dataclass(frozen=True)
class Load:
    port: int
    key: str
    paths: Sequence[str]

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
