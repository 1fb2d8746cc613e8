"""Starts `manx agent` with its files in one folder, and talks to it."""

import json
import subprocess
import time
from pathlib import Path
from typing import Any, Self

from .node import MANX, START_SECONDS, stop_with_parent


class Agent:
    def __init__(self, folder: Path, config: str, *flags: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.config, self.log = folder / "manx.toml", folder / "agent.log"
        self.state_dir, self.socket = folder / "state", folder / "agent.sock"
        self.config.write_text(config)
        self._command = [
            *(str(MANX), "agent", "--config", str(self.config), *flags),
            *("--state-dir", str(self.state_dir), "--socket", str(self.socket)),
        ]
        self.start()

    def start(self) -> None:
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self._command, stderr=log, preexec_fn=stop_with_parent)
        deadline = time.monotonic() + START_SECONDS
        while "is listening" not in self.log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"the agent did not start:\n{self.log.read_text()}")
            time.sleep(0.005)

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def status(self) -> Any:
        return json.loads(
            subprocess.check_output([MANX, "status", "--json", "--socket", self.socket])
        )
