"""Runs a real redis-server on loopback, for tests and benchmarks."""

import signal
import subprocess
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .daemon import Daemon, free_port
from .node import stop_with_parent

PASSWORD = "not-for-functions"


def connect(url: str, **options: Any) -> Any:
    """A client that reports a lost connection instead of trying again."""
    return redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), socket_timeout=60, **options)


class RedisServer(Daemon):
    """It keeps nothing on disk unless its arguments say so."""

    def __init__(self, folder: Path, *arguments: str, password: str = PASSWORD) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port, self._password = folder, free_port(), password
        self._command = [
            *("redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""),
            *("--requirepass", password, "--logfile", "redis.log", *arguments),
        ]
        self.start()

    def url(self, database: int = 0, port: int | None = None) -> str:
        return f"redis://:{self._password}@127.0.0.1:{port or self.port}/{database}"

    def client(self, database: int = 0) -> Any:
        return connect(self.url(database))

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, cwd=self.folder, preexec_fn=stop_with_parent)
        hint = f"Redis did not start; see {self.folder / 'redis.log'}"
        with self.client() as client:
            self.await_answer(client.ping, redis.ConnectionError, hint)

    def pause(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)
