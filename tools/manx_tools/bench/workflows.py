"""What speculation gains and costs, and what one more stage costs."""

import contextlib
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..node import MANX, OWN, ROOT, Node
from ..processes import descendants
from ..redis_server import RedisServer
from .load import Load
from .scenarios import NO_OP, Figure, rates_in_turn

Payload = dict[str, object]
PEER = "in order"
WARM_UP, RUNS, BLOCKS, STAGES = 30, 200, 4, 6
CHAIN = """
import time, zlib
from manx import workflow as wf
def stage(args):
    time.sleep(0.04)
    return {"n": args["n"] + 1}
def other(args):
    time.sleep(0.04)
    return {"n": args["n"] + 2}
def coin(args):
    time.sleep(0.04)
    return {"value": zlib.crc32(str(args["n"]).encode()) % 2}
main = wf.sequence(*[stage] * 6)
"""
# SpecFaaS's functions take about 20 ms, and MXFaaS's are blocked for 70% of their time. The
# examples' own work is a hundredth of that, so each function is given the rest.
LENGTHENED = """
import time as _time
def _lengthened(function):
    def run(args):
        end = _time.thread_time() + 0.006
        while _time.thread_time() < end:
            pass
        _time.sleep(0.014)
        return function(args)
    return run
for _name, _value in list(globals().items()):
    if getattr(_value, "__globals__", None) is globals() and not _name.startswith("_"):
        globals()[_name] = _lengthened(_value)
"""


def _busy_seconds() -> float:
    """The CPU time of the nodes, Redis and every handler, killed ones included."""
    ticks = 0
    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _deploy(node: Node, source: str) -> None:
    file = node.data_dir.parent / "workflow.py"
    file.write_text(source)
    env = {"MANX_DATA_DIR": str(node.data_dir)}
    for name, *flags in (["plain"], ["eager", "--speculate"]):
        command = [str(MANX), "workflow", "deploy", name, *flags, str(file)]
        command += ["--python", sys.executable]
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)


def _call(node: Node, name: str, payload: Payload) -> None:
    record = node.request("POST", f"{OWN}/actions/{name}?blocking=true", payload).json
    if record["response"]["status"] not in ("success", "application error"):
        raise RuntimeError(f"{name} failed: {record}")


def _compare(node: Node, draw: Callable[[random.Random], Payload], runs: int) -> list[list[float]]:
    """Mean milliseconds of latency, then of CPU: each with speculation, then without."""
    totals = [[0.0, 0.0], [0.0, 0.0]]
    for block in range(BLOCKS + 1):
        for side, name in enumerate(("eager", "plain")):
            pick, start, busy = random.Random(block), time.monotonic(), _busy_seconds()
            for _ in range(runs // BLOCKS if block else WARM_UP):
                _call(node, name, draw(pick))
            if block:
                totals[0][side] += (time.monotonic() - start) * 1000 / runs
                totals[1][side] += (_busy_seconds() - busy) * 1000 / runs
    return totals


def _chains(node: Node) -> Iterator[Figure]:
    _deploy(node, CHAIN)
    (eager, plain), _ = _compare(node, lambda pick: {"n": pick.randrange(4)}, 20)
    yield Figure("Six 40 ms stages, predictable", "/s", 1000 / eager, 1000 / plain, PEER, 4)
    _deploy(node, CHAIN + "main = wf.repeat(3, wf.if_(coin, stage, other))")
    (eager, plain), _ = _compare(node, lambda pick: {"n": pick.getrandbits(48)}, 20)
    yield Figure("Six 40 ms stages, unpredictable", "ms", eager, plain, PEER, at_most=1.1)


def _examples() -> dict[str, tuple[list[Payload], Callable[[random.Random], Payload]]]:
    """Each one's first calls, and its input. One run in ten goes another way, on an input that has
    never been seen, so that only the branch predictor can speak for it."""

    def home(pick: random.Random) -> Payload:
        return {"home": "lake", "token": "secret" if pick.random() < 0.9 else os.urandom(8).hex()}

    def bank(pick: random.Random) -> Payload:
        usual: Payload = {"account": "ann", "token": "secret", "to": "bob", "cents": 1}
        odd = pick.choice(
            [{"token": os.urandom(8).hex()}, {"to": "eve", "note": os.urandom(8).hex()}]
        )
        return usual if pick.random() < 0.9 else usual | odd

    def hotel(pick: random.Random) -> Payload:
        night = "free" if pick.random() < 0.9 else "full"
        return {
            "guest": "ann" if night == "free" else os.urandom(8).hex(),
            "city": "Douglas",
            "night": night,
        }

    accounts: list[Payload] = [
        {"account": it, "token": "secret", "cents": 10**9} for it in ("ann", "bob", "eve")
    ]
    return {
        "smart_home": ([{"home": "lake", "token": "secret", "fahrenheit": 86}], home),
        "banking": (accounts, bank),
        "hotel": ([{"city": "Douglas", "hotel": "Quay", "rooms": 10**6, "cents": 8000}], hotel),
    }


def _applications(folder: Path) -> Iterator[Figure]:
    with (
        RedisServer(folder) as server,
        Node(folder / "examples", f'storage.redis = "{server.url()}"') as node,
        server.client() as client,
    ):
        client.sadd("watched-accounts", "eve")
        client.hset("taken:Quay", "full", 10**6)
        for name, (first_calls, draw) in _examples().items():
            source = (ROOT / f"examples/workflows/{name}.py").read_text()
            _deploy(node, source + LENGTHENED)
            for payload in first_calls:
                node.result("plain", payload | {"register": True})
            (eager, plain), cpu = _compare(node, draw, RUNS)
            yield Figure(f"{name}, 20 ms stages", "/s", 1000 / eager, 1000 / plain, PEER, 2.5)
            yield Figure(f"{name}, CPU a run", "ms", cpu[0], cpu[1], PEER, at_most=1.15)
            _deploy(node, source)
            (eager, plain), _ = _compare(node, draw, RUNS)
            yield Figure(f"{name}, bare", "/s", 1000 / eager, 1000 / plain, PEER)


def _further_stage(node: Node) -> Figure:
    node.deploy("no-op", NO_OP)
    for length in (1, 1 + 2 * STAGES):
        node.deploy_sequence(f"chain{length}", ["no-op"] * length)
    names = ("no-op", "chain1", f"chain{1 + 2 * STAGES}")
    rates = rates_in_turn(7, 1, *(Load.on(node, name) for name in names))
    alone, short, long = (1e6 / rate for rate in rates)
    further = (long - short) / (2 * STAGES)
    return Figure("A further no-op stage", "us", further, alone, "a call by HTTP", at_most=0.5)


def figures(node: Node) -> Iterator[Figure]:
    yield _further_stage(node)
    yield from _chains(node)
    yield from _applications(node.data_dir.parent)
