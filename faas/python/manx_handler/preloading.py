"""Imports the node's own packages into a base: an interpreter that cells are forked from."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from typing import Any, Dict, Iterator, NoReturn, TypedDict

from . import forksafety, linux
from .control import Report
from .enclosure import ACTION
from .generators import Generators

ACTION_VARIABLES = (b"REDIS_URL", b"__OW_", b"MANX_")


class Request(TypedDict):
    # Each is a module, and the names that are imported from it.
    imports: list[tuple[str, list[str]]]
    env: dict[str, str]
    user: int | None


class _WatchedEnvironment(Dict[bytes, bytes]):
    """Notes a look for a variable that each action has its own value of."""

    wanted: str | None = None

    def __missing__(self, name: bytes) -> NoReturn:
        if name.startswith(ACTION_VARIABLES):
            self.wanted = os.fsdecode(name)
        raise KeyError(name)

    def __iter__(self) -> Iterator[bytes]:
        self.wanted = "the whole environment"
        return super().__iter__()


@contextlib.contextmanager
def _watching_environment() -> Iterator[_WatchedEnvironment]:
    environ: Any = os.environ
    original = environ._data
    watched = environ._data = _WatchedEnvironment(original)
    try:
        yield watched
    finally:
        original.clear()
        original.update(watched.items())
        environ._data = original


def preload(request: Request) -> tuple[Generators | None, Report]:
    os.environ.update(request["env"])
    with contextlib.suppress(OSError):
        os.chdir(ACTION)
    own_fds, before = forksafety.open_descriptors(), set(sys.modules)
    # A base needs its privileges later, but a package has no business with them.
    if request["user"] is not None:
        os.seteuid(request["user"])
    try:
        with _watching_environment() as environment:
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
    if environment.wanted is not None:
        obstacle = obstacle or f"their import reads {environment.wanted}"
    inherited.generators.remember_as_frozen()
    gc.freeze()
    added = {name.partition(".")[0] for name in sys.modules.keys() - before}
    return inherited.generators, Report(report="loaded", obstacle=obstacle, modules=sorted(added))
