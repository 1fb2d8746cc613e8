"""The preloaded native library, and the few C library calls that Python lacks."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

_process = ctypes.PyDLL(None)
_process.manx_python_functions.restype = ctypes.py_object
_fflush = _process.fflush
note_lookups = _process.manx_note_lookups
note_lookups.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
note_lookups.restype = ctypes.c_size_t

_functions = _process.manx_python_functions()
attach: Callable[..., int] = _functions["attach"]
run_calls: Callable[[object], object] = _functions["run_calls"]
try_reply: Callable[[object], bool] = _functions["try_reply"]
request_slow_path: Callable[[], None] = _functions["request_slow_path"]
reply: Callable[[int, str], None] = _functions["reply"]
rehearse: Callable[[], None] = _functions["rehearse"]
detach_call: Callable[[], tuple[bytes, int, bytes] | None] = _functions["detach_call"]
send_frame: Callable[[int, bytes, int, bytes], bool] = _functions["send_frame"]
line_buffer: Callable[[int], tuple[Callable[[bytes], int], Callable[[], None]]] = _functions[
    "line_buffer"
]


def drop_capabilities() -> None:
    if (errno := _functions["drop_capabilities"]()) != 0:
        raise OSError(errno, "cannot drop capabilities")


def serve_library(function: ctypes.c_void_p, fds: list[int]) -> int:
    """Returns only if the ring cannot be attached, with the reason's number."""
    return int(_process.manx_serve_library(function, *fds))


def start_allocator() -> None:
    """TCMalloc, if the action has it, has had no thread and no hugepages until now."""
    if hasattr(_process, "manx_alloc_start"):
        _process.manx_alloc_start()


def flush_c_streams() -> None:
    _fflush(None)


def ignore_stopped_children() -> None:
    """Spares this process a SIGCHLD each time the server holds or resumes one of its children."""
    _process.manx_ignore_stopped_children()
