"""A process's socket to the server: one JSON message a packet, with descriptors attached."""

from __future__ import annotations

import array
import contextlib
import json
import os
import socket
from typing import Any, TypedDict

MAX_PACKET_BYTES = 65536
MAX_DESCRIPTORS = 8


class Report(TypedDict, total=False):
    report: str
    error: str
    obstacle: str | None
    modules: list[str]
    landlock_version: int
    status: int


class Channel:
    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fd)
        self._socket.setblocking(True)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, report: Report, fds: list[int] | None = None) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        # The server closes the socket of a process that it no longer cares about.
        with contextlib.suppress(ConnectionError):
            self._socket.sendmsg([json.dumps(report).encode()], rights, socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[dict[str, Any], list[int]] | None:
        """Returns the next order and its descriptors, or None once the server has let go."""
        fds = array.array("i")
        space = socket.CMSG_SPACE(MAX_DESCRIPTORS * fds.itemsize)
        try:
            packet, attached, _, _ = self._socket.recvmsg(MAX_PACKET_BYTES, space)
        except ConnectionError:
            return None
        if not packet:
            return None
        for _, kind, data in attached:
            if kind == socket.SCM_RIGHTS:
                fds.frombytes(data)
        for fd in fds:
            os.set_inheritable(fd, False)
        return json.loads(packet), list(fds)
