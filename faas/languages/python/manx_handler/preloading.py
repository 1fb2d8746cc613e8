"""Imports the node's own packages into a base: an interpreter that cells are forked from."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from typing import TypedDict

from . import forksafety, linux, lookups
from .control import Report
from .enclosure import ACTION
from .generators import Generators


class Request(TypedDict):
    # Each is a module, and the names that are imported from it.
    imports: list[tuple[str, list[str]]]
    env: dict[str, str]
    user: int | None


def preload(request: Request) -> tuple[Generators | None, Report]:
    os.environ.update(request["env"])
    with contextlib.suppress(OSError):
        os.chdir(ACTION)
    own_fds, before = forksafety.open_descriptors(), set(sys.modules)
    # A base needs its privileges later, but a package must not be imported with them.
    if request["user"] is not None:
        os.seteuid(request["user"])
    try:
        with lookups.watching() as looked_for:
            for module, names in request["imports"]:
                __import__(module, fromlist=names)
    except BaseException as error:
        return None, Report(report="loaded", obstacle=f"their import fails with {error!r:.500}")
    if request["user"] is not None:
        os.seteuid(os.getuid())
        linux.prctl(linux.PR_SET_DUMPABLE, 1)
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    inherited = forksafety.Inherited(own_fds)
    obstacle = inherited.obstacle
    if forksafety.open_descriptors() - own_fds:
        obstacle = obstacle or "their import leaves a file open"
    obstacle = obstacle or looked_for.obstacle
    inherited.generators.remember_as_frozen()
    gc.freeze()
    added = {name.partition(".")[0] for name in sys.modules.keys() - before}
    names = sorted(added | looked_for.files)
    return inherited.generators, Report(report="loaded", obstacle=obstacle, modules=names)
