"""The connection to the node. faas/server/src/api/local.rs defines the frames."""

from __future__ import annotations

import os
import socket
import struct
import sys
from typing import Tuple

from . import _scope

Request = Tuple[str, bytes]
# A code, an activation's id, and a result or a message.
Reply = Tuple[int, bytes, bytes]

VERSION = 1
MAX_PAYLOAD_BYTES, MAX_NAME_BYTES = 1 << 20, 1024
# The node reads no further requests while this many are unanswered.
WINDOW = 256
_WAITS, _IN_TRANSACTION = 1, 2
_REQUEST, _REPLY = struct.Struct("<IIIHH"), struct.Struct("<III32s")


class _Link:
    def __init__(self) -> None:
        if "MANX_CALLS" not in os.environ:
            raise RuntimeError("actions can be called this way only from a function on Manx")
        name, _, key = os.environ["MANX_CALLS"].partition(":")
        self.handler = int(os.environ.get("MANX_HANDLER", 0))
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(None)
        self.socket.connect(f"\0{name}")
        self.socket.sendall(struct.pack("<I", VERSION) + key.encode())
        self._received = bytearray()

    def send(self, tag: int, request: Request, wait: bool) -> None:
        name, payload = request[0].encode(), request[1]
        scope = _scope.current()
        flags = (_WAITS if wait else 0) | (_IN_TRANSACTION if scope else 0)
        head = _REQUEST.pack(tag, self.handler, len(payload), len(name), flags)
        self.socket.sendall(head + (scope.id if scope else b"") + name + payload)

    def receive(self) -> tuple[int, Reply]:
        received = self._received
        self._fill(_REPLY.size)
        tag, code, length, activation_id = _REPLY.unpack_from(received)
        end = _REPLY.size + length
        self._fill(end)
        body = bytes(received[_REPLY.size : end])
        del received[:end]
        return tag, (code, activation_id, body)

    def _fill(self, size: int) -> None:
        while len(self._received) < size:
            more = self.socket.recv(65536)
            if not more:
                raise ConnectionError("the node closed the connection")
            self._received += more


# A link is out of this list while a thread uses it.
_idle: list[_Link] = []


def _close_idle() -> None:
    while _idle:
        _idle.pop().socket.close()


os.register_at_fork(after_in_child=_close_idle)


def exchange(requests: list[Request], wait: bool) -> list[Reply]:
    event_loop = sys.modules.get("manx_handler.event_loop")
    if wait and event_loop and event_loop.before_waiting:
        event_loop.before_waiting()
    try:
        link = _idle.pop()
    except IndexError:
        link = _Link()
    replies: dict[int, Reply] = {}
    try:
        sent = 0
        while len(replies) < len(requests):
            while sent < len(requests) and sent - len(replies) < WINDOW:
                link.send(sent, requests[sent], wait)
                sent += 1
            tag, reply = link.receive()
            replies[tag] = reply
    except BaseException:
        link.socket.close()
        raise
    if link.handler:
        _idle.append(link)
    else:
        # This is the import, and an open socket would keep it from being shared.
        link.socket.close()
    return [replies[tag] for tag in range(len(requests))]
