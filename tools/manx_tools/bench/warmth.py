"""Sixteen interleaved functions, with scheduling by warm cores on and off."""

import random
import socket
import statistics
import time
from collections.abc import Iterator

from .. import burst
from ..node import Node, result_path
from .load import Load
from .scenarios import Figure, rates_in_turn

FUNCTIONS = [f"walker{number}" for number in range(16)]
# Short turns, because the machine's own speed changes by more than the effect.
TURNS, CALLS, RATE_ROUNDS = 200, 200, 15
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


def _latencies_us(node: Node, seed: int) -> list[float]:
    """One call at a time, each to a function chosen at random."""
    requests = [burst.post(result_path(name), node.key, {}) for name in FUNCTIONS]
    latencies = []
    with socket.create_connection(("127.0.0.1", node.port)) as link:
        for request in random.Random(seed).choices(requests, k=CALLS):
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
            _latencies_us(node, 0)
        samples: list[list[float]] = [[], []]
        for turn in range(TURNS):
            for node, latencies in zip(nodes, samples, strict=True):
                latencies += _latencies_us(node, turn)
        title = f"{len(FUNCTIONS)} functions"
        for percent in (50, 99):
            on, off = (statistics.quantiles(each, n=100)[percent - 1] for each in samples)
            yield Figure(f"{title}, one call at a time, p{percent}", "µs", on, off, PEER)

        loads = [Load.on(node, *FUNCTIONS) for node in nodes]
        for connections in (2, 16):
            on, off = rates_in_turn(RATE_ROUNDS, connections, *loads)
            yield Figure(f"{title}, {connections} connections", "/s", on, off, PEER)
