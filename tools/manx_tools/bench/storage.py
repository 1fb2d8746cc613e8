"""The storage service beside direct connections that are kept alive, in the same function."""

import contextlib
import functools
import random
import statistics
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import burst
from ..node import ROOT, Node, result_path, stop_with_parent
from ..redis_server import RedisServer
from . import storage_functions
from .scenarios import BURST_SIZE, Figure, medians_in_turn

SOURCE = Path(storage_functions.__file__).read_text()
PEER = "direct connections"
ROUND_TRIP_US = 1000
READS_EACH = 8
VALUE_BYTES = 1024
WARM_UPS, BURSTS = 5, 21
LONE_ROUNDS = 21
# The cache has the memory that loaded functions leave unused, which is measured once a second.
CACHE_SIZING_SECONDS = 2


@dataclass(frozen=True)
class Workload:
    """Each invocation reads shared keys one after another, and then writes a key of its own."""

    name: str
    shared_keys: int
    value_bytes: int
    link_mbit: int = 0

    def choose(self, keys: list[str], chance: random.Random) -> list[str]:
        return keys if len(keys) == READS_EACH else chance.sample(keys, READS_EACH)


WORKLOADS = [
    Workload("the same 8 keys", READS_EACH, VALUE_BYTES),
    Workload("any 8 of 16 keys", 16, VALUE_BYTES),
    Workload("the same 8, 64 KiB, 1 Gb/s", READS_EACH, 64 << 10, link_mbit=1000),
]


@contextlib.contextmanager
def delayed(port: int, link_mbit: int, round_trip_us: int = ROUND_TRIP_US) -> Iterator[int]:
    command = [str(ROOT / "build/bench/delay"), str(port), str(round_trip_us), str(link_mbit)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=stop_with_parent) as relay:
        try:
            assert relay.stdout
            yield int(relay.stdout.readline())
        finally:
            relay.kill()


def node_on(folder: Path, url: str) -> Node:
    """It may join reads in flight, but keeps no values."""
    return Node(folder, f'[storage]\nredis = "{url}"\ncache = true\ncache_mib = 0')


def overlapping_reads(folder: Path, server: RedisServer, workload: Workload) -> Iterator[Figure]:
    keys = [f"shared:{number}" for number in range(workload.shared_keys)]
    operator = server.client()
    operator.mset(dict.fromkeys(keys, bytes(workload.value_bytes)))
    with (
        delayed(server.port, workload.link_mbit) as port,
        node_on(folder, server.url(port=port)) as node,
    ):

        def fire(name: str, direct: str | None, seed: int) -> tuple[float, float]:
            """When the last invocation ended, and how many keys Redis was asked for."""
            choose = functools.partial(workload.choose, keys, random.Random(seed))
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
    name = f"{BURST_SIZE} calls, {workload.name}"
    yield Figure(f"{name}, reads", "keys", our_reads, their_reads, PEER, at_most=0.5)
    yield Figure(f"{name}, slowest", "ms", our_ms, their_ms, PEER, at_most=1 / 1.3)


def absent_reads(folder: Path, server: RedisServer) -> Figure:
    """The node has its cache here."""
    operator, reads_each = server.client(), 10
    with Node(folder, f'[storage]\nredis = "{server.url()}"\ncache = true') as node:
        node.deploy("absent", SOURCE, "read_absent")
        node.result("absent", {"key": "another", "count": 1})
        time.sleep(CACHE_SIZING_SECONDS)
        request = burst.post(result_path("absent"), node.key, {"key": "none", "count": reads_each})
        operator.config_resetstat()
        burst.fire(node.port, [request] * BURST_SIZE)
    reads = operator.info("stats")["keyspace_misses"]
    name = f"{BURST_SIZE} calls that read an absent key {reads_each} times"
    return Figure(name, "keys", reads, BURST_SIZE * reads_each, PEER, at_most=0.1)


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
        for number, workload in enumerate(WORKLOADS):
            yield from overlapping_reads(folder / f"far{number}", server, workload)
        yield absent_reads(folder / "absent", server)
        yield from lone_get(folder / "near", server)
