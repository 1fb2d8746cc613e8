"""Standard output and error, arranged so that a call that prints nothing pays nothing."""

from __future__ import annotations

import io
import sys
from typing import TYPE_CHECKING

from . import native

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Descriptor(io.BufferedWriter):
    """Buffers nothing. Unlike a raw file, it finishes a write that a signal cuts short."""

    def write(self, data: ReadableBuffer) -> int:
        written = super().write(data)
        self.flush()
        return written


class _Stream(io.TextIOWrapper):
    """Whole lines leave at once, so a function that is killed keeps its log."""

    mode = "w"

    def __init__(self, fd: int) -> None:
        unbuffered = _Descriptor(io.FileIO(fd, "w", closefd=False))
        super().__init__(unbuffered, "utf-8", "backslashreplace", line_buffering=True)

    def write(self, text: str) -> int:
        if text[-1:] != "\n":
            # The rest of the line may never come, and must not land in the next call's log.
            native.request_slow_path()
        return super().write(text)


OWN = (_Stream(1), _Stream(2))


def install() -> None:
    sys.stdout, sys.stderr = OWN
    vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, *OWN):
        try:
            stream.flush()
        except Exception:  # The function may have closed or replaced it.
            continue
