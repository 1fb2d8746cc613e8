"""Python, Node.js, a threaded C program and the server, under each allocator."""

import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ..node import MANX, ROOT, Node
from .load import Load
from .scenarios import SOURCE

PYTHON = """
import json
rows = [{"id": n, "text": "x" * (n % 2000), "tags": list(range(n % 90))} for n in range(8000)]
for _ in range(2):
    rows = json.loads(json.dumps(rows))
print(sum(len(row["text"]) + len(row["tags"]) for row in rows))
"""
NODE = """
const kept = new Array(4096);
let total = 0;
for (let n = 0; n < 150000; n++) {
  const buffer = Buffer.alloc(256 + (n * 7919) % 16384, n);
  kept[(n * 31) % kept.length] = buffer;
  total += buffer.toString("hex", 0, 64).length + buffer[buffer.length - 1];
}
console.log(total);
"""
CHURN = str(ROOT / "build/bench/churn")
PROGRAMS = {
    "Python": [sys.executable, "-c", PYTHON],
    "Node.js": ["node", "-e", NODE],
    "threaded C": [CHURN, "4", "500000"],
}
ALLOCATORS = ("glibc", "tcmalloc", "jemalloc", "mimalloc")
ROUNDS, SERVER_ROUNDS, CONNECTIONS = 15, 60, 32

Row = dict[str, Any]


def _plain_server() -> Path:
    """The same program, calling the C library's malloc. It finds libraries as `manx` does."""
    build = ["cargo", "build", "--quiet", "--release", "--locked", "--features", "system-malloc"]
    subprocess.run(build, cwd=ROOT, check=True)
    return Path(shutil.copy(ROOT / "build/cargo/release/manx", ROOT / "build/bench/manx"))


def _round(loads: list[Load], chance: random.Random) -> list[float]:
    """The seconds for 100,000 calls on each, taken in a random order."""
    order = chance.sample(range(len(loads)), len(loads))
    seconds = {index: 1e5 / loads[index].per_second(CONNECTIONS, 1) for index in order}
    return [seconds[index] for index in range(len(loads))]


def _server_rows(folder: Path) -> Iterator[Row]:
    plain = _plain_server()
    commands: dict[str, list[str | Path]] = {
        name: [MANX, "alloc", "run", "--allocator", name, "--", plain] for name in ALLOCATORS
    }
    commands["as shipped"] = [MANX]
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Node(folder / it, command=commands[it])) for it in commands]
        for node in nodes:
            node.deploy("noop", SOURCE, "noop")
        loads = [Load.on(node, "noop") for node in nodes]
        chance = random.Random(0)
        rounds = [_round(loads, chance) for _ in range(SERVER_ROUNDS + 1)][1:]
        for name, node, seconds in zip(commands, nodes, zip(*rounds, strict=True), strict=True):
            # The machine's own speed drifts, so each round's mean is taken out of the spread.
            offsets = [own - statistics.mean(row) for own, row in zip(seconds, rounds, strict=True)]
            files = (Path(f"/proc/{node.process.pid}/{it}") for it in ("status", "smaps_rollup"))
            fields = (line.split() for file in files for line in file.read_text().splitlines())
            kib = {it[0]: int(it[1]) for it in fields if it[-1] == "kB"}
            yield {
                "allocator": name,
                "seconds": statistics.mean(seconds),
                # Student's t, for that many rounds.
                "seconds_ci95": 2.0 * statistics.stdev(offsets) / SERVER_ROUNDS**0.5,
                "peak_rss_mib": kib["VmHWM:"] / 1024,
                "hugepage_percent": 100 * kib["AnonHugePages:"] / kib["Anonymous:"],
            }


def report(table: TextIO) -> list[dict[str, object]]:
    results: dict[str, list[Row]] = {}
    for name, command in PROGRAMS.items():
        compare = [str(MANX), "alloc", "compare", "--json", "--repeats", str(ROUNDS), "--"]
        results[name] = json.loads(subprocess.check_output([*compare, *command]))
    with tempfile.TemporaryDirectory() as folder:
        results["the server"] = list(_server_rows(Path(folder)))
    for name, rows in results.items():
        for row in rows:
            print(
                f"{name:<12}{row['allocator']:<12}{row['seconds']:7.3f} s ± "
                f"{row['seconds_ci95']:.3f}{row['seconds'] / rows[0]['seconds']:6.2f}x"
                f"{row['peak_rss_mib']:6.0f} MiB{row['hugepage_percent']:4.0f}% in hugepages"
                f"{', recommended' if row.get('is_recommended') else ''}",
                file=table,
            )
    return [{"name": name, **row} for name, rows in results.items() for row in rows]
