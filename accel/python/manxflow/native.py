"""The types and functions of manxflow.h, for ctypes."""

import ctypes
import enum
import os
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

NAME = "libmanxflow.so.1"


class Status(enum.IntEnum):
    OK = 0
    INVALID = 1
    BUSY = 2
    CORRUPT = 3
    TOO_LARGE = 4
    TIMED_OUT = 5
    DISCONNECTED = 6
    FAILED = 7
    SYSTEM = 8


class FlowError(Exception):
    def __init__(self, status: int, text: bytes) -> None:
        super().__init__(text.decode(errors="replace"))
        self.status = Status(status)


class Error(ctypes.Structure):
    _fields_ = (("status", c_int), ("text", ctypes.c_char * 508))


class Origin(ctypes.Structure):
    """Where a request came from. Passing it back makes `send` answer that request."""

    _fields_ = (("connection", c_uint64), ("tag", c_uint32), ("call", c_uint32))


class Outcome(ctypes.Structure):
    _fields_ = (
        ("status", c_int),
        ("is_message", c_bool),
        ("is_late", c_bool),
        ("tenant", c_uint32),
        ("data", c_void_p),
        ("size", c_size_t),
        ("error", c_char_p),
        ("method", c_char_p),
        ("context", c_size_t),
        ("origin", Origin),
    )


class Request(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("size", c_size_t),
        ("context", c_size_t),
        ("is_message", c_bool),
        ("priority", ctypes.c_uint8),
        ("tenant", c_uint32),
        ("queue", c_uint32),
        ("deadline_us", c_uint32),
        ("max_bytes", c_size_t),
        ("method", c_char_p),
        ("origin", Origin),
        ("destination", c_void_p),
        ("destination_size", c_size_t),
        ("done", c_void_p),
        ("reserved", c_uint64 * 4),
    )


class Value(ctypes.Structure):
    _fields_ = (("kind", c_int), ("bits", c_uint64), ("data", c_void_p))


def _load() -> ctypes.CDLL:
    """Loads $MANXFLOW_LIBRARY, or else the library installed or built with this file."""
    above = Path(__file__).resolve().parents
    beside = [folder / it / NAME for folder in list(above)[3:4] for it in (".", "build/lib")]
    found = next((str(path) for path in beside if path.exists()), NAME)
    loaded = ctypes.CDLL(os.environ.get("MANXFLOW_LIBRARY", found))
    handle, error, outcome, value = c_void_p, POINTER(Error), POINTER(Outcome), POINTER(Value)
    signatures: dict[str, tuple[Any, ...]] = {
        "open": (handle, POINTER(c_char_p), error),
        "close": (None, handle),
        "set_key": (c_int, handle, c_uint32, c_char_p, c_char_p, c_size_t, error),
        "set_limit": (c_int, handle, c_uint32, c_uint32),
        "report": (c_void_p, handle),
        "define": (handle, handle, c_char_p, POINTER(POINTER(c_char_p)), error),
        "load": (handle, handle, c_char_p, error),
        "find": (handle, handle, c_char_p, error),
        "name_at": (c_char_p, handle, c_size_t),
        "trace_name": (c_char_p, handle),
        "trace_step": (c_char_p, handle, c_size_t),
        "submit": (c_int, handle, handle, POINTER(Request), error),
        "run": (outcome, handle, handle, POINTER(Request), error),
        "wait": (outcome, handle, c_uint32, c_int),
        "queue_fd": (c_int, handle, c_uint32),
        "release": (None, outcome),
        "serve": (c_int, handle, c_int, c_int, handle, c_uint32, error),
        "connect": (c_int, handle, c_char_p, c_int, c_int, error),
        "serve_port": (c_int, handle, ctypes.c_uint16, handle, c_uint32, error),
        "get": (Value, outcome, c_char_p),
        "next": (c_bool, value, value, value),
        "builder_new": (handle,),
        "builder_free": (None, handle),
        "put": (None, handle, c_char_p, Value),
        "begin": (None, handle, c_char_p, c_int),
        "end": (None, handle),
        "finish": (c_bool, handle, POINTER(Request)),
    }
    for name, (returned, *arguments) in signatures.items():
        function = getattr(loaded, f"manxflow_{name}")
        function.restype, function.argtypes = returned, arguments
    return loaded


library = _load()


def call(function: Any, *arguments: object) -> Any:
    """Calls a function whose last argument is a manxflow_error, and raises that if it fails."""
    error = Error()
    returned = function(*arguments, error)
    if returned if function.restype is c_int else not returned:
        raise FlowError(error.status, error.text)
    return returned


def text(word: str) -> bytes:
    if "\0" in word:
        raise FlowError(Status.INVALID, b"a name or a word has a NUL in it")
    return os.fsencode(word)


def words(texts: list[str]) -> Any:
    return (c_char_p * (len(texts) + 1))(*map(text, texts))


def number(name: str, value: int, bits: int) -> int:
    """Checks that an unsigned value fits, since ctypes would truncate it in silence."""
    if not 0 <= value < 1 << bits:
        raise FlowError(Status.INVALID, f"{name} is out of range: {value}".encode())
    return value


def address_of(data: bytes) -> int:
    return ctypes.cast(c_char_p(data), c_void_p).value or 0
