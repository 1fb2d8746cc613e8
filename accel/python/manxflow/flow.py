"""Flows, traces and results. The interpreter's lock is released while the library works."""

import ctypes
import enum
import itertools
import json
import math
import os
import re
import shlex
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Optional, Union

from . import native
from .native import FlowError, Origin, Status, call, library, number, text, words
from .values import pack, unpack

EVERY_TENANT = 0xFFFFFFFF
# Python handles signals only between calls into C, so a wait is cut into calls this long.
SIGNAL_SECONDS = 0.2


def _split(step: str) -> list[str]:
    """As in a trace file: like a shell, except that a backslash stays before `.` and `*`."""
    hidden = re.sub(r"\\(.)", lambda it: "\0" + it[1] if it[1] in ".*" else it[0], step)
    return [word.replace("\0", "\\") for word in shlex.split(hidden)]


class Framing(enum.IntEnum):
    TAGGED = 0
    LENGTH = 1
    HTTP = 2


@dataclass(frozen=True)
class Result:
    value: Any
    error: Optional[FlowError]
    context: object
    method: str
    origin: Origin
    tenant: int
    is_late: bool


def _collect(pointer: Any, context: object = None) -> Result:
    outcome = pointer.contents
    try:
        return Result(
            unpack(library.manxflow_get(pointer, b""))
            if outcome.is_message
            else ctypes.string_at(outcome.data, outcome.size),
            FlowError(outcome.status, outcome.error) if outcome.status else None,
            context,
            outcome.method.decode(errors="replace"),
            Origin.from_buffer_copy(outcome.origin),
            outcome.tenant,
            outcome.is_late,
        )
    finally:
        library.manxflow_release(pointer)


def _request(
    value: object,
    *,
    tenant: int = 0,
    priority: int = 0,
    queue: int = 0,
    deadline: Optional[float] = None,
    max_bytes: int = 0,
    method: str = "",
    origin: Optional[Origin] = None,
) -> tuple[native.Request, bytes]:
    """The request points into the returned bytes, which must outlive it."""
    is_message = not isinstance(value, (bytes, bytearray, memoryview))
    data = bytes(value) if isinstance(value, (bytes, bytearray, memoryview)) else pack(value)
    request = native.Request(
        data=native.address_of(data),
        size=len(data),
        is_message=is_message,
        priority=number("priority", priority, 8),
        tenant=number("tenant", tenant, 32),
        queue=number("queue", queue, 32),
        deadline_us=0 if deadline is None else number("deadline", max(1, int(deadline * 1e6)), 32),
        max_bytes=number("max_bytes", max_bytes, 64),
        method=text(method),
        origin=origin or Origin(),
    )
    return request, data


def _names(function: Any, handle: int) -> list[str]:
    found = (function(handle, index) for index in itertools.count())
    return [os.fsdecode(name) for name in itertools.takewhile(bool, found)]


def _tenant(tenant: Optional[int]) -> int:
    return EVERY_TENANT if tenant is None else number("tenant", tenant, 31)


class Flow:
    """Settings are keywords. Close it only once no other thread is using it."""

    def __init__(self, **settings: object) -> None:
        pairs = [f"{name}={value}" for name, value in settings.items()]
        self._handle: Optional[int] = call(library.manxflow_open, words(pairs))
        self._workers = self.report()["workers"]
        self._pending: dict[int, tuple[bytes, object]] = {}
        self._tokens = itertools.count(1)

    @property
    def handle(self) -> int:
        if self._handle is None:
            raise FlowError(Status.INVALID, b"the flow is closed")
        return self._handle

    def close(self) -> None:
        handle, self._handle = self._handle, None
        library.manxflow_close(handle)
        self._pending.clear()

    def __enter__(self) -> "Flow":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def set_key(self, key: bytes, name: str = "default", tenant: Optional[int] = None) -> None:
        call(library.manxflow_set_key, self.handle, _tenant(tenant), text(name), key, len(key))

    def set_limit(self, requests: int, tenant: Optional[int] = None) -> None:
        if library.manxflow_set_limit(self.handle, _tenant(tenant), number("limit", requests, 32)):
            raise FlowError(Status.INVALID, b"there is no such tenant")

    def report(self) -> Any:
        address = library.manxflow_report(self.handle)
        if not address:
            raise MemoryError
        try:
            return json.loads(ctypes.string_at(address).decode(errors="replace"))
        finally:
            ctypes.CDLL(None).free(ctypes.c_void_p(address))

    def define(self, name: str, *steps: Union[str, Sequence[str]]) -> "Trace":
        """A step is a line of a trace file, or else its words, which need no quoting."""
        lists = [words(_split(it) if isinstance(it, str) else list(it)) for it in steps]
        pointers = (ctypes.POINTER(ctypes.c_char_p) * (len(lists) + 1))(*lists)
        return Trace(self, call(library.manxflow_define, self.handle, text(name), pointers))

    def load(self, path: "Union[str, os.PathLike[str]]") -> "Trace":
        """Stores all of a file's traces or none, and returns the first."""
        return Trace(self, call(library.manxflow_load, self.handle, text(os.fspath(path))))

    def __getitem__(self, name: str) -> "Trace":
        return Trace(self, call(library.manxflow_find, self.handle, text(name)))

    def names(self) -> Iterable[str]:
        return _names(library.manxflow_name_at, self.handle)

    def connect(self, name: str, peer: socket.socket, framing: Framing = Framing.TAGGED) -> None:
        """Takes over the socket, as the peer of `send to=NAME`."""
        call(library.manxflow_connect, self.handle, text(name), peer.detach(), framing)

    def fileno(self, queue: int = 0) -> int:
        """Readable while the queue has results, for select() or asyncio."""
        descriptor: int = library.manxflow_queue_fd(self.handle, number("queue", queue, 32))
        if descriptor < 0:
            raise FlowError(Status.INVALID, b"there is no such queue, or no descriptor to spare")
        return descriptor

    def wait(self, queue: int = 0, timeout: Optional[float] = None) -> Optional[Result]:
        """The queue's oldest result, which may be a failure."""
        if not 0 <= queue < self._workers:
            raise FlowError(Status.INVALID, b"there is no such queue; see the setting `workers`")
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            seconds = min(max(end - time.monotonic(), 0), SIGNAL_SECONDS)
            if pointer := library.manxflow_wait(self.handle, queue, math.ceil(seconds * 1000)):
                _data, context = self._pending.pop(pointer.contents.context, (b"", None))
                return _collect(pointer, context)
            if time.monotonic() >= end:
                return None

    def _submit(self, trace: int, request: native.Request, data: bytes, context: object) -> None:
        request.context = next(self._tokens)
        self._pending[request.context] = data, context
        try:
            call(library.manxflow_submit, self.handle, trace, request)
        except FlowError:
            del self._pending[request.context]
            raise


class Trace:
    """A request's options are tenant, priority, queue, deadline, max_bytes, method and origin."""

    def __init__(self, flow: Flow, handle: int) -> None:
        self._flow, self._handle = flow, handle
        self.name = os.fsdecode(library.manxflow_trace_name(handle))
        self.steps = _names(library.manxflow_trace_step, handle)

    def run(self, value: object, **options: Any) -> Any:
        request, _data = _request(value, **options)
        result = _collect(call(library.manxflow_run, self._flow.handle, self._handle, request))
        if result.error:
            raise result.error
        return result.value

    def submit(self, value: object, context: object = None, **options: Any) -> None:
        self._flow._submit(self._handle, *_request(value, **options), context)

    def serve(
        self, source: socket.socket, framing: Framing = Framing.TAGGED, tenant: int = 0
    ) -> None:
        """Takes over a listening or connected socket, and runs on each frame."""
        flow, tenant = self._flow.handle, _tenant(tenant)
        call(library.manxflow_serve, flow, source.detach(), framing, self._handle, tenant)

    def serve_port(self, port: int, tenant: int = 0) -> None:
        port, tenant = number("port", port, 16), _tenant(tenant)
        call(library.manxflow_serve_port, self._flow.handle, port, self._handle, tenant)
