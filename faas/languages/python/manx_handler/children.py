"""Forks children, reports how they end, and leaves no process behind.

Every function process adopts its orphaned descendants. So when one dies, whatever it started
becomes the child of its parent, which kills it.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
from typing import Any

from . import linux, native
from .control import Channel, Report


def adopt_orphans() -> None:
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)


def child_pids() -> set[int]:
    pids: set[int] = set()
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/children", "rb") as file:
            pids.update(map(int, file.read().split()))
    return pids


def _fork_into_namespace() -> int:
    """The child is the first process of a new pid namespace. Later children are not in it."""
    with open("/proc/self/ns/pid", "rb", 0) as own:
        linux.call("unshare", linux.CLONE_NEWPID, about="a pid namespace")
        pid = -1
        try:
            pid = os.fork()
        finally:
            if pid != 0:
                linux.call("setns", own.fileno(), linux.CLONE_NEWPID)
    return pid


class Children:
    def __init__(self) -> None:
        self._channels: dict[int, Channel] = {}
        # Children that the action's import started.
        self._from_import: set[int] = set()
        self._signal_pipe: tuple[int, int] | None = None
        # What the import set for SIGCHLD, which children get back.
        self._earlier_handler: Any = None

    def fork(self, fds: list[int], in_new_namespace: bool) -> Channel | None:
        """Returns the child's channel in the child, and None in the parent."""
        control, stdout, stderr = fds
        channel = Channel(control)
        self._watch_for_exits()
        parent = os.getpid()
        try:
            pid = _fork_into_namespace() if in_new_namespace else os.fork()
        except OSError as error:
            channel.send(Report(report="failed", error=f"cannot fork: {error}"))
            channel.close()
            pid = -1
        if pid == 0:
            self._become_child(0 if in_new_namespace else parent)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
        elif pid > 0:
            self._channels[pid] = channel
        os.close(stdout)
        os.close(stderr)
        return channel if pid == 0 else None

    def reap_until_readable(self, channel: Channel) -> None:
        if self._signal_pipe is None:
            return
        signals = self._signal_pipe[0]
        waiting = select.poll()
        waiting.register(channel, select.POLLIN)
        waiting.register(signals, select.POLLIN)
        while any(fd == signals for fd, _ in waiting.poll()):
            os.read(signals, 4096)
            self._reap()

    def kill_all(self) -> None:
        while pids := child_pids():
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            for pid in pids:
                os.waitpid(pid, 0)

    def _watch_for_exits(self) -> None:
        if self._signal_pipe is None:
            self._from_import = child_pids()
            self._signal_pipe = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            signal.set_wakeup_fd(self._signal_pipe[1], warn_on_full_buffer=False)
            self._earlier_handler = signal.signal(signal.SIGCHLD, lambda _signal, _frame: None)
            native.ignore_stopped_children()

    def _become_child(self, parent: int) -> None:
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        os.setpgid(0, 0)
        adopt_orphans()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._earlier_handler or signal.SIG_DFL)
        for fd in self._signal_pipe or ():
            os.close(fd)
        self._signal_pipe = None
        for sibling in self._channels.values():
            sibling.close()
        self._channels.clear()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0] != 0:
                channel = self._channels.pop(ended[0], None)
                if channel is not None:
                    channel.send(Report(report="exited", status=ended[1]))
                    channel.close()
        for stray in child_pids() - self._channels.keys() - self._from_import:
            os.kill(stray, signal.SIGKILL)
