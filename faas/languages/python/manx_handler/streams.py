"""Standard output and error, arranged so that a call that prints nothing pays nothing."""

from __future__ import annotations

import io
import sys
from typing import TYPE_CHECKING, Any

from . import native

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Descriptor(io.BufferedWriter):
    """What a function gets as `sys.stdout.buffer`. It buffers nothing."""

    def __init__(self, lines: LineBuffer) -> None:
        super().__init__(io.FileIO(lines.fileno(), "w", closefd=False))
        self._lines = lines

    def write(self, data: ReadableBuffer) -> int:
        written = self._lines.write(bytes(data))
        self._lines.flush()
        return written


class LineBuffer(io.FileIO):
    """python_streams.c has the buffer, so that printing runs no Python code."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd, "w", closefd=False)
        vars(self).update(zip(("write", "flush"), native.line_buffer(fd)))


class _Stream(io.TextIOWrapper):
    mode = "w"

    def __init__(self, lines: LineBuffer) -> None:
        super().__init__(lines, "utf-8", "backslashreplace", write_through=True)
        self._unbuffered = _Descriptor(lines)

    @property
    def buffer(self) -> _Descriptor:
        return self._unbuffered

    def detach(self) -> _Descriptor:
        super().detach()
        return self._unbuffered

    def reconfigure(self, **settings: Any) -> None:
        """Text that this object kept back would land in a later call's log."""
        super().reconfigure(**{**settings, "write_through": True})


LINE_BUFFERS = (LineBuffer(1), LineBuffer(2))
OWN = tuple(map(_Stream, LINE_BUFFERS))


def install() -> None:
    sys.stdout, sys.stderr = OWN
    vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, *OWN, *LINE_BUFFERS):
        try:
            stream.flush()
        except Exception:  # The function may have closed or replaced it.
            continue
