"""Starts the peers on loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import burst, processes
from ..daemon import free_port
from ..node import ROOT, START_SECONDS, find_program

APPS = "manx_tools.bench.peer_apps"
SCRIPT = Path(__file__).with_name("peer_apps.js")
PYTHON = f"{sys.executable} -m"
CORES = len(os.sched_getaffinity(0))
NGINX_CONF = """
    daemon off; pid nginx.pid; events {{}}
    http {{
        access_log off; keepalive_requests 1000000000; default_type application/json;
        client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
        uwsgi_temp_path .; scgi_temp_path .;
        server {{ listen 127.0.0.1:{port}; return 200 '{{"n":1}}'; }}
    }}
"""


@dataclass(frozen=True)
class Peer:
    name: str
    workers: int
    command: str
    """It has {port}, {workers} and {folder} to fill in."""


def _at_each_size(name: str, command: str) -> list[Peer]:
    """With one worker, and with one for every core."""
    return [Peer(f"{name} x{count}", count, command) for count in sorted({1, CORES})]


def granian(interface: str, application: str, threads: int = 1) -> list[Peer]:
    command = (
        f"{PYTHON} granian --host 127.0.0.1 --port {{port}} --workers {{workers}} "
        f"--interface {interface} --blocking-threads {threads} {APPS}:{application}"
    )
    return _at_each_size(f"granian {interface.removesuffix('nl').upper()}", command)


def granian_noops() -> list[Peer]:
    return [*granian("asginl", "asgi"), *granian("rsgi", "rsgi"), *granian("wsgi", "wsgi")]


def uvicorn() -> list[Peer]:
    command = (
        f"{PYTHON} uvicorn --host 127.0.0.1 --port {{port}} --workers {{workers}} "
        f"--no-access-log --lifespan off {APPS}:asgi"
    )
    return _at_each_size("uvicorn", command)


def node_js() -> list[Peer]:
    return _at_each_size("Node.js's http", f"node {SCRIPT} {{port}} {{workers}}")


def bun() -> Peer:
    program = ROOT / "build/bun/node_modules/@oven/bun-linux-x64/bin/bun"
    return Peer("Bun", 1, f"{program} {SCRIPT} {{port}}")


def nginx() -> Peer:
    """A fixed reply, which is about the least that the kernel's TCP allows."""
    command = f"{find_program('nginx')} -p {{folder}} -c nginx.conf -e stderr"
    return Peer("nginx, a fixed reply", 1, command)


def gunicorn(workers: int, application: str = f"--preload {APPS}:burst_wsgi()") -> Peer:
    options = "--bind 127.0.0.1:{port} --workers {workers} --no-control-socket"
    return Peer(f"gunicorn x{workers}", workers, f"{PYTHON} gunicorn {options} {application}")


def fixed_pool(example: str) -> Peer:
    """Of the size that gunicorn's manual advises."""
    return gunicorn(2 * CORES + 1, f"{APPS}:example_wsgi('{example}')")


@contextlib.contextmanager
def running(peer: Peer, payload: object = None, **variables: str) -> Iterator[tuple[int, int]]:
    """Yields the peer's port and process id, once it has answered this payload."""
    port = free_port()
    # Manx gives its functions this setting too.
    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **variables}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        Path(folder, "nginx.conf").write_text(NGINX_CONF.format(port=port))
        command = peer.command.format(port=port, workers=peer.workers, folder=folder).split()
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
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
