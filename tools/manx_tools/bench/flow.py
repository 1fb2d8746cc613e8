"""libmanxflow: what a stage costs, and a receiving pipeline beside hand-written calls."""

import subprocess
from collections.abc import Iterator
from functools import partial

from ..node import ROOT, Node
from .scenarios import Figure, medians_in_turn

ROUNDS, SECONDS = 9, 0.5
LIMIT_NS = 200
WAYS = {
    "on the spot": ("submit",),
    "through a queue": ("submit", "inline_bytes=0", "queue=1024"),
}
PEERS = {"zlib": ("OpenSSL, zlib, simdjson", 1.5), "isal": ("OpenSSL, ISA-L, simdjson", 0.9)}


def _measure(program: str, column: int, *arguments: object) -> float:
    command = [str(word) for word in (ROOT / "build/flow" / program, SECONDS, *arguments)]
    return float(subprocess.check_output(command).split()[column])


def figures(_: Node) -> Iterator[Figure]:
    for name, arguments in WAYS.items():
        [nanoseconds] = medians_in_turn(ROUNDS, partial(_measure, "overhead", 0, *arguments))
        yield Figure(f"One more stage, {name}", "ns", nanoseconds, LIMIT_NS, "the limit", at_most=1)
    for kilobytes in (2, 64):
        for column, basis in enumerate(("", ", by CPU time")):
            ways = (
                partial(_measure, "pipeline", column, kilobytes << 10, way)
                for way in ("flow", *PEERS)
            )
            ours, *theirs = medians_in_turn(ROUNDS, *ways)
            for rate, (peer, target) in zip(theirs, PEERS.values(), strict=True):
                name = f"Receive to parse, {kilobytes} KB{basis}"
                yield Figure(name, "/s", ours, rate, peer, at_least=None if basis else target)
