"""A 500 µs service beside a batch job, under each way of sharing its cores."""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ..agent import Agent
from ..node import ROOT, stop_with_parent

PROGRAMS = ROOT / "build/bench"
SERVICE_NS = 500_000
MAX_SERVICE_CORES = 8
MAX_P99_RATIO, MIN_IDLE_SHARE = 1.15, 0.90

ALONE, PLAIN, MANX = "no batch", "plain sharing", "Manx"
IDLE, IDLE_APART = "SCHED_IDLE, same session", "SCHED_IDLE, own session"
JOBS = {"spin": "spinning", "stream": "streaming"}


@dataclass(frozen=True)
class Result:
    job: str
    sharing: str
    tier: str
    p50_us: float
    p99_us: float
    p999_us: float
    idle_share: float
    """The batch job's part of the time that the service left on its cores."""


@contextlib.contextmanager
def running(*command: object, is_apart: bool = False) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=is_apart,
        preexec_fn=stop_with_parent,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def exchange(process: "subprocess.Popen[str]", prompt: str = "\n") -> str:
    assert process.stdin
    assert process.stdout
    process.stdin.write(prompt)
    process.stdin.flush()
    return process.stdout.readline()


def listed(cores: list[int]) -> str:
    return ",".join(map(str, cores))


class Comparison:
    def __init__(self, seconds: float, with_module: bool) -> None:
        self.seconds, self.with_module = seconds, with_module
        self.pacer, *self.cores = sorted(os.sched_getaffinity(0))[: MAX_SERVICE_CORES + 1]
        self.steps = 10_000

    def calibrate(self) -> None:
        """Sizes a request as it really runs, alone and after a sleep, and not in a warm loop."""
        for _ in range(3):
            command = [PROGRAMS / "service", self.steps, self.seconds / 10, self.pacer, *self.cores]
            output = subprocess.check_output(list(map(str, command)), input=b"\n")
            _, cpu_ns, *latencies = output.split()
            self.steps = max(1, round(self.steps * SERVICE_NS * len(latencies) / int(cpu_ns)))

    def _job(self, job: str, sharing: str) -> list[object]:
        idle_class = ["chrt", "--idle", 0] if sharing in (IDLE, IDLE_APART) else []
        taskset = ["taskset", "--cpu-list", listed([self.pacer, *self.cores])]
        return [*taskset, *idle_class, PROGRAMS / "batch", job, len(self.cores) + 1, *self.cores]

    def _config(self, service: int, job: int) -> str:
        return f"""
            agent.housekeeping_cpus = "{self.pacer}"
            lending = {{ module = {json.dumps(self.with_module)}, adopt_batch_jobs = false }}
            primary = [{{ pid = {service}, cpus = "{listed(self.cores)}" }}]
            harvest = [{{ pid = {job} }}]
        """

    def measure(self, job: str, sharing: str) -> Result:
        with contextlib.ExitStack() as stack:
            arguments = (self.steps, self.seconds, self.pacer, *self.cores)
            service = stack.enter_context(running(PROGRAMS / "service", *arguments))
            if exchange(service, prompt="") != "ready\n":
                raise RuntimeError("the service did not start")
            batch, tier = None, ""
            if sharing != ALONE:
                command = self._job(job, sharing)
                batch = stack.enter_context(running(*command, is_apart=sharing != IDLE))
                exchange(batch)
            if batch and sharing == MANX:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                agent = stack.enter_context(Agent(folder, self._config(service.pid, batch.pid)))
                tier = agent.status()["tier"]
                if self.with_module and tier != "hardware":
                    raise RuntimeError(
                        f"the agent cannot use the module: {agent.status()['notes']}"
                    )
            time.sleep(0.4)

            batch_ns = -int(exchange(batch)) if batch else 0
            began_ns = time.monotonic_ns()
            service_ns = int(exchange(service))
            idle_ns = (time.monotonic_ns() - began_ns) * len(self.cores) - service_ns
            batch_ns += int(exchange(batch)) if batch else 0
            latencies = sorted(int(line) / 1000 for line in service.stdout or ())
        p50, p99, p999 = (latencies[int(len(latencies) * part)] for part in (0.5, 0.99, 0.999))
        return Result(job, sharing, tier, p50, p99, p999, batch_ns / idle_ns)


def median_of(results: tuple[Result, ...]) -> Result:
    names = ("p50_us", "p99_us", "p999_us", "idle_share")
    p50, p99, p999, share = (statistics.median(getattr(r, name) for r in results) for name in names)
    return dataclasses.replace(results[0], p50_us=p50, p99_us=p99, p999_us=p999, idle_share=share)


def compare(rounds: int, seconds: float, with_module: bool) -> list[Result]:
    """The cases take turns, and each figure is a median over the rounds."""
    comparison = Comparison(seconds, with_module)
    sharings = (PLAIN, IDLE_APART, IDLE, MANX)
    cases = [("", ALONE), *((job, sharing) for job in JOBS for sharing in sharings)]
    table = []
    for number in range(rounds):
        if sys.stderr.isatty():
            print(f"lending: round {number + 1} of {rounds}", end="\r", file=sys.stderr)
        comparison.calibrate()
        table.append([comparison.measure(*case) for case in cases])
    return [median_of(column) for column in zip(*table, strict=True)]


def verdict(result: Result, ratio: float) -> str:
    def judged(target: str, is_met: bool) -> str:
        return f"{target} {'met' if is_met else 'MISSED'}"

    if result.sharing != MANX:
        return ""
    tail = judged(f"p99 <= {MAX_P99_RATIO}x", ratio <= MAX_P99_RATIO)
    share = judged(f"idle CPU >= {MIN_IDLE_SHARE:.0%}", result.idle_share >= MIN_IDLE_SHARE)
    return f"{tail}, {share}" if result.job == "spin" else tail


def report(
    out: TextIO, rounds: int = 9, seconds: float = 3, with_module: bool = False
) -> list[dict[str, object]]:
    if os.geteuid() != 0 or len(os.sched_getaffinity(0)) < 2:
        print("The lending comparison is left out: it needs root and two cores.", file=out)
        return []
    results = compare(rounds, seconds, with_module)
    columns = "".join(
        f"{name:>10}" for name in ("p50 µs", "p99 µs", "p99.9 µs", "p99/alone", "idle CPU")
    )
    print(f"{'a 500 µs service at 25% load, beside':<40}{columns}", file=out)
    figures: list[dict[str, object]] = []
    for result in results:
        tier = f" ({result.tier} tier)" if result.tier else ""
        name = f"{JOBS[result.job]}: {result.sharing}{tier}" if result.job else result.sharing
        ratio = result.p99_us / results[0].p99_us
        times = "".join(f"{us:>10,.0f}" for us in (result.p50_us, result.p99_us, result.p999_us))
        line = (
            f"{name:<40}{times}{ratio:>9.2f}x{result.idle_share:>10.0%}  {verdict(result, ratio)}"
        )
        print(line.rstrip(), file=out, flush=True)
        figures.append({"name": name, **dataclasses.asdict(result), "ratio": ratio})
    return figures


@contextlib.contextmanager
def loaded(module: Path) -> Iterator[None]:
    """Leaves the module as it was found, loaded or not."""
    is_ours = not Path("/sys/module/manx_lend").exists()
    if is_ours and subprocess.run(["insmod", module]).returncode != 0:
        sys.exit("The module did not load. `manx doctor` may say why.")
    try:
        yield
    finally:
        if is_ours:
            subprocess.run(["rmmod", "manx_lend"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-kmod", description=__doc__)
    parser.add_argument("module", type=Path, help="manx_lend.ko, which is loaded for the run")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=3, help="for each case in a round")
    parser.add_argument("--json", action="store_true", help="also print JSON")
    options = parser.parse_args()
    with loaded(options.module):
        out = sys.stderr if options.json else sys.stdout
        figures = report(out, options.rounds, options.seconds, with_module=True)
    if options.json:
        print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
