"""Three nodes on loopback: the cache, stages that pass between nodes, and a node's death."""

import contextlib
import random
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..cluster import CACHED, NAMES, EtcdServer, member_flags
from ..node import OWN, Node
from ..redis_server import RedisServer
from .load import Load
from .scenarios import NO_OP, Figure, medians_in_turn, rates_in_turn
from .storage import delayed

ROUND_TRIP_US = 2000
USERS, WARM_UP, CALLS, ROUNDS, STAGES = 30, 300, 100, 9, 10
# Ten accesses, each of them a write one time in five. Two are to keys that all users share.
SESSION = """
import os, random, time
import redis
store = redis.Redis.from_url(os.environ["REDIS_URL"])
def main(args):
    keys = [f"user:{args['user']}:{number}" for number in range(8)]
    keys += [f"shared:{random.randrange(20)}" for _ in range(2)]
    writes = []
    for key in keys:
        if random.random() < 0.2:
            start = time.perf_counter()
            store.set(key, bytes(1024))
            writes.append(time.perf_counter() - start)
        else:
            store.get(key)
    return writes
"""


def _annotations(node: str) -> list[dict[str, str]]:
    return [{"key": "node", "value": node}]


@contextlib.contextmanager
def _cluster(folder: Path, redis_url: str, config: str = CACHED) -> Iterator[list[Node]]:
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(EtcdServer(folder))
        yield [
            stack.enter_context(Node(folder / it, config, flags=member_flags(it, etcd, redis_url)))
            for it in NAMES
        ]


def _counted(nodes: list[Node], name: str) -> float:
    texts = (node.request("GET", "/metrics").body.decode() for node in nodes)
    lines = (line.split() for text in texts for line in text.splitlines())
    return sum(float(words[1]) for words in lines if words[0] == f"manx_storage_cache_{name}_total")


def _sessions(nodes: list[Node], calls: int, writes: list[float]) -> float:
    """Mean milliseconds. A user keeps to a node, as when an action has spread over all three."""
    start = time.monotonic()
    for _ in range(calls):
        user = random.randrange(USERS)
        writes += nodes[user % len(nodes)].result("session", {"user": user})
    return (time.monotonic() - start) * 1000 / calls


def _cache(cached: list[Node], plain: list[Node]) -> Iterator[Figure]:
    for nodes in (cached, plain):
        nodes[0].deploy("session", SESSION, annotations=_annotations("*"))
    _sessions(cached, WARM_UP, [])
    _sessions(plain, WARM_UP // 10, [])
    before = [_counted(cached, name) for name in ("hits", "misses")]
    writes: list[list[float]] = [[], []]
    sides = (
        partial(_sessions, it, CALLS, times)
        for it, times in zip((cached, plain), writes, strict=True)
    )
    ours, theirs = medians_in_turn(ROUNDS, *sides)
    hits, misses = (
        _counted(cached, it) - old for it, old in zip(("hits", "misses"), before, strict=True)
    )
    yield Figure("80% reads, Redis 2 ms away", "ms", ours, theirs, "no cache", at_most=0.5)
    yield Figure("Local hits", "%", 100 * hits / (hits + misses), 100, "all reads", at_least=0.8)
    ours, theirs = (statistics.mean(times) * 1e6 for times in writes)
    yield Figure("A write", "us", ours, theirs, "no cache", at_most=1.15)


def _chain(node: Node) -> Figure:
    for name in NAMES:
        node.deploy(f"on-{name}", NO_OP, annotations=_annotations(name))
    chains = {"spread": [f"on-{NAMES[it % 3]}" for it in range(STAGES)], "local": ["on-a"] * STAGES}
    for name, components in chains.items():
        node.deploy_sequence(name, components, annotations=_annotations("a"))
    rates = rates_in_turn(ROUNDS, 1, *(Load.on(node, name) for name in chains))
    spread, local = (1e6 / rate for rate in rates)
    return Figure("Ten no-op stages over three nodes", "us", spread, local, "on one", at_most=3)


def _recovery(nodes: list[Node]) -> Figure:
    """Until every user has been served again, which takes the dead node's keys and actions."""
    node, dead = nodes[0], nodes[-1]
    node.deploy("session", SESSION, annotations=_annotations(NAMES[-1]))
    dead.process.kill()
    start = time.monotonic()
    for user in range(USERS):
        while (
            node.request("POST", f"{OWN}/actions/session?blocking=true", {"user": user}).status
            != 200
        ):
            time.sleep(0.01)
    return Figure(
        "Service after a node's death", "s", time.monotonic() - start, 10, "the limit", at_most=1
    )


def figures(node: Node) -> Iterator[Figure]:
    folder = node.data_dir.parent
    with (
        RedisServer(folder) as server,
        delayed(server.port, 0, ROUND_TRIP_US) as port,
        # Redis would tell one cluster of the other's writes, in whatever database.
        RedisServer(folder / "plain") as other,
        delayed(other.port, 0, ROUND_TRIP_US) as other_port,
        _cluster(folder / "cached", server.url(0, port)) as cached,
    ):
        own = (f"user:{user}:{number}" for user in range(USERS) for number in range(8))
        keys = [*own, *(f"shared:{number}" for number in range(20))]
        for each in (server, other):
            each.client().mset(dict.fromkeys(keys, bytes(1024)))
        with _cluster(folder / "plain", other.url(0, other_port), "storage.cache = false") as plain:
            yield from _cache(cached, plain)
        yield _chain(cached[0])
        yield _recovery(cached)
