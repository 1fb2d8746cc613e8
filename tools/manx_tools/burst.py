"""Sends many requests at one instant, each on its own connection, and times the replies."""

import contextlib
import json
import selectors
import socket
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from .node import basic

TIMEOUT_SECONDS = 60
# Lets the server accept every connection before the clock starts.
SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class Latency:
    mean_ms: float
    slowest_ms: float

    @staticmethod
    def median_of(bursts: Sequence["Latency"]) -> "Latency":
        return Latency(
            statistics.median(burst.mean_ms for burst in bursts),
            statistics.median(burst.slowest_ms for burst in bursts),
        )


def post(path: str, key: str, payload: object) -> bytes:
    body = json.dumps(payload).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {basic(key)}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def fire(port: int, requests: Sequence[bytes]) -> Latency:
    """Every latency counts from the moment that the first request is sent."""
    with contextlib.ExitStack() as stack:
        waiting = stack.enter_context(selectors.DefaultSelector())
        connections = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in requests
        ]
        for connection in connections:
            waiting.register(connection, selectors.EVENT_READ, (connection, bytearray()))
        time.sleep(SETTLE_SECONDS)
        latencies_ms: list[float] = []
        start = time.perf_counter()
        for connection, request in zip(connections, requests, strict=True):
            connection.sendall(request)
        while len(latencies_ms) < len(requests):
            ready = waiting.select(TIMEOUT_SECONDS)
            if not ready:
                raise TimeoutError(f"no reply in {TIMEOUT_SECONDS} s")
            for connection, received in (key.data for key, _ in ready):
                if _receive(connection, received):
                    latencies_ms.append((time.perf_counter() - start) * 1000)
                    waiting.unregister(connection)
    return Latency(statistics.fmean(latencies_ms), max(latencies_ms))


def _receive(connection: socket.socket, received: bytearray) -> bool:
    """True once the whole reply is in. Anything but a 200 is an error."""
    chunk = connection.recv(1 << 16)
    if not chunk:
        raise ConnectionError("the server closed a connection before its reply")
    received += chunk
    head, separator, body = received.partition(b"\r\n\r\n")
    if not separator:
        return False
    if not head.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"a request failed: {bytes(received[:1000])!r}")
    length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
    return len(body) >= int(length)
