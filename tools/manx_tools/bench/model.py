"""How fast `manx model` simulates, on one core."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, TextIO

from ..node import MANX

ROUNDS = 3
PROGRAM = (sys.executable, "-S", "-c", "sorted(str(number) for number in range(10000))")
ACCESSES_TARGET = 20e6
SLOWDOWN_TARGET = 10.0


def _model(*arguments: str | Path) -> Any:
    return json.loads(subprocess.check_output([MANX, "model", *arguments, "--json"]))


def _efforts(preset: str, requests: int) -> dict[str, float]:
    """What one seed simulates in a second, from the command's start to its end."""
    rounds = []
    for _ in range(ROUNDS):
        started = time.monotonic()
        study = _model("run", preset, "--set", "run.seeds=1", "--set", f"run.requests={requests}")
        rounds.append(time.monotonic() - started)
    effort = study["cases"][0]["effort"]
    return {name: amount / statistics.median(rounds) for name, amount in effort.items()}


def _recorded_accesses() -> float:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "python.trace"
        command = [str(MANX), "model", "record", "-o", str(trace), "--instructions", "20000000"]
        subprocess.run([*command, "--", *PROGRAM], check=True, stderr=subprocess.DEVNULL)
        rates = [float(_model("misses", trace)["accesses_per_second"]) for _ in range(ROUNDS)]
    return statistics.median(rates)


def report(table: TextIO) -> list[dict[str, object]]:
    figures: list[dict[str, object]] = []

    def add(name: str, value: float, unit: str, target: str = "", is_met: bool = True) -> None:
        verdict = target and f"{target} {'met' if is_met else 'MISSED'}"
        print(f"{name:<58}{value:>14,.1f} {unit:<4} {verdict}", file=table, flush=True)
        figures.append({"name": name, "unit": unit, "manx": value})

    def add_accesses(name: str, rate: float) -> None:
        target = f">= {ACCESSES_TARGET / 1e6:.0f}"
        add(f"cache accesses, {name}", rate / 1e6, "M/s", target, rate >= ACCESSES_TARGET)

    print("the model's own speed, on one core", file=table)
    add_accesses("a recorded program", _recorded_accesses())
    small = _efforts("mosaic/baseline", 10_000)
    add_accesses("16 cores with synthetic streams", small["cache_accesses"])
    add("requests, 16 cores", small["requests"], "/s")
    large = _efforts("umanycore/umanycore", 15_000)
    slowdown = 1 / large["simulated_seconds"]
    add("requests of 13 invocations, 1,024 cores", large["requests"], "/s")
    target, is_met = f"<= {SLOWDOWN_TARGET:.0f}", slowdown <= SLOWDOWN_TARGET
    add("times slower than real, 1,024 cores at 15,000 /s", slowdown, "x", target, is_met)
    return figures
