"""Imports the node's own packages into a base: an interpreter that cells are forked from."""

from __future__ import annotations

import gc
import os
import signal
import sys
from typing import TypedDict

from . import forksafety, linux
from .control import Report


class Request(TypedDict):
    # Each is a module, and the names that are imported from it.
    imports: list[tuple[str, list[str]]]
    env: dict[str, str]
    user: int | None


def preload(request: Request) -> Report:
    os.environ.update(request["env"])
    own_fds, before = forksafety.open_descriptors(), set(sys.modules)
    # A base needs its privileges later, but a package has no business with them.
    if request["user"] is not None:
        os.seteuid(request["user"])
    try:
        for module, names in request["imports"]:
            __import__(module, fromlist=names)
    except BaseException as error:
        return Report(report="loaded", obstacle=f"their import fails with {error!r:.500}")
    if request["user"] is not None:
        os.seteuid(os.getuid())
        linux.prctl(linux.PR_SET_DUMPABLE, 1)
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    obstacle = forksafety.Inherited(own_fds).obstacle
    if forksafety.open_descriptors() - own_fds:
        obstacle = obstacle or "their import leaves a file open"
    forksafety.remember_generators()
    gc.freeze()
    added = {name.partition(".")[0] for name in sys.modules.keys() - before}
    return Report(report="loaded", obstacle=obstacle, modules=sorted(added))
