"""Starts `manx proxy` and talks to it."""

import os
import re
import subprocess
import sys

from manx_tools.node import MANX, Daemon, exchange, stop_with_parent


class Proxy(Daemon):
    def __init__(self, folder, *flags, command=(MANX,), python=sys.executable, **env):
        folder.mkdir()
        folder.chmod(0o777)
        self.log, self.output = folder / "stderr", folder / "stdout"
        with self.log.open("w") as log, self.output.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "proxy", "--python", python, *flags],
                env={"PATH": os.environ["PATH"], "PORT": "0", "TMPDIR": str(folder), **env},
                stdout=output,
                stderr=log,
                preexec_fn=stop_with_parent,
            )
        self._await_start(lambda: "serving at" in self.log.read_text())
        self.port = int(re.search(r"127.0.0.1:(\d+)", self.log.read_text())[1])

    def post(self, path, body=None, headers=None):
        return exchange(self.port, "POST", path, body, headers)

    def init(self, code, **fields):
        return self.post("/init", {"value": {"name": "a", "main": "main", "code": code, **fields}})

    def run(self, value, **fields):
        return self.post("/run", {"value": value, **fields})
