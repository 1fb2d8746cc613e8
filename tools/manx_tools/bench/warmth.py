"""Sixteen interleaved functions, with scheduling by warm cores on and off."""

import random
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from .. import burst
from ..node import Node, result_path
from .load import Load
from .scenarios import ROUND_SECONDS, Figure, medians_in_turn

FUNCTIONS = [f"walker{number}" for number in range(16)]
ROUNDS, CALLS = 9, 2000
PEER = "warm_cores = false"
# A call follows a random cycle through about 100 KiB of its own, so eight fit in a 1 MiB L2.
WALKER = """
import array, random
order = random.Random({seed}).sample(range(1500), 1500)
lines = array.array("q", bytes(64 * 1500))
for here, there in zip(order, order[1:] + order[:1]):
    lines[8 * here] = 8 * there
def main(args):
    at = 0
    for _ in range(1500):
        at = lines[at]
    return {{"at": at}}
"""


def _latencies_us(node: Node) -> list[float]:
    """One call at a time, each to a function chosen at random."""
    requests = [burst.post(result_path(name), node.key, {}) for name in FUNCTIONS]
    latencies = []
    with socket.create_connection(("127.0.0.1", node.port)) as link:
        for request in random.Random(0).choices(requests, k=CALLS):
            start = time.perf_counter()
            link.sendall(request)
            reply = link.recv(4096)
            latencies.append((time.perf_counter() - start) * 1e6)
            if not reply.endswith(b'{"at":0}'):
                raise RuntimeError(f"the call failed: {reply!r}")
    return latencies


def figures(warm: Node) -> Iterator[Figure]:
    with Node(warm.data_dir.with_name("peer"), f"dispatch.{PEER}") as plain:
        nodes = [warm, plain]
        for node in nodes:
            for seed, name in enumerate(FUNCTIONS):
                node.deploy(name, WALKER.format(seed=seed))
            _latencies_us(node)

        def compare(name: str, unit: str, measure: Callable[[Node], float]) -> Figure:
            on, off = medians_in_turn(ROUNDS, *(partial(measure, node) for node in nodes))
            return Figure(f"{len(FUNCTIONS)} functions, {name}", unit, on, off, PEER)

        def per_second(connections: int, node: Node) -> float:
            paths = [result_path(name) for name in FUNCTIONS]
            return Load(node.port, node.key, paths).per_second(connections, ROUND_SECONDS)

        def p99_us(node: Node) -> float:
            return statistics.quantiles(_latencies_us(node), n=100)[-1]

        yield compare("one at a time, mean", "µs", lambda it: statistics.mean(_latencies_us(it)))
        yield compare("one at a time, p99", "µs", p99_us)
        for connections in (2, 16):
            yield compare(f"{connections} connections", "/s", partial(per_second, connections))
