"""Calls at random times: the examples beside a fixed pool of processes, and overload."""

import functools
import statistics
from collections.abc import Iterator

from .. import burst, examples, processes
from ..node import Node, result_path
from ..redis_server import RedisServer
from . import peers, storage
from .load import Answer, Arrivals
from .scenarios import SOURCE, Figure, medians_in_turn

UTILISATIONS = (25, 50, 70)
ROUNDS, SECONDS = 5, 2
# MXFaaS's rule: the mean may be this many times that of a call alone.
TARGET_RATIO = 2
HALVINGS = 6
ENDLESS_RATE, CLOSED_CONNECTIONS = 1e6, 32
OVERLOAD, OVERLOAD_SECONDS, IN_FLIGHT = 10, 5, 256


def served(answers: list[Answer], seconds: float) -> float:
    """Good replies a second, while calls were arriving."""
    return sum(it.status == 200 and it.at_seconds <= seconds for it in answers) / seconds


def peak(load: Arrivals) -> float:
    return served(load.send(ENDLESS_RATE, 1, CLOSED_CONNECTIONS), 1)


def latencies_ms(load: Arrivals, rate: float, seconds: float) -> list[float]:
    answers = load.send(rate, seconds)
    if failures := {it.status for it in answers} - {200}:
        raise RuntimeError(f"some calls ended with {failures}")
    return [it.latency_ms for it in answers]


def p99_ms(load: Arrivals, rate: float) -> float:
    return statistics.quantiles(latencies_ms(load, rate, SECONDS), n=100)[-1]


def rate_within(load: Arrivals, target_ms: float, highest: float) -> float:
    low, high = 0.0, highest
    for _ in range(HALVINGS):
        rate = (low + high) / 2
        is_met = statistics.fmean(latencies_ms(load, rate, 0.5)) <= target_ms
        low, high = (rate, high) if is_met else (low, rate)
    # A peer that never meets the target is given the benefit of the last doubt.
    return low or high


def compare(node: Node, name: str, payload: object, redis_url: str) -> Iterator[Figure]:
    peer = peers.fixed_pool(name)
    with peers.running(peer, payload, REDIS_URL=redis_url) as (port, pid):
        request = burst.post(result_path(name), node.key, payload)
        loads = [Arrivals(node.port, request), Arrivals(port, request)]
        capacity = statistics.median(peak(loads[1]) for _ in range(3))
        our_mib = 0.0
        for percent in UTILISATIONS:
            rate = capacity * percent / 100
            ours, theirs = medians_in_turn(
                ROUNDS, *(functools.partial(p99_ms, load, rate) for load in loads)
            )
            our_mib = max(our_mib, processes.pss_mib(node.process.pid))
            yield Figure(
                f"{name}, p99 at {percent}%, {rate:,.0f} /s", "ms", ours, theirs, peer.name
            )
        yield Figure(f"{name}, PSS", "MiB", our_mib, processes.pss_mib(pid), peer.name)
        target_ms = TARGET_RATIO * statistics.fmean(latencies_ms(loads[1], capacity / 20, SECONDS))
        highest = max(capacity, peak(loads[0]), peak(loads[0]))
        searches = (functools.partial(rate_within, it, target_ms, highest) for it in loads)
        ours, theirs = medians_in_turn(3, *searches)
        yield Figure(f"{name}, with a mean of {target_ms:.2f} ms", "/s", ours, theirs, peer.name)


def examples_under_load(idle: Node) -> Iterator[Figure]:
    """Each has a node of its own, so that memory is one example's on both sides."""
    folder = idle.data_dir.parent
    idle.stop()
    payloads = {name: make() for name, make in examples.payload_makers().items()}
    payloads["order"] = {"id": "~" * 14, "items": {"tea": 1}}
    with RedisServer(folder / "redis") as server, storage.delayed(server.port, 0) as port:
        url = server.url(port=port)
        for name, payload in payloads.items():
            server.client().hset("stock", "tea", 2**40)
            with Node(folder / name, f'[storage]\nredis = "{url}"\ncache = true') as node:
                examples.deploy(node)
                yield from compare(node, name, payload, url)


def overload(default: Node) -> Iterator[Figure]:
    limit = f"limits.max_in_flight_per_action = {IN_FLIGHT}"
    with Node(default.data_dir.parent / "limited", limit) as limited:
        for node, how in ((limited, "the rest refused"), (default, "4,000 queued")):
            node.deploy("compute", SOURCE, "compute")
            load = Arrivals(node.port, burst.post(result_path("compute"), node.key, {}))
            pairs = []
            for _ in range(3):
                best = peak(load)
                answers = load.send(OVERLOAD * best, OVERLOAD_SECONDS)
                pairs.append((served(answers, OVERLOAD_SECONDS), best))
            ours, best = map(statistics.median, zip(*pairs, strict=True))
            yield Figure(f"{OVERLOAD}x overload, {how}", "/s", ours, best, "peak", at_least=0.8)
