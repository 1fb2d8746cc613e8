"""Starts `manx agent` with its files in one folder, and talks to it."""

import json
import subprocess
from pathlib import Path
from typing import Any

from .node import MANX, Daemon, stop_with_parent


class Agent(Daemon):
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
        self._await_start(lambda: "is listening" in self.log.read_text())

    def status(self) -> Any:
        return json.loads(
            subprocess.check_output([MANX, "status", "--json", "--socket", self.socket])
        )
