"""The storage service beside direct connections that are kept alive, in the same function."""

import contextlib
import functools
import random
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .. import burst
from ..node import ROOT, Node, result_path, stop_with_parent
from ..redis_server import RedisServer
from . import storage_functions
from .scenarios import BURST_SIZE, Figure, medians_in_turn

SOURCE = Path(storage_functions.__file__).read_text()
PEER = "direct connections"
ROUND_TRIP_US = 1000
# Each invocation reads some of the shared keys one after another, in its own order, and then
# writes a key of its own.
SHARED_KEYS, READS_EACH = 16, 8
VALUE_BYTES = 1024
WARM_UPS, BURSTS = 5, 41
LONE_ROUNDS = 21


@contextlib.contextmanager
def delayed(port: int) -> Iterator[int]:
    command = [str(ROOT / "build/bench/delay"), str(port), str(ROUND_TRIP_US)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=stop_with_parent) as relay:
        try:
            assert relay.stdout
            yield int(relay.stdout.readline())
        finally:
            relay.kill()


def node_on(folder: Path, url: str) -> Node:
    return Node(folder, f'[storage]\nredis = "{url}"')


def overlapping_reads(folder: Path, server: RedisServer) -> Iterator[Figure]:
    keys = [f"shared:{number}" for number in range(SHARED_KEYS)]
    operator = server.client()
    operator.mset(dict.fromkeys(keys, bytes(VALUE_BYTES)))
    with delayed(server.port) as port, node_on(folder, server.url(port=port)) as node:

        def fire(name: str, direct: str | None, seed: int) -> tuple[float, float]:
            """When the last invocation ended, and how many keys Redis was asked for."""
            choose = functools.partial(random.Random(seed).sample, keys, READS_EACH)
            payloads = (
                {"direct": direct, "keys": choose(), "output": f"output:{number}"}
                for number in range(BURST_SIZE)
            )
            requests = [burst.post(result_path(name), node.key, payload) for payload in payloads]
            operator.config_resetstat()
            latency = burst.fire(node.port, requests)
            stats = operator.info("stats")
            return latency.slowest_ms, stats["keyspace_hits"] + stats["keyspace_misses"]

        sides = {"served": None, "direct": server.url(port=port)}
        for name in sides:
            node.deploy(name, SOURCE, "read_and_write")
        rounds = [
            [figure for name, direct in sides.items() for figure in fire(name, direct, seed)]
            for seed in range(WARM_UPS + BURSTS)
        ]
    columns = zip(*rounds[WARM_UPS:], strict=True)
    our_ms, our_reads, their_ms, their_reads = map(statistics.median, columns)
    name = f"{BURST_SIZE} calls, Redis 1 ms away"
    yield Figure(f"{name}, reads sent", "keys", our_reads, their_reads, PEER, at_most=0.5)
    yield Figure(f"{name}, slowest", "ms", our_ms, their_ms, PEER, at_most=1 / 1.3)


def lone_get(folder: Path, server: RedisServer) -> Iterator[Figure]:
    server.client().set("lone", bytes(VALUE_BYTES))
    with node_on(folder, server.url()) as node:
        node.deploy("lone", SOURCE, "time_gets")

        def measure(direct: str | None, count: int, pause_seconds: float) -> float:
            payload = {"direct": direct, "key": "lone", "count": count}
            return float(
                node.result("lone", {**payload, "pause_seconds": pause_seconds})["median_us"]
            )

        for name, count, pause in [("one after another", 1000, 0), ("2 ms apart", 50, 0.002)]:
            sides = (functools.partial(measure, url, count, pause) for url in (None, server.url()))
            ours, theirs = medians_in_turn(LONE_ROUNDS, *sides)
            yield Figure(f"lone GETs on loopback, {name}", "µs", ours, theirs, PEER, at_most=1.5)


def figures(idle: Node) -> Iterator[Figure]:
    """Each part starts a node of its own, because a node's Redis is set when it starts."""
    folder = idle.data_dir.parent
    idle.stop()
    with RedisServer(folder / "redis") as server:
        yield from overlapping_reads(folder / "far", server)
        yield from lone_get(folder / "near", server)
