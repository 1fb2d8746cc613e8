"""Takes a process's privileges away, before it is given an action's code."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import TypedDict

from . import landlock, linux, native
from .control import Channel

MAX_CAPABILITY = 63


class Paths(TypedDict):
    readable: list[str]
    writable: list[str]


class Restrictions(TypedDict):
    user: int | None
    group: int | None
    has_namespaces: bool
    # Its handlers will each enter a mount namespace of their own (a view), which needs chroot.
    keeps_chroot: bool
    # Set where no cgroup limits the number of processes.
    max_processes: int | None
    landlock: Paths | None
    # A BPF program, in hexadecimal.
    filter: str | None


def confine(restrictions: Restrictions) -> None:
    user, group = restrictions["user"], restrictions["group"]
    if user is not None and group is not None:
        linux.prctl(linux.PR_SET_KEEPCAPS, 1)
        os.setgroups([])
        os.setresgid(group, group, group)
        os.setresuid(user, user, user)
    if restrictions["has_namespaces"]:
        # A machine may allow root its other namespaces and forbid this kind.
        with contextlib.suppress(OSError):
            linux.enter_user_namespace()
            if restrictions["max_processes"] is not None:
                # From Linux 5.14 this counts only the namespace's processes.
                linux.limit_processes(restrictions["max_processes"])
    with contextlib.suppress(OSError):
        for capability in range(MAX_CAPABILITY + 1):
            if not (restrictions["keeps_chroot"] and capability == linux.CAP_SYS_CHROOT):
                linux.prctl(linux.PR_CAPBSET_DROP, capability)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    if restrictions["landlock"] is not None:
        landlock.restrict(**restrictions["landlock"])
    if restrictions["filter"] is not None:
        linux.filter_system_calls(bytes.fromhex(restrictions["filter"]))
    linux.set_capabilities(restrictions["keeps_chroot"] << linux.CAP_SYS_CHROOT)
    # A change of user resets both.
    linux.prctl(linux.PR_SET_DUMPABLE, 1)
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)


def keep_chroot_through_exec() -> None:
    """Does nothing for a process that has not kept it so far."""
    with contextlib.suppress(OSError):
        linux.make_ambient(linux.CAP_SYS_CHROOT)


def enter_view(keeper: Channel) -> None:
    """The view lasts while its namespace's descriptor stays open, which is until this exits."""
    received = keeper.receive()
    keeper.close()
    if received is None or not received[1]:
        raise OSError(received[0].get("error") if received else "the cell has ended")
    _namespace, root = received[1]
    working_folder = os.readlink("/proc/self/cwd")
    os.fchdir(root)
    os.close(root)
    os.chroot(".")
    # The import may have removed it.
    with contextlib.suppress(FileNotFoundError):
        os.chdir(working_folder)
    # The handler can then not trace its template, which still has a capability.
    native.drop_capabilities()


def shut_out_other_handlers() -> None:
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    landlock.restrict_signals()
