"""A cluster on loopback, with its own etcd and Redis: `make cluster`, and tests and benchmarks."""

import argparse
import contextlib
import json
import secrets
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .daemon import Daemon, free_port
from .node import MANX, Node, stop_with_parent
from .redis_server import PASSWORD, RedisServer

NAMES = ("a", "b", "c")
FIRST_PORT = 3233
# For nodes that are their Redis's only writers.
CACHED = "storage.cache = true"
# A socket in etcd's folder. A port for peers would take their requests without a password.
ETCD_PEERS = "unix://peers:0"


class EtcdServer(Daemon):
    """With an empty password it asks for none."""

    def __init__(
        self,
        folder: Path,
        *arguments: str | Path,
        host: str = "127.0.0.1",
        scheme: str = "http",
        password: str = PASSWORD,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.address, self._password = folder, (host, free_port()), password
        self.bare_url = f"{scheme}://{host}:{self.address[1]}"
        login = f"root:{quote(password, safe='')}@" if password else ""
        self.url = self.bare_url.replace("//", f"//{login}")
        self._command = [
            *("etcd", "--data-dir", "etcd", "--initial-cluster", f"default={ETCD_PEERS}"),
            *("--listen-client-urls", self.bare_url, "--advertise-client-urls", self.bare_url),
            *("--listen-peer-urls", ETCD_PEERS, "--initial-advertise-peer-urls", ETCD_PEERS),
            *("--bcrypt-cost", "4"),
            *("--heartbeat-interval", "20", "--election-timeout", "200", *map(str, arguments)),
        ]
        self.start()

    def start(self) -> None:
        with (self.folder / "etcd.log").open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=self.folder,
                stderr=log,
                process_group=0,
                preexec_fn=stop_with_parent,
            )
        self.await_answer(self._ask, OSError, f"etcd did not start; see {self.folder / 'etcd.log'}")

    def _ask(self) -> None:
        """It answers the first request once it has a leader."""
        with socket.create_connection(self.address, 5) as probe:
            probe.sendall(b"GET /version HTTP/1.0\r\n\r\n")
            probe.recv(1)
        if self._password:
            self.require_password(self._password)

    def _post(self, path: str, body: object, token: str = "") -> Any:
        request = urllib.request.Request(f"{self.bare_url}/v3/{path}", json.dumps(body).encode())
        if token:
            request.add_header("Authorization", token)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=10) as reply:
            return json.load(reply)

    def call(self, path: str, **body: object) -> Any:
        """As root, through the JSON gateway."""
        login = {"name": "root", "password": self._password}
        token = self._post("auth/authenticate", login)["token"] if self._password else ""
        return self._post(path, body, token)

    def require_password(self, password: str) -> None:
        """Any of the steps may have been taken at an earlier start."""
        steps = {
            "auth/user/add": {"name": "root", "password": password},
            "auth/role/add": {"name": "root"},
            "auth/user/grant": {"user": "root", "role": "root"},
            "auth/enable": {},
        }
        for path, body in steps.items():
            try:
                self._post(path, body)
            except urllib.error.HTTPError as refusal:
                refusal.close()
        self._password = password
        self.call("auth/user/get", name="root")


def member_flags(name: str, etcd: EtcdServer, redis_url: str) -> Sequence[str]:
    return ("--node-name", name, "--etcd", etcd.url, "--redis", redis_url)


def lasting_password(folder: Path) -> str:
    """etcd keeps its password with its data, so the next start needs the same one."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "password"
    file.touch(0o600)
    if not file.read_text():
        file.write_text(secrets.token_hex(16))
    return file.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, default=FIRST_PORT, help="the first; 0 picks free ones")
    options = parser.parse_args()
    folder = options.folder.resolve()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        password = lasting_password(folder)
        etcd = stack.enter_context(EtcdServer(folder, password=password))
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        redis = stack.enter_context(RedisServer(folder, *durable, password=password))
        for number, name in enumerate(NAMES):
            port = options.port and options.port + number
            flags = member_flags(name, etcd, redis.url())
            node = stack.enter_context(Node(folder / name, CACHED, port=port, flags=flags))
            print(f"Node {name} is serving at {node.url}, as process {node.process.pid}.")
        print(flush=True)
        subprocess.run([MANX, "cluster", "status", "--data-dir", node.data_dir], check=True)
        print("\nTo use it from another terminal:\n")
        print(f"  export PATH={MANX.parent}:$PATH MANX_DATA_DIR={node.data_dir}\n")
        print("Ctrl-C stops it.", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
