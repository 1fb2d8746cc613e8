"""The services, and the open-loop load on each.

A load's generator stands for other machines. So it is a real-time process outside the benchmark's
groups, above the agent's own real-time threads, and writes its results to memory.
"""

import abc
import contextlib
import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar

from ...daemon import Daemon, free_port
from ...node import ROOT, find_program, stop_with_parent
from ...redis_server import RedisServer
from .groups import CORES, Group

PROGRAMS = ROOT / "build/bench"
NGINX = find_program("nginx")
POSTGRESQL = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ["PATH"]]
CONNECTIONS = 200


@dataclass(frozen=True)
class Answer:
    """Latency counts from when the request was due. `at` is by `time.time`."""

    latency_ms: float
    at: float


class Primary(Daemon, abc.ABC):
    programs: ClassVar[dict[str, str | None]]

    def __init__(self, folder: Path, group: Group) -> None:
        self.folder, self.group = folder, group

    def was_killed(self) -> bool:
        return self.group.memory_kills() > 0 or self.process.poll() is not None

    @contextlib.contextmanager
    def holding(self, mib: int) -> Iterator[None]:
        """A process in the service's group stands for its data."""
        with self.group.start(PROGRAMS / "hog", mib, 0, stdout=subprocess.PIPE) as data:
            try:
                if not data.stdout or not data.stdout.readline():
                    raise RuntimeError(f"the service cannot hold {mib} MiB")
                yield
            finally:
                data.kill()

    @abc.abstractmethod
    def _generator(self, seconds: float, results: Path) -> tuple[list[object], bytes]:
        """Its command and its input."""

    def _answers(self, output: IO[bytes], results: Path, began: float) -> Iterator[Answer]:
        for status, taken_us, at_us in (map(int, line.split()) for line in output):
            if status == 200:
                yield Answer(taken_us / 1e3, began + at_us / 1e6)
            elif not self.was_killed():
                raise RuntimeError(f"a request failed with status {status}")

    @contextlib.contextmanager
    def load(self, seconds: float) -> Iterator[list[Answer]]:
        """The block's end waits for the load's, and fills the list."""
        answers: list[Answer] = []
        with contextlib.ExitStack() as stack:
            results = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            command, request = self._generator(seconds, results)
            (results / "input").write_bytes(request)
            real_time = ["taskset", "--cpu-list", ",".join(map(str, CORES)), "chrt", "--fifo", 2]
            output = stack.enter_context((results / "output").open("w+b"))
            generator = subprocess.Popen(
                list(map(str, [*real_time, *command])),
                stdin=stack.enter_context((results / "input").open()),
                stdout=output,
                stderr=subprocess.PIPE,
                preexec_fn=stop_with_parent,
            )
            began = time.time()
            stack.enter_context(generator)
            stack.callback(generator.kill)
            yield answers
            _, complaint = generator.communicate()
            if generator.returncode != 0 and not self.was_killed():
                raise RuntimeError(f"the load failed: {complaint.decode()}")
            output.seek(0)
            answers += self._answers(output, results, began)


def arrivals(port: int, per_second: int, seconds: float) -> list[object]:
    return [PROGRAMS / "arrivals", port, per_second, seconds, 1, CONNECTIONS]


class Redis(Primary):
    programs: ClassVar = {"redis-server": shutil.which("redis-server")}

    def __init__(self, folder: Path, group: Group) -> None:
        super().__init__(folder, group)
        syncs = ("--appendonly", "yes", "--appendfsync", "always")
        self.server = RedisServer(folder, *syncs, password="")
        self.process = self.server.process
        group.add(self.process.pid)

    @contextlib.contextmanager
    def holding(self, mib: int) -> Iterator[None]:
        """SETRANGE fills a value with zeros, and logs only a few bytes."""
        keys = [f"data:{number}" for number in range(mib)]
        with self.server.client() as client:
            batch = client.pipeline(transaction=False)
            for key in keys:
                # With its header, a value of this size takes just under 1 MiB.
                batch.setrange(key, (1 << 20) - 64, "x")
            batch.execute()
            yield
            if not self.was_killed():
                client.delete(*keys)
                client.memory_purge()

    def _generator(self, seconds: float, results: Path) -> tuple[list[object], bytes]:
        return arrivals(self.server.port, 500, seconds), b"SET key:~~~~ " + b"x" * 100 + b"\r\n"


class Nginx(Primary):
    programs: ClassVar = {"nginx": NGINX}

    def __init__(self, folder: Path, group: Group) -> None:
        super().__init__(folder, group)
        self.port = free_port()
        (folder / "page.html").write_text("x" * (16 << 10))
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(f"""
            daemon off; pid nginx.pid; worker_processes {len(CORES)};
            events {{}}
            http {{
                access_log access.log; sendfile on; keepalive_requests 1000000;
                {" ".join(f"{kind}_temp_path temporary;" for kind in kinds)}
                server {{ listen 127.0.0.1:{self.port}; root {folder}; }}
            }}
        """)
        self.process = group.start(NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr")
        self.await_answer(
            lambda: socket.create_connection(("127.0.0.1", self.port)).close(),
            ConnectionError,
            "nginx did not start",
        )

    def _generator(self, seconds: float, results: Path) -> tuple[list[object], bytes]:
        request = b"GET /page.html HTTP/1.1\r\nHost: localhost\r\n\r\n"
        return arrivals(self.port, 2000, seconds), request


class PostgreSQL(Primary):
    """It listens only on a Unix socket, in a folder that other users cannot enter."""

    programs: ClassVar = {
        name: shutil.which(name, path=":".join(POSTGRESQL))
        for name in ("initdb", "postgres", "pg_isready", "pgbench")
    }

    def __init__(self, folder: Path, group: Group) -> None:
        super().__init__(folder, group)
        owner = pwd.getpwnam("nobody")
        os.chown(folder, owner.pw_uid, owner.pw_gid)
        folder.chmod(0o700)
        ids = (f"--reuid={owner.pw_uid}", f"--regid={owner.pw_gid}", "--clear-groups")
        as_owner = ("setpriv", *ids, "--pdeathsig=TERM")
        self._login = (f"--host={folder}", "--port=5432", "--username=bench")
        self._run(*as_owner, self.programs["initdb"], "--no-sync", "--username=bench", "data")
        self.process = group.start(
            *(*as_owner, self.programs["postgres"], "-D", "data", "-k", folder, "-p", 5432),
            "--listen_addresses=",
            cwd=folder,
            stderr=subprocess.DEVNULL,
        )
        self.await_answer(
            lambda: self._run(self.programs["pg_isready"], *self._login, "--dbname=postgres"),
            RuntimeError,
            "PostgreSQL did not start",
        )
        self._run(self.programs["pgbench"], *self._login, "--initialize", "--scale=4", "postgres")

    def kill(self) -> None:
        """SIGQUIT stops it at once, and unlike SIGKILL leaves no shared memory behind."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def _run(self, *command: object) -> None:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = self.group.start(*command, cwd=self.folder, **streams)
        said, _ = process.communicate()
        if process.returncode != 0:
            raise RuntimeError(f"cannot set up PostgreSQL: {said.decode()}")

    def _generator(self, seconds: float, results: Path) -> tuple[list[object], bytes]:
        return [
            *(self.programs["pgbench"], *self._login, "--no-vacuum", "--protocol=prepared"),
            *("--client=8", "--rate=250", f"--time={seconds:.0f}", "--random-seed=1"),
            *("--log", f"--log-prefix={results}/log", "postgres"),
        ], b""

    def _answers(self, output: IO[bytes], results: Path, began: float) -> Iterator[Answer]:
        for line in (
            line for log in results.glob("log.*") for line in log.read_text().splitlines()
        ):
            _, _, taken_us, _, at_seconds, at_us, _ = map(int, line.split())
            yield Answer(taken_us / 1e3, at_seconds + at_us / 1e6)


PRIMARIES: dict[str, type[Redis | Nginx | PostgreSQL]] = {
    "redis": Redis,
    "nginx": Nginx,
    "postgresql": PostgreSQL,
}
