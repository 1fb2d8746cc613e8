"""Imports an action's code, once, and tells the server whether the result can be forked."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import site
import sys
import time
import types
from typing import TYPE_CHECKING, NoReturn, TypedDict

from . import forksafety, generators, native, replies, serving, streams
from .control import Report
from .library import Library

if TYPE_CHECKING:
    from collections.abc import Callable

    Main = Callable[[object], object] | Library

# OpenWhisk's name for the module, which keeps `if __name__ == "__main__"` blocks from running.
MODULE_NAME = "main__"
MAX_ERROR_CHARS = 4000


class Request(TypedDict):
    folder: str
    main: str
    env: dict[str, str]
    is_native: bool
    sdk: str
    # Its handlers will each enter a mount namespace of their own.
    has_views: bool


class Action:
    def __init__(self, main: Main, state: forksafety.Inherited, has_views: bool) -> None:
        self._main = main
        self._state = state
        self._has_views = has_views
        self.is_forked = False

    def serve(self, fds: list[int], number: int, is_single_use: bool) -> NoReturn:
        os.environ["MANX_HANDLER"] = str(number)
        if self.is_forked:
            self._state.renew()
        if self._has_views:
            # It kept a capability in case it became a template.
            native.drop_capabilities()
        # A .pyc file would be lost with the handler, and until then count as a file that it kept.
        sys.dont_write_bytecode = True
        if not is_single_use:
            native.start_allocator()
        if isinstance(self._main, Library):
            serving.serve_library(self._main, fds)
        serving.serve(self._main, fds, is_single_use)


def load(encoded_request: bytes) -> tuple[Action | None, Report]:
    request: Request = json.loads(encoded_request)
    own_fds = forksafety.open_descriptors()
    try:
        os.chdir(request["folder"])
        os.environ.update(request["env"])
        time.tzset()
        is_native = request["is_native"]
        main = Library(request["folder"], request["main"]) if is_native else _import_main(request)
    except BaseException as error:
        summary = replies.log_exception(error)
        _flush()
        return None, Report(report="failed", error=summary[:MAX_ERROR_CHARS])
    _flush()
    generators.stop_noting_entropy()
    state = forksafety.Inherited(own_fds, request["has_views"])
    # A collection writes to every object it visits, which would copy the template's pages into
    # each handler. Frozen objects are never visited.
    gc.freeze()
    action = Action(main, state, request["has_views"])
    return action, Report(report="loaded", obstacle=state.obstacle)


def _flush() -> None:
    streams.flush()
    native.flush_c_streams()


def _import_main(request: Request) -> Callable[[object], object]:
    folder = request["folder"]
    _add_search_paths(folder)
    sys.path.append(request["sdk"])
    path = os.path.join(folder, "__main__.py")
    # A new interpreter, such as one from `multiprocessing`, finds the module by this name.
    with contextlib.suppress(FileExistsError):
        os.symlink("__main__.py", f"{MODULE_NAME}.py")
    sys.argv = [path]
    module = types.ModuleType(MODULE_NAME)
    module.__file__ = path
    sys.modules[MODULE_NAME] = module
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, module.__dict__)
    main: Callable[[object], object] | None = getattr(module, request["main"], None)
    if not callable(main):
        raise LookupError(f"the code defines no function named {request['main']!r}")
    return main


def _add_search_paths(folder: str) -> None:
    """Puts the action's own files, and its virtualenv's, ahead of the interpreter's packages."""
    inherited = list(sys.path)
    libraries = os.path.join(folder, "virtualenv", "lib")
    if os.path.isdir(libraries):
        for version in sorted(os.listdir(libraries)):
            site.addsitedir(os.path.join(libraries, version, "site-packages"))
    sys.path[:] = [folder, *sys.path[len(inherited) :], *inherited]
