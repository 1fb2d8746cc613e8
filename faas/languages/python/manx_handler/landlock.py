"""Landlock, which needs no privileges. It stands in for namespaces where those are refused."""

from __future__ import annotations

import contextlib
import os
import struct

from . import linux

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, TRUNCATE = 1, 2, 4, 8, 1 << 14
OF_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
SCOPE_SIGNAL, FIRST_VERSION_WITH_SCOPES = 2, 6
RULE_PATH_BENEATH = 1


def version() -> int:
    try:
        return linux.call("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0


def restrict(readable: list[str], writable: list[str]) -> None:
    """Also stops the process from tracing others and, on new kernels, from signalling them."""
    known = version()
    everything = (1 << {1: 13, 2: 14}.get(known, 15)) - 1
    ruleset = _create(everything, known)
    for paths, rights in ((readable, EXECUTE | READ_FILE | READ_DIR), (writable, everything)):
        for path in paths:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                fd = os.open(path, os.O_PATH)
                rule = struct.pack("=Qi", rights if os.path.isdir(path) else rights & OF_FILES, fd)
                linux.call("landlock_add_rule", ruleset, RULE_PATH_BENEATH, rule, 0, about=path)
                os.close(fd)
    _enforce(ruleset)


def restrict_signals() -> None:
    """Where the kernel can, keeps the process's signals to itself and its descendants."""
    known = version()
    if known >= FIRST_VERSION_WITH_SCOPES:
        _enforce(_create(0, known))


def _create(rights: int, known: int) -> int:
    settings = struct.pack("3Q", rights, 0, SCOPE_SIGNAL * (known >= FIRST_VERSION_WITH_SCOPES))
    return linux.call("landlock_create_ruleset", settings, len(settings), 0)


def _enforce(ruleset: int) -> None:
    linux.call("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
