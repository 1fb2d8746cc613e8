"""A third party's server that lives for one `with` block."""

import socket
import subprocess
import time
from collections.abc import Callable
from typing import Self

from .node import START_SECONDS


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Daemon:
    process: subprocess.Popen[bytes]

    def await_answer(self, ask: Callable[[], object], silence: type[Exception], hint: str) -> None:
        """Asks until that no longer raises `silence`."""
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                ask()
                return
            except silence:
                time.sleep(0.005)
        self.kill()
        raise RuntimeError(hint)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
