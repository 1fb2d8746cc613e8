"""Turns what a function returned or raised into a status and a text."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable

from . import codec, native, streams

# How a call ended; the dispatcher's reply.rs reads these. All but RETURNED carry plain text.
RETURNED, RAISED, INVALID_RESULT, OUT_OF_MEMORY = range(4)


def log_exception(error: BaseException) -> str:
    """Prints the traceback without this package's frames, and returns a one-line summary."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    report = "".join(traceback.format_exception(type(error), error, frames))
    streams.LINE_BUFFERS[1].write(report.encode(errors="backslashreplace"))
    try:
        detail = str(error)
    except Exception:
        detail = ""
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__


def outcome_of(call: Callable[[], object]) -> tuple[int, str]:
    try:
        result = call()
    except BaseException as error:
        return _failure(error)
    try:
        return RETURNED, codec.encode({} if result is None else result)
    except Exception as error:
        return INVALID_RESULT, f"{type(error).__name__}: {error}"


def send(call: Callable[[], object]) -> None:
    """Answers the call that was last taken from the ring, with what `call` gives."""
    status, text = outcome_of(call)
    codec.forget_payload()
    streams.flush()
    native.reply(status, text)


def _failure(error: BaseException) -> tuple[int, str]:
    if isinstance(error, SystemExit):
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
        streams.flush()
        os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
    return OUT_OF_MEMORY if isinstance(error, MemoryError) else RAISED, log_exception(error)
