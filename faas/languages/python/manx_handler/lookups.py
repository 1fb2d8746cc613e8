"""Finds what a shared import looks for, and would have found if an action had made it."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any, Dict, Iterator, NoReturn

from . import native

# Each action has its own values of the variables that start so.
ACTION_VARIABLES = (b"REDIS_URL", b"__OW_", b"MANX_")
MAX_NOTE_BYTES = 1 << 18


class Lookups:
    def __init__(self) -> None:
        # Why no action can use the import.
        self.obstacle: str | None = None
        # Names at the top of the working directory, each up to its first dot.
        self.files: set[str] = set()

    def note_variable(self, name: bytes) -> None:
        if name.startswith(ACTION_VARIABLES):
            self.obstacle = f"their import reads {os.fsdecode(name)}"

    def note(self, kind: bytes, name: bytes, folder: bytes) -> None:
        """Takes one of the notes that native/lookups.c makes."""
        if kind == b"v":
            self.note_variable(name)
            return
        top = os.fsdecode(os.path.relpath(os.path.join(folder, name), folder)).split("/")[0]
        if top not in (".", ".."):
            self.files.add(top.partition(".")[0])
        elif (kind, top) == (b"l", "."):
            self.obstacle = "their import lists the working directory"


class _WatchedEnvironment(Dict[bytes, bytes]):
    """Python keeps its own copy of the variables, which the C library does not see being read."""

    lookups: Lookups

    def __missing__(self, name: bytes) -> NoReturn:
        self.lookups.note_variable(name)
        raise KeyError(name)

    def __iter__(self) -> Iterator[bytes]:
        self.lookups.obstacle = "their import reads the whole environment"
        return super().__iter__()


@contextlib.contextmanager
def watching() -> Iterator[Lookups]:
    lookups = Lookups()
    folder = os.getcwdb()
    notes = ctypes.create_string_buffer(MAX_NOTE_BYTES)
    environ: Any = os.environ
    original = environ._data
    watched = environ._data = _WatchedEnvironment(original)
    watched.lookups = lookups
    native.note_lookups(notes, len(notes), folder)
    try:
        yield lookups
    finally:
        needed = native.note_lookups(None, 0, None)
        original.clear()
        original.update(watched.items())
        environ._data = original
    for note in notes.raw[:needed].split(b"\0")[:-1]:
        lookups.note(note[:1], note[1:], folder)
    if needed > len(notes):
        lookups.obstacle = "their import looks for too many files and variables"
