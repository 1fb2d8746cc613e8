"""Loads a native action: a shared library that follows manx_action.h."""

from __future__ import annotations

import ctypes
import os

FILE = "action.so"


class Library:
    def __init__(self, folder: str, main: str) -> None:
        self._library = ctypes.CDLL(os.path.join(folder, FILE), os.RTLD_NOW)
        function = getattr(self._library, main, None)
        if function is None:
            raise LookupError(f"the library exports no function named {main!r}")
        self.address = ctypes.cast(function, ctypes.c_void_p)
        initialise = getattr(self._library, "manx_init", None)
        if initialise is not None:
            initialise.restype = ctypes.c_char_p
            problem: bytes | None = initialise()
            if problem is not None:
                raise RuntimeError(problem.decode(errors="replace"))
