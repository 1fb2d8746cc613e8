"""Finds what an import left behind that forked handlers must not share.

Random generators and file positions can be renewed in each handler. Connections, shared memory,
threads and child processes cannot, so they are obstacles: every handler then imports for itself.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import stat
import sys
from typing import Any

from . import family

# A base's objects are frozen, which hides them from the collector's list.
_frozen_generators: list[Any] = []


def remember_generators() -> None:
    _frozen_generators[:] = _find_generators()


def renew_frozen_generators() -> None:
    """Every action that is forked from a base would otherwise draw the same numbers."""
    _renew_generators(_frozen_generators)


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    # The listing includes its own descriptor, closed by now.
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}


class Inherited:
    def __init__(self, own_fds: set[int], needs_paths: bool = False) -> None:
        self._needs_paths = needs_paths
        # Files that are open for reading or for appending, with their paths and flags.
        self._files: dict[int, tuple[str, int]] = {}
        # Copies of standard output or error, and which of the two each is.
        self._log_copies: dict[int, int] = {}
        self._generators = _find_generators()
        self.obstacle = self._sort_descriptors(own_fds) or _find_shared_memory() or _find_company()

    def renew(self, is_in_view: bool) -> None:
        """Runs in each new handler."""
        _renew_generators(self._generators)
        for fd, (path, flags) in self._files.items():
            # A descriptor would lead out of the view, to the file that all handlers start from.
            if is_in_view:
                _reopen(fd, path, flags)
            elif flags == os.O_RDONLY:
                _reopen(fd, f"/proc/self/fd/{fd}", flags)
        for fd, stream in self._log_copies.items():
            os.dup2(stream, fd, inheritable=os.get_inheritable(fd))

    def _sort_descriptors(self, own_fds: set[int]) -> str | None:
        obstacle = None
        for fd in sorted(open_descriptors() - own_fds):
            # A thread of the action may close a descriptor at any moment.
            with contextlib.suppress(OSError):
                obstacle = self._sort_descriptor(fd) or obstacle
        return obstacle

    def _sort_descriptor(self, fd: int) -> str | None:
        found = os.fstat(fd)
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        target = os.readlink(f"/proc/self/fd/{fd}")
        for stream in (1, 2):
            if os.path.samestat(found, os.fstat(stream)):
                self._log_copies[fd] = stream
                return None
        if target in ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"):
            return None
        if stat.S_ISSOCK(found.st_mode):
            return "its import leaves a socket open"
        if stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
            mode = flags & (os.O_ACCMODE | os.O_APPEND)
            is_reachable = not self._needs_paths or os.path.exists(target)
            if mode in (os.O_RDONLY, os.O_WRONLY | os.O_APPEND) and is_reachable:
                self._files[fd] = (target, mode)
                return None
        return f"its import leaves {target} open"


def _find_shared_memory() -> str | None:
    """A lock from `multiprocessing` lives in such memory, and a killed handler would keep it."""
    with open("/proc/self/maps", "rb") as maps:
        is_shared = b" rw-s " in maps.read()
    return "its import leaves writable shared memory" if is_shared else None


def _find_company() -> str | None:
    if family.child_pids():
        return "its import leaves a child process"
    if _thread_count() > 1:
        # Pools that are safe to fork, such as OpenBLAS's, stop their threads when a fork begins.
        pid = os.fork()
        if pid == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        if _thread_count() > 1:
            return "its import leaves threads running"
    return None


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def _find_generators() -> list[Any]:
    """The `random` module renews its own default generator; nothing renews these."""
    kinds: list[type] = []
    if "random" in sys.modules:
        kinds.append(getattr(sys.modules["random"], "Random", _Absent))
    if "numpy.random" in sys.modules:
        kinds += [sys.modules["numpy.random"].BitGenerator, sys.modules["numpy.random"].RandomState]
    if not kinds:
        return []
    wanted = tuple(kinds)
    # Unlike isinstance, this never wakes a lazy proxy object.
    found = [item for item in gc.get_objects() if issubclass(type(item), wanted)]
    return _frozen_generators + found


class _Absent:
    """Stands for `random.Random` when an action's own module is named `random`."""


def _renew_generators(generators: list[Any]) -> None:
    for generator in generators:
        _reseed(generator)
    if "torch" in sys.modules:
        sys.modules["torch"].seed()


def _reseed(generator: Any) -> None:
    if hasattr(generator, "random_raw"):
        # This replaces its seed sequence too, from which it spawns others.
        generator.__init__()
    elif hasattr(generator, "get_state"):
        # A RandomState's bit generator is renewed on its own; this drops its spare normal value.
        generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
    else:
        # A subclass's own `seed` may need arguments.
        sys.modules["random"].Random.seed(generator)


def _reopen(fd: int, path: str, flags: int) -> None:
    """Gives this process its own position in a file."""
    private = os.open(path, flags)
    with contextlib.suppress(OSError):
        os.lseek(private, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(private, fd, inheritable=os.get_inheritable(fd))
    os.close(private)
