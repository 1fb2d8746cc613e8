"""The preloaded native library, and the few C library calls that Python lacks."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

_process = ctypes.PyDLL(None)
_process.manx_python_functions.restype = ctypes.py_object
_prctl = _process.prctl
_prctl.argtypes = [ctypes.c_int, ctypes.c_ulong]
_fflush = _process.fflush

attach: Callable[[int, int, int, int, object, object, object], int]
run_calls: Callable[[object, object, object], object]
ask_for_care: Callable[[], None]
reply: Callable[[int, str], None]
attach, run_calls, ask_for_care, reply = _process.manx_python_functions()


def prctl(option: int, value: int) -> None:
    if _prctl(option, value) != 0:
        raise OSError(f"prctl({option}, {value}) was refused")


def flush_c_streams() -> None:
    _fflush(None)


def ignore_stopped_children() -> None:
    """Spares this process a SIGCHLD each time the server holds or resumes one of its children."""
    _process.manx_ignore_stopped_children()
