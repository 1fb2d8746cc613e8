"""Finds what an import left behind that forked handlers must not share.

Random generators and file positions can be renewed in each handler. Connections, shared memory,
threads and child processes cannot, so they are obstacles: every handler then imports for itself.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import os
import stat

from . import children
from .cell import WRITABLE
from .generators import Generators


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    # The listing includes its own descriptor, closed by now.
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}


class Inherited:
    def __init__(self, own_fds: set[int], has_views: bool = False) -> None:
        self._has_views = has_views
        # Files that each handler opens again, with their paths and flags.
        self._files: dict[int, tuple[str, int]] = {}
        # Copies of standard output or error, and which of the two each is.
        self._log_copies: dict[int, int] = {}
        self.generators = Generators()
        self.obstacle = (
            self._classify_descriptors(own_fds)
            or _find_shared_memory()
            or _find_children_or_threads()
            or self.generators.obstacle
        )

    def renew(self) -> None:
        """Runs in each new handler, once it is in its view."""
        self.generators.renew()
        for fd, (path, flags) in self._files.items():
            _reopen(fd, path, flags)
        for fd, stream in self._log_copies.items():
            os.dup2(stream, fd, inheritable=os.get_inheritable(fd))

    def _classify_descriptors(self, own_fds: set[int]) -> str | None:
        obstacle = None
        left_open = open_descriptors() - own_fds
        if left_open:
            _flush_files()
        for fd in sorted(left_open):
            # A thread of the action may close a descriptor at any moment.
            with contextlib.suppress(OSError):
                obstacle = self._classify_descriptor(fd) or obstacle
        return obstacle

    def _classify_descriptor(self, fd: int) -> str | None:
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
        mode = flags & (os.O_ACCMODE | os.O_APPEND)
        is_folder = stat.S_ISDIR(found.st_mode)
        obstacle = f"its import leaves {target} open"
        if not (is_folder or stat.S_ISREG(found.st_mode)):
            return obstacle
        if mode not in (os.O_RDONLY, os.O_WRONLY | os.O_APPEND):
            return obstacle
        # The descriptor would lead out of a handler's view, to the files that all start from.
        if self._has_views and (is_folder or _is_in_writable_folder(fd)):
            if not os.path.exists(target):
                return obstacle
            self._files[fd] = (target, mode)
        elif mode == os.O_RDONLY:
            self._files[fd] = (f"/proc/self/fd/{fd}", mode)
        return None


def _flush_files() -> None:
    """Every handler would otherwise write what is in their buffers again."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for item in gc.get_objects():
        if issubclass(type(item), kinds):
            with contextlib.suppress(Exception):
                item.flush()


def _mount_id(fd: int) -> bytes:
    with open(f"/proc/self/fdinfo/{fd}", "rb") as facts:
        return next(line for line in facts if line.startswith(b"mnt_id:"))


def _is_in_writable_folder(fd: int) -> bool:
    """A path cannot tell, because the host's folders may be shown under /tmp."""
    folders = [os.open(path, os.O_PATH) for path in WRITABLE.values()]
    try:
        return _mount_id(fd) in map(_mount_id, folders)
    finally:
        for folder in folders:
            os.close(folder)


def _find_shared_memory() -> str | None:
    """A lock from `multiprocessing` lives in such memory, and a killed handler would keep it."""
    with open("/proc/self/maps", "rb") as maps:
        is_shared = b" rw-s " in maps.read()
    return "its import leaves writable shared memory" if is_shared else None


def _find_children_or_threads() -> str | None:
    if children.child_pids():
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


def _reopen(fd: int, path: str, flags: int) -> None:
    """Gives this process its own position in a file."""
    private = os.open(path, flags)
    with contextlib.suppress(OSError):
        os.lseek(private, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(private, fd, inheritable=os.get_inheritable(fd))
    os.close(private)
