"""A node with ten times the usual actions, records and keys, beside one with the usual."""

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..node import OWN, Node
from .load import Load
from .scenarios import SOURCE, Figure, medians_in_turn, throughputs, took_ms

ACTIONS, RECORDS, KEYS = 1000, 100_000, 20_000
FACTOR = 10
STORAGE = """
import os, random, time, redis
store = redis.Redis.from_url(os.environ["REDIS_URL"])
def main(args):
    keys = [f"key:{number}" for number in range(args["from"], args["to"])]
    if args["fill"]:
        store.mset(dict.fromkeys(keys, bytes(100)))
        with store.pipeline(transaction=False) as reads:
            for key in keys:
                reads.get(key)
            return [len(reads.execute())]
    keys, start = random.choices(keys, k=2000), time.perf_counter()
    assert all(map(store.get, keys))
    return [(time.perf_counter() - start) / len(keys) * 1e6]
"""


def filled(folder: Path, factor: int) -> Node:
    node = Node(folder, f"records.max_count = {factor * RECORDS}")
    with ThreadPoolExecutor(8) as pool:
        names = [f"action{number}" for number in range(factor * ACTIONS)]
        list(pool.map(lambda it: node.deploy(it, f"{SOURCE}\nNAME = {it!r}\n", "noop"), names))
    node.deploy("storage", STORAGE)
    for start in range(0, factor * KEYS, 5000):
        node.result("storage", {"from": start, "to": start + 5000, "fill": True})
    node.result("action1")
    calls = 0.0
    while calls < factor * RECORDS:
        calls += Load.on(node, "action0").per_second(32, 1)
    return node


def server_mib(node: Node) -> float:
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def getting(path: str) -> Callable[[Node], float]:
    return lambda node: 1000 * took_ms(lambda: node.request("GET", path).expect(200))


def start_ms(node: Node) -> float:
    node.stop()
    return took_ms(node.start)


def figures(idle: Node) -> Iterator[Figure]:
    folder = idle.data_dir.parent
    idle.stop()
    with filled(folder / "large", FACTOR) as large, filled(folder / "usual", 1) as usual:

        def read_us(node: Node) -> float:
            keys = KEYS * (FACTOR if node is large else 1)
            return float(node.result("storage", {"from": 0, "to": keys, "fill": False})[0])

        def deploy_ms(node: Node) -> float:
            return took_ms(lambda: node.deploy("new", f"{SOURCE}\nAT = {time.time()}\n"))

        peer = "a tenth as many"
        ours, theirs = throughputs(32, Load.on(large, "action0"), Load.on(usual, "action0"))
        yield Figure(f"{FACTOR}x as much: a no-op", "/s", ours, theirs, peer)
        measures = [
            ("the server's memory", "MiB", server_mib),
            ("a GET of any key", "µs", read_us),
            ("storing an action", "ms", deploy_ms),
            ("a page of actions", "µs", getting(f"{OWN}/actions")),
            ("a page of records", "µs", getting(f"{OWN}/activations")),
            ("a rare action's records", "µs", getting(f"{OWN}/activations?name=action1")),
            ("counting records", "µs", getting(f"{OWN}/activations?count=true")),
            ("the dashboard's data", "µs", getting("/manx/v1/overview")),
            ("starting", "ms", start_ms),
        ]
        for name, unit, measure in measures:
            sides = (functools.partial(measure, node) for node in (large, usual))
            ours, theirs = medians_in_turn(9, *sides)
            yield Figure(f"{FACTOR}x as much: {name}", unit, ours, theirs, peer, at_most=FACTOR)
