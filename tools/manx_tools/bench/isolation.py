"""What calls between functions, fresh processes and shared imports cost."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import burst
from ..node import Node, result_path
from . import callers
from .load import Load
from .scenarios import SOURCE, Figure, medians_in_turn, took_ms

CALL_ROUNDS, CALLS = 15, 1000
FRESH_CALLS = 200
# Long enough for a node to fork ahead, and for the cores to go idle.
LOW_LOAD_GAP_SECONDS = 0.02
NUMPY_STARTS = 25

# For each line of input, prints the seconds from a fork to the child's first byte.
FORKER = """
import json, os, sys, time
for _ in sys.stdin:
    source, sink = os.pipe()
    start = time.perf_counter()
    child = os.fork()
    if child == 0:
        os.write(sink, json.dumps(json.loads('{"n": 1}')).encode())
        os._exit(0)
    os.read(source, 1)
    elapsed = time.perf_counter() - start
    os.waitpid(child, 0)
    os.close(source), os.close(sink)
    print(elapsed, flush=True)
"""
TIME_NUMPY = "from time import perf_counter as now\nt = now()\nimport numpy\nprint(now() - t)"


def local_calls(node: Node) -> Iterator[Figure]:
    node.deploy("noop", SOURCE, "noop")
    key = [{"key": "provide-api-key", "value": True}]
    node.deploy("caller", Path(callers.__file__).read_text(), annotations=key)

    def cost_us(road: str) -> Callable[[], float]:
        return lambda: float(node.result("caller", {"road": road, "calls": CALLS})["median_us"])

    def from_outside_us() -> float:
        return 1e6 / Load.on(node, "noop").per_second(1, 1)

    local, http = medians_in_turn(CALL_ROUNDS, cost_us("local"), cost_us("http"))
    name = "a function calls a no-op"
    yield Figure(name, "µs", local, http, "the same, by kept-alive HTTP", at_most=0.5)
    local, outside = medians_in_turn(5, cost_us("local"), from_outside_us)
    yield Figure(name, "µs", local, outside, "wrk calling from outside")


def fresh_calls(node: Node) -> Iterator[Figure]:
    fresh = [{"key": "isolation", "value": "fresh"}]
    for name, imports in (("no-op", ""), ("no-op with numpy", "import numpy\n")):
        node.deploy("fresh", imports + SOURCE, "noop", annotations=fresh)
        node.result("fresh")
        ours, theirs = _fresh_beside_fork(node, imports)
        yield Figure(
            f"fresh {name}, low load", "µs", ours, theirs, "fork to first byte", at_most=0.5
        )


def _fresh_beside_fork(node: Node, imports: str) -> list[float]:
    request = burst.post(result_path("fresh"), node.key, {"n": 1})
    command, pipe = [sys.executable, "-c", imports + FORKER], subprocess.PIPE
    with (
        socket.create_connection(("127.0.0.1", node.port)) as link,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, bufsize=0, env=_as_functions()
        ) as forker,
    ):

        def call_us() -> float:
            time.sleep(LOW_LOAD_GAP_SECONDS)
            start = time.perf_counter()
            link.sendall(request)
            reply = link.recv(4096)
            elapsed = time.perf_counter() - start
            if not reply.startswith(b"HTTP/1.1 200") or not reply.endswith(b'{"n":1}'):
                raise RuntimeError(f"the call failed: {reply!r}")
            return elapsed * 1e6

        def fork_us() -> float:
            assert forker.stdin is not None
            assert forker.stdout is not None
            time.sleep(LOW_LOAD_GAP_SECONDS)
            forker.stdin.write(b"\n")
            return float(forker.stdout.readline()) * 1e6

        return medians_in_turn(FRESH_CALLS, call_us, fork_us)


def shared_import(node: Node) -> Iterator[Figure]:
    def cold_start_ms() -> float:
        name = f"new{time.monotonic_ns()}"
        node.deploy(name, f"import numpy\n{SOURCE}\nNAME = {name!r}\n", "noop")
        return took_ms(lambda: node.result(name, {"n": 1}))

    def import_ms() -> float:
        command = [sys.executable, "-c", TIME_NUMPY]
        return float(subprocess.check_output(command, env=_as_functions())) * 1000

    cold_start_ms()
    ours, theirs = medians_in_turn(NUMPY_STARTS, cold_start_ms, import_ms)
    yield Figure(
        "cold start of a second numpy action", "ms", ours, theirs, "import numpy", at_most=0.25
    )


def _as_functions() -> dict[str, str]:
    """Starting OpenBLAS's threads would slow the peer, and functions are spared it."""
    return {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
