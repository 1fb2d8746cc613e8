"""Starts the peers on loopback."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from .. import burst, processes
from ..daemon import free_port
from ..node import START_SECONDS

APPS = "manx_tools.bench.peer_apps"


@dataclass(frozen=True)
class Peer:
    name: str
    workers: int
    # Follows `python -m`, with {port} to fill in.
    command: str


def noop_peers() -> list[Peer]:
    """Each server in each of its interfaces, with one worker and with one for every core."""
    granian = "granian --host 127.0.0.1 --port {port} --interface"
    uvicorn = "uvicorn --host 127.0.0.1 --port {port} --no-access-log --lifespan off"
    commands = {
        "uvicorn": f"{uvicorn} {APPS}:asgi",
        "granian ASGI": f"{granian} asginl {APPS}:asgi",
        "granian RSGI": f"{granian} rsgi {APPS}:rsgi",
        "granian WSGI": f"{granian} wsgi --blocking-threads 1 {APPS}:wsgi",
    }
    counts = sorted({1, len(os.sched_getaffinity(0))})
    return [
        Peer(f"{name} x{count}", count, command)
        for name, command in commands.items()
        for count in counts
    ]


def gunicorn(workers: int, application: str = f"--preload {APPS}:burst_wsgi()") -> Peer:
    command = f"gunicorn --bind 127.0.0.1:{{port}} --no-control-socket {application}"
    return Peer(f"gunicorn x{workers}", workers, command)


def fixed_pool(example: str) -> Peer:
    """Of the size that gunicorn's manual advises."""
    return gunicorn(2 * len(os.sched_getaffinity(0)) + 1, f"{APPS}:example_wsgi('{example}')")


@contextlib.contextmanager
def running(peer: Peer, payload: object = None, **variables: str) -> Iterator[tuple[int, int]]:
    """Yields the peer's port and process id, once it has answered this payload."""
    port = free_port()
    arguments = peer.command.format(port=port).split()
    command = [sys.executable, "-m", *arguments, f"--workers={peer.workers}"]
    # Manx gives its functions this setting too.
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **variables}
    process = subprocess.Popen(
        command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        _await_workers(peer, port, process.pid, payload or {"n": 1})
        yield port, process.pid
    finally:
        process.terminate()
        process.wait()


def _await_workers(peer: Peer, port: int, pid: int, payload: object) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            burst.fire(port, [burst.post("/", "", payload)])
            if peer.workers == 1 or len(processes.descendants(pid)) >= peer.workers:
                time.sleep(1)
                return
        time.sleep(0.1)
    raise RuntimeError(f"{peer.name} did not start: {peer.command}")
