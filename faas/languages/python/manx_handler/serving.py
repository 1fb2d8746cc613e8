"""A handler's loop: take a call, run the function, answer."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from . import codec, native, streams
from .library import Library

# How a call ended; the dispatcher's reply.rs reads these. All but RETURNED carry plain text.
RETURNED, RAISED, INVALID_RESULT, OUT_OF_MEMORY = range(4)


def prepare_interpreter() -> None:
    streams.install()
    codec.limit_digits(codec.MAX_DIGITS)


def log_exception(error: BaseException) -> str:
    """Prints the traceback without this package's frames, and returns a one-line summary."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    report = "".join(traceback.format_exception(type(error), error, frames))
    with open(2, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as log:
        log.write(report)
    try:
        detail = str(error)
    except Exception:
        detail = ""
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__


def serve_library(library: Library, fds: list[int]) -> NoReturn:
    raise _not_attached(native.serve_library(library.address, fds))


def serve(main: Callable[[object], object], fds: list[int], is_single_use: bool) -> NoReturn:
    memory, bell, stdout, stderr = fds
    environ = os.environ._data  # type: ignore[attr-defined]
    errno = native.attach(memory, bell, stdout, stderr, environ, vars(sys), streams.OWN)
    if errno != 0:
        raise _not_attached(errno)
    if is_single_use:
        native.rehearse(codec.scan, codec.chunks)
    while True:
        status, text = _run_until_slow_path(main)
        codec.forget_payload()
        streams.flush()
        native.reply(status, text)


def _not_attached(errno: int) -> Exception:
    return RuntimeError(f"cannot attach the call ring: {os.strerror(errno)}")


def _run_until_slow_path(main: Callable[[object], object]) -> tuple[int, str]:
    try:
        result = _resolve(native.run_calls(main, codec.scan, codec.scan_any_digits, codec.chunks))
    except BaseException as error:
        return _failure(error)
    try:
        return RETURNED, codec.encode(result)
    except Exception as error:
        return INVALID_RESULT, f"{type(error).__name__}: {error}"


def _resolve(result: object) -> object:
    if isinstance(result, types.CoroutineType):
        result = _event_loop().run_until_complete(result)
    return {} if result is None else result


def _event_loop() -> Any:
    """The thread's loop, which the import may have bound its clients to."""
    import asyncio

    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _failure(error: BaseException) -> tuple[int, str]:
    if isinstance(error, SystemExit):
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
        streams.flush()
        os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
    return OUT_OF_MEMORY if isinstance(error, MemoryError) else RAISED, log_exception(error)
