"""A cold chain, with its stages loaded just in time, at once, and as each is reached."""

import contextlib
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ..node import Node
from ..processes import descendants
from .scenarios import Figure

STAGES = [f"stage{number}" for number in range(4)]
RUNS, LEARNING_RUNS = 100, 5
# Each stage waits for this long, give or take a log-normal spread.
SECONDS, SPREAD = 0.3, 0.15
POLL_SECONDS = 0.01
STAGE = """
import time
model = b"x" * (48 << 20)
time.sleep(0.1)
def main(args):
    time.sleep(args["waits"].pop())
    return args
"""


def _anonymous_mib(pid: int) -> float:
    """Of the processes under a server. Reading this, unlike their PSS, does not slow them."""
    pages = 0
    for member in descendants(pid):
        with contextlib.suppress(OSError), open(f"/proc/{member}/statm") as statm:
            _, resident, backed = map(int, statm.read().split()[:3])
            pages += resident - backed
    return pages / 256


def _run(node: Node, waits: list[float]) -> tuple[float, float]:
    """Its milliseconds, and its MiB-seconds from its start until all of it is unloaded."""

    def invoke() -> float:
        began = time.monotonic()
        node.result("chain", {"waits": waits})
        return (time.monotonic() - began) * 1e3

    pid, mib_seconds, last = node.process.pid, 0.0, time.monotonic()
    at_rest = _anonymous_mib(pid)
    with ThreadPoolExecutor(1) as pool:
        latency = pool.submit(invoke)
        while (mib := _anonymous_mib(pid) - at_rest) > 24 or not latency.done():
            time.sleep(POLL_SECONDS)
            now = time.monotonic()
            mib_seconds, last = mib_seconds + mib * (now - last), now
    return latency.result(), mib_seconds


def figures(usual: Node) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        nodes = []
        for stages in ("just-in-time", "at-once", "targeted"):
            config = f'functions.keep_alive_seconds = 0\nwarming.stages = "{stages}"'
            nodes.append(stack.enter_context(Node(usual.data_dir.with_name(stages), config)))
            for name in STAGES:
                nodes[-1].deploy(name, STAGE)
            nodes[-1].deploy_sequence("chain", STAGES)
        chance, runs = random.Random(0), []
        for _ in range(LEARNING_RUNS + RUNS):
            waits = [SECONDS * chance.lognormvariate(0, SPREAD) for _ in STAGES]
            runs.append([_run(node, waits) for node in nodes])
    each = list(zip(*runs[LEARNING_RUNS:], strict=True))
    p99 = [statistics.quantiles([ms for ms, _ in it], n=100, method="inclusive")[98] for it in each]
    memory = [statistics.mean(mib_seconds for _, mib_seconds in it) for it in each]
    title, at_once, reached = "stages just in time", "all at once", "each when reached"
    yield Figure(f"{title}, memory-time", "MiB·s", memory[0], memory[1], at_once, at_most=0.85)
    yield Figure(f"{title}, p99", "ms", p99[0], p99[1], at_once, at_most=1.05)
    yield Figure(f"{title}, memory-time", "MiB·s", memory[0], memory[2], reached)
    yield Figure(f"{title}, p99", "ms", p99[0], p99[2], reached)
