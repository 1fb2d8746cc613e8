"""What waiting calls, fresh processes and idle actions cost, and what they cost other calls."""

import concurrent.futures
import resource
import subprocess
import sys
import time
from collections.abc import Iterator

from .. import burst, processes
from ..node import Node, result_path
from .load import Load
from .scenarios import NO_OP, Figure, medians_in_turn

WAITERS, WAIT_SECONDS = 200, 2
IDLE_ACTIONS, FORKS, ROUNDS = 100, 500, 7
WAITING_FUNCTIONS = {
    "Node.js": (
        "nodejs:default",
        f"const main = (args) => new Promise((end) => setTimeout(end, {WAIT_SECONDS}000, args));",
    ),
    "async Python": (
        "python:3",
        f"from asyncio import sleep\nasync def main(it): return await sleep({WAIT_SECONDS}, it)",
    ),
}
SLEEPERS = """
import subprocess
def main(args):
    for child in [subprocess.Popen(["sleep", "1.5"]) for _ in range(8)]:
        child.wait()
"""
FORKER = f"""
import json, os
for _ in range({FORKS}):
    if (child := os.fork()) == 0:
        json.dumps(json.loads('{{"n": 1}}'))
        os._exit(0)
    os.waitpid(child, 0)
"""


def _beside_sleepers(node: Node) -> Figure:
    node.deploy("noop", NO_OP)
    node.deploy("sleepers", SLEEPERS)
    load = Load.on(node, "noop")

    def alone_us() -> float:
        return 1e6 / load.per_second(1, 1)

    def beside_us() -> float:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(node.result, "sleepers")
            time.sleep(0.3)
            return alone_us()

    beside, alone = medians_in_turn(ROUNDS, beside_us, alone_us)
    return Figure("no-op beside 8 sleeping subprocesses", "µs", beside, alone, "alone", at_most=1.3)


def _waiting_calls(node: Node, language: str, kind: str, code: str) -> Iterator[Figure]:
    limits = {"concurrency": WAITERS}
    node.put("waits", {"exec": {"kind": kind, "code": code}, "limits": limits}).expect(200)
    requests = [burst.post(result_path("waits"), node.key, {"n": n}) for n in range(WAITERS)]
    slowest_ms = burst.fire(node.port, requests).slowest_ms
    name = f"{WAITERS} calls that wait {WAIT_SECONDS} s, {language}"
    yield Figure(name, "ms", slowest_ms, 1000 * WAIT_SECONDS, "the wait", at_most=1.3)
    mib = processes.pss_mib(node.process.pid)
    yield Figure(f"{name}, PSS", "MiB", mib, 150, "the target", at_most=1)


def _fresh(node: Node) -> Figure:
    node.deploy("fresh", NO_OP, annotations=[{"key": "isolation", "value": "fresh"}])

    def call_us() -> float:
        return Load.on(node, "fresh").run(2, 1).total_cpu_us

    def fork_us() -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, "-c", FORKER], check=True)
        return 1e6 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / FORKS

    ours, theirs = medians_in_turn(ROUNDS, call_us, fork_us)
    return Figure("CPU for a fresh call", "µs", ours, theirs, "a fork", at_most=1.5)


def _idle_actions(node: Node) -> Figure:
    def load(numbers: range) -> float:
        for number in numbers:
            node.deploy(f"idle{number}", f"{NO_OP}NUMBER = {number}\n")
            node.result(f"idle{number}")
        return processes.pss_mib(node.process.pid)

    before_mib = load(range(10))
    each_mib = (load(range(10, 10 + IDLE_ACTIONS)) - before_mib) / IDLE_ACTIONS
    return Figure("an idle action's PSS", "MiB", each_mib, 2, "the target", at_most=1)


def figures(node: Node) -> Iterator[Figure]:
    for language, (kind, code) in WAITING_FUNCTIONS.items():
        yield from _waiting_calls(node, language, kind, code)
        node.stop()
        node.start()
    yield _idle_actions(node)
    yield _beside_sleepers(node)
    yield _fresh(node)
