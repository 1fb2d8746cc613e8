"""`make run` and `make demo`: a node, the examples, and a short measured tour."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from . import burst, examples, processes
from .node import MANX, Node, result_path

DEFAULT_PORT = 3233
BURST_SIZE = 64
BURSTS = 7
SPINNER = [sys.executable, "-S", "-c", "while True: pass"]


def measure(node: Node, name: str, make_payload: Callable[[], object]) -> burst.Latency:
    def fire() -> burst.Latency:
        path = result_path(name)
        return burst.fire(
            node.port, [burst.post(path, node.key, make_payload()) for _ in range(BURST_SIZE)]
        )

    return burst.Latency.median_of([fire() for _ in range(BURSTS)])


def show_bursts(node: Node, makers: dict[str, Callable[[], object]]) -> None:
    print(f"\nBursts of {BURST_SIZE} requests at once (the median of {BURSTS} bursts)\n")
    print(f"  {'action':<12}{'first call':>12}{'mean':>11}{'slowest':>11}{'node memory':>14}")
    for name, make_payload in makers.items():
        start = time.perf_counter()
        node.result(name, make_payload())
        first_ms = (time.perf_counter() - start) * 1000
        latency = measure(node, name, make_payload)
        print(
            f"  {name:<12}{first_ms:>9.1f} ms{latency.mean_ms:>8.1f} ms"
            f"{latency.slowest_ms:>8.1f} ms{processes.pss_mib(node.process.pid):>10.0f} MiB"
        )
    print("\n  Memory is the PSS of the server and of every function loaded so far.")


@contextlib.contextmanager
def spinners(launcher: list[str], count: int, are_apart: bool) -> Iterator[list[int]]:
    """Busy loops. Those apart have a session each, as another user's job would."""
    command = [*launcher, *SPINNER]
    jobs = [subprocess.Popen(command, start_new_session=are_apart) for _ in range(count)]
    try:
        time.sleep(0.3)
        yield [job.pid for job in jobs]
    finally:
        for job in jobs:
            job.terminate()
            job.wait()


def show_batch(node: Node, make_payload: Callable[[], object]) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"\nThe thumbnail bursts again, beside a batch job that wants all {cores} cores\n")
    print(f"  {'batch job':<24}{'mean':>11}{'slowest':>11}{'its share of the CPU':>23}")
    cases = [
        ("none", [], 0),
        ("under manx batch", [str(MANX), "batch", "--quiet", "--"], cores),
        ("as an ordinary process", [], cores),
    ]
    # Without a cgroup of its own, a job yields only within its session, and this says so.
    probe = subprocess.run([MANX, "batch", "--", "true"], check=True, capture_output=True)
    *warnings, _usage = probe.stderr.decode().splitlines()
    warning = " ".join(warnings)
    for label, launcher, count in cases:
        with spinners(launcher, count, are_apart=not warning) as pids:
            start, used = time.monotonic(), -sum(map(processes.cpu_seconds, pids))
            latency = measure(node, "thumbnail", make_payload)
            used += sum(map(processes.cpu_seconds, pids))
            share = used / cores / (time.monotonic() - start)
        print(f"  {label:<24}{latency.mean_ms:>8.1f} ms{latency.slowest_ms:>8.1f} ms{share:>23.0%}")
    print(
        f"\n  Bursts are {burst.SETTLE_SECONDS * 1000:.0f} ms apart. "
        "All figures were measured just now, in the software tier."
    )
    if warning:
        print(f"\n  The jobs ran in the node's own session.\n  {warning}")


def show_guard(command: Sequence[str | Path] = (MANX,)) -> None:
    """`manx trial` does the measuring, and says why if it cannot."""
    print("\nA service that syncs every request, beside a batch job that floods its disk\n")
    with tempfile.TemporaryDirectory() as folder:
        files = ("--state-dir", folder, "--html", f"{folder}/trial.html")
        brief = ("--only", "disk", "--rounds", "1", "--seconds", "1.5", "--yes", "--json")
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*command, "trial", *brief, *files], text=True, **pipes) as trial:
            try:
                printed, said = trial.communicate()
            finally:
                # After Ctrl-C, it must have the time to remove its cgroups.
                trial.terminate()
                trial.wait()
    if not printed:
        print(f"  This was not measured. {said.strip()}")
        return
    report = json.loads(printed)
    for skipped in report["skipped"]:
        print(f"  This was not measured: {skipped['reason']}.")
        print(f"  To see it, run: sudo {shlex.quote(str(MANX))} trial --only disk")
    for outcome in report["mechanisms"]:
        if outcome["failure"]:
            print(f"  The measurement failed: {outcome['failure']}.")
        else:
            show_flood(outcome)


def show_flood(outcome: Any) -> None:
    medians = {
        (figure["name"], case): spread["median"]
        for figure in outcome["figures"]
        for case, spread in figure["values"].items()
    }
    print(f"  {'batch job':<24}{'median':>11}{'p99':>11}{'the job writes':>23}")
    for case, label in (("alone", "none"), ("on", "under the guard"), ("off", "unrestrained")):
        p50_ms, p99_ms = (medians[name, case] / 1000 for name in ("p50 µs", "p99 µs"))
        rate = medians.get(("job's MiB/s", case), 0)
        print(f"  {label:<24}{p50_ms:>8.2f} ms{p99_ms:>8.2f} ms{rate:>17.0f} MiB/s")
    for episode in (it for it in outcome["episodes"] if it["resource"] == "disk"):
        print(f"\n  `manx why` blames {episode['culprit']}, and the guard {episode['action']}.")
        break


def give_tour(node: Node) -> None:
    examples.deploy(node)
    print(f"Manx is serving at {node.url}, with the functions in examples/ deployed.")
    makers = examples.payload_makers()
    show_bursts(node, makers)
    show_batch(node, makers["thumbnail"])


def show_next_steps(node: Node) -> None:
    print(f"""
The node keeps serving until Ctrl-C. In another terminal, try:

  export PATH={shlex.quote(str(MANX.parent))}:$PATH MANX_DATA_DIR={shlex.quote(str(node.data_dir))}
  manx action invoke order --result -p id first -p items '{{"tea": 2}}'
  manx activation list
  curl {node.url}/metrics

The dashboard is at {node.url}/dashboard, and its key is in {node.data_dir / "auth"}.""")


def preferred_port() -> int:
    try:
        socket.create_server(("127.0.0.1", DEFAULT_PORT)).close()
    except OSError:
        return 0
    return DEFAULT_PORT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", type=Path, metavar="DIR", help="keep serving, with data here")
    folder = parser.parse_args().serve
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        if folder is None:
            with tempfile.TemporaryDirectory() as scratch, Node(Path(scratch)) as node:
                give_tour(node)
            show_guard()
            return 0
        with Node(folder.resolve(), port=preferred_port()) as node:
            give_tour(node)
            show_guard()
            show_next_steps(node)
            return node.process.wait()
    return 0


if __name__ == "__main__":
    sys.exit(main())
