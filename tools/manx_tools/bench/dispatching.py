"""What the dispatcher's policy costs for a call, on simulated cores."""

import functools
import subprocess
from collections.abc import Iterator

from ..node import ROOT, Node
from .scenarios import Figure, medians_in_turn

PROGRAM = ROOT / "build/cargo/release/examples/dispatch_cost"
CORES = (2, 16, 224)
ROUNDS = 7
# Actions, waiting calls, and the microseconds that a call takes.
LOADS = (
    (1, 0, 900),
    (1, 10_000, 900),
    (2, 10_000, 900),
    (100, 10_000, 900),
    (1, 10_000, 5),
    (100, 10_000, 5),
)


def _cost_ns(*numbers: int) -> float:
    return float(subprocess.check_output([str(PROGRAM), *map(str, numbers)]))


def figures(_node: Node) -> Iterator[Figure]:
    for load in LOADS:
        measures = (functools.partial(_cost_ns, cores, *load) for cores in CORES)
        least, *others = medians_in_turn(ROUNDS, *measures)
        for cores, cost in zip(CORES[1:], others, strict=True):
            name = "{} cores, {} actions, {:,} wait, {} µs".format(cores, *load)
            yield Figure(name, "ns", cost, least, f"{CORES[0]} cores, simulated", at_most=1.5)
