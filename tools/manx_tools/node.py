"""Starts `manx serve` on loopback and talks to it."""

import base64
import ctypes
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

ROOT = Path(__file__).resolve().parents[2]
MANX = ROOT / os.environ.get("MANX_PROGRAM", "build/bin/manx")
OWN = "/api/v1/namespaces/_"
START_SECONDS = 30
PR_SET_PDEATHSIG = 1

_prctl = ctypes.CDLL(None).prctl


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    def expect(self, status: int) -> Self:
        if self.status != status:
            raise RuntimeError(f"expected HTTP {status}, got {self.status}: {self.body[:1000]!r}")
        return self


def find_program(name: str) -> str | None:
    """It is installed, or tools/setup.sh has unpacked it."""
    unpacked = ROOT / "build/unpacked/usr"
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:{unpacked}/bin:{unpacked}/sbin")


def basic(key: str) -> str:
    return "Basic " + base64.b64encode(key.encode()).decode()


def exchange(
    port: int, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
) -> Reply:
    """Sends bytes as they are and anything else as JSON."""
    encoded = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        usual = {"Content-Type": "application/json"}
        connection.request(method, path, encoded, {**usual, **(headers or {})})
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


def stop_with_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


class Daemon:
    """A `manx` process that logs to a file."""

    process: "subprocess.Popen[bytes]"
    log: Path

    def _await_start(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"manx did not start:\n{self.log.read_text()}")
            time.sleep(0.005)

    def stop(self) -> int:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Node(Daemon):
    """A server with its data, configuration and log under `folder`."""

    def __init__(
        self,
        folder: Path,
        config: str = "",
        python: str = sys.executable,
        port: int = 0,
        command: Sequence[str | Path] = (MANX,),
        flags: Sequence[str | Path] = (),
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = folder / "data"
        self.log = folder / "server.log"
        (folder / "manx.toml").write_text(config)
        self._command = [
            *command,
            *("serve", "--listen", f"127.0.0.1:{port}", "--python", python),
            *("--data-dir", str(self.data_dir), "--config", str(folder / "manx.toml"), *flags),
        ]
        self.start()

    def start(self) -> None:
        url_file = self.data_dir / "url"
        url_file.unlink(missing_ok=True)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, stderr=log, process_group=0, preexec_fn=stop_with_parent
            )
        self._await_start(url_file.exists)
        self.url = url_file.read_text().strip()
        self.port = urlsplit(self.url).port or 0
        self.key = (self.data_dir / "auth").read_text().strip()

    def request(self, method: str, path: str, body: object = None, key: str | None = None) -> Reply:
        """An empty key sends none."""
        headers = {} if key == "" else {"Authorization": basic(key or self.key)}
        return exchange(self.port, method, path, body, headers)

    def put(self, name: str, body: object) -> Reply:
        return self.request("PUT", f"{OWN}/actions/{quote(name)}?overwrite=true", body)

    def deploy(self, name: str, code: str, main: str = "main", **fields: object) -> None:
        action = {"kind": "python:3", "code": code, "main": main}
        self.put(name, {"exec": action, **fields}).expect(200)

    def deploy_sequence(self, name: str, components: Sequence[str], **fields: object) -> None:
        action = {"kind": "sequence", "components": components}
        self.put(name, {"exec": action, **fields}).expect(200)

    def result(self, name: str, payload: object = None) -> Any:
        return self.request("POST", result_path(name), payload).expect(200).json


def result_path(name: str) -> str:
    return f"{OWN}/actions/{quote(name)}?blocking=true&result=true"
