"""A handler's loop: take a call, run the function, answer."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Callable
from typing import NoReturn

from . import codec, event_loop, native, replies, streams
from .library import Library

# The flag of an `async def` function's code.
CO_COROUTINE = 0x80


def prepare_interpreter() -> None:
    streams.install()
    codec.limit_digits(codec.MAX_DIGITS)


def serve_library(library: Library, fds: list[int]) -> NoReturn:
    raise _not_attached(native.serve_library(library.address, fds))


def serve(main: Callable[[object], object], fds: list[int], is_single_use: bool) -> NoReturn:
    """A fifth descriptor is the socket for detached calls, if the action allows several at once."""
    environ = os.environ._data  # type: ignore[attr-defined]
    errno = native.attach(
        *fds[:4], environ, vars(sys), streams.OWN, codec.parse_float, codec.decode
    )
    if errno != 0:
        raise _not_attached(errno)
    if is_single_use:
        native.rehearse()
    if getattr(getattr(main, "__code__", None), "co_flags", 0) & CO_COROUTINE:
        if fds[4:]:
            event_loop.serve_concurrently(main, fds[4])
        event_loop.serve_in_turn(main)
    for socket in fds[4:]:
        event_loop.decline_concurrency(socket)

    def run_until_slow_path() -> object:
        result = native.run_calls(main)
        if isinstance(result, types.CoroutineType):
            return event_loop.current().run_until_complete(result)
        return result

    while True:
        replies.send(run_until_slow_path)


def _not_attached(errno: int) -> Exception:
    return RuntimeError(f"cannot attach the call ring: {os.strerror(errno)}")
