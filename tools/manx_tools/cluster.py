"""A cluster on loopback, with its own etcd and Redis: `make cluster`, and tests and benchmarks."""

import argparse
import contextlib
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .daemon import Daemon, free_port
from .node import MANX, Node, stop_with_parent
from .redis_server import RedisServer

NAMES = ("a", "b", "c")
FIRST_PORT = 3233


class EtcdServer(Daemon):
    def __init__(
        self, folder: Path, *arguments: str | Path, host: str = "127.0.0.1", scheme: str = "http"
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.address = folder, (host, free_port())
        self.url, peers = f"{scheme}://{host}:{self.address[1]}", f"http://127.0.0.1:{free_port()}"
        self._command = [
            *("etcd", "--data-dir", "etcd", "--initial-cluster", f"default={peers}"),
            *("--listen-client-urls", self.url, "--advertise-client-urls", self.url),
            *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers),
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


def member_flags(name: str, etcd: EtcdServer, redis_url: str) -> Sequence[str]:
    return ("--node-name", name, "--etcd", etcd.url, "--redis", redis_url)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--port", type=int, default=FIRST_PORT, help="the first; 0 picks free ones")
    options = parser.parse_args()
    folder = options.folder.resolve()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        etcd = stack.enter_context(EtcdServer(folder))
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        redis = stack.enter_context(RedisServer(folder, *durable))
        for number, name in enumerate(NAMES):
            port = options.port and options.port + number
            flags = member_flags(name, etcd, redis.url())
            node = stack.enter_context(Node(folder / name, port=port, flags=flags))
            print(f"Node {name} is serving at {node.url}, as process {node.process.pid}.")
        print(flush=True)
        subprocess.run([MANX, "cluster", "status", "--data-dir", node.data_dir], check=True)
        print("\nTo use it from another terminal:\n")
        print(f"  export PATH={MANX.parent}:$PATH MANX_DATA_DIR={node.data_dir}\n")
        print("Ctrl-C stops it.", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
