"""Moves the root interpreter into namespaces, on a file system that holds only what functions see.

Every cell starts as a copy of that file system. The root is the first process of its pid
namespace, so when it ends, however it ends, the kernel kills every function process.
"""

from __future__ import annotations

import contextlib
import os
import signal
from typing import NoReturn, TypedDict

from . import linux
from .control import Channel

RUNTIME, CODE, ACTION = "/manx/runtime", "/manx/code", "/action"
DEVICES = ("null", "zero", "full", "random", "urandom")
DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
MNT_DETACH = 2


class Layout(TypedDict):
    """What the host shows. Folders and files are real paths, and parents come first."""

    readable: list[str]
    writable: list[str]
    links: dict[str, str]
    hidden: list[str]


class Request(TypedDict):
    layout: Layout
    needs_user_namespace: bool
    runtime: str
    code: str
    mount_point: str
    # The paths of the node's cgroups start with these.
    cgroup_prefixes: list[str]


def enclose(request: Request, channel: Channel) -> None:
    """Returns in a new process. The old one waits for it, and then cleans up."""
    if request["needs_user_namespace"]:
        linux.enter_user_namespace()
    linux.call("unshare", linux.CLONE_NEWPID, about="a pid namespace")
    inner = os.fork()
    if inner != 0:
        channel.close()
        _wait_and_clean_up(inner, request["cgroup_prefixes"])
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    linux.call("unshare", linux.CLONE_NEWNS, about="a mount namespace")
    linux.call("mount", None, "/", None, linux.MS_REC | linux.MS_SLAVE, None, about="/")
    umask = os.umask(0o022)
    _build(request["mount_point"], request)
    os.umask(umask)
    os.chdir(request["mount_point"])
    linux.call("pivot_root", ".", ".")
    linux.call("umount2", ".", MNT_DETACH)
    os.chdir("/")


def mount_proc(target: str) -> None:
    linux.mount("proc", target, flags=linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC)


def attach(source: str, target: str) -> None:
    if not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.isdir(source):
            os.mkdir(target)
        else:
            os.close(os.open(target, os.O_CREAT | os.O_WRONLY))
    linux.bind(source, target)


def link(links: dict[str, str], root: str = "") -> None:
    for path, target in links.items():
        if not os.path.lexists(root + path):
            os.makedirs(os.path.dirname(root + path), exist_ok=True)
            os.symlink(target, root + path)


def _wait_and_clean_up(inner: int, cgroup_prefixes: list[str]) -> NoReturn:
    """Removes the cgroups that a killed server has left behind."""
    os.waitpid(inner, 0)
    for folder, prefix in map(os.path.split, cgroup_prefixes):
        for name in os.listdir(folder):
            if name.startswith(prefix):
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.join(folder, name))
    os._exit(0)


def _build(root: str, request: Request) -> None:
    layout = request["layout"]
    linux.mount("tmpfs", root, "mode=755,size=1m")
    for folder in ("/tmp", "/dev/shm", "/proc", "/var", ACTION):
        os.makedirs(root + folder)
    for name in DEVICES:
        attach(f"/dev/{name}", f"{root}/dev/{name}")
    for name, descriptor in DEVICE_LINKS.items():
        os.symlink(f"/proc/self/fd{descriptor}", f"{root}/dev/{name}")
    for path in sorted(layout["readable"] + layout["writable"]):
        attach(path, root + path)
        read_only = 0 if path in layout["writable"] else linux.ATTR_RDONLY
        linux.restrict_mount(root + path, linux.ATTR_NOSUID | read_only)
    link({**layout["links"], "/var/tmp": "../tmp"}, root)
    for path in layout["hidden"]:
        if os.path.isdir(root + path):
            linux.mount("tmpfs", root + path, "mode=000", linux.MS_RDONLY)
        else:
            linux.bind("/dev/null", root + path)
    attach(request["runtime"], root + RUNTIME)
    linux.restrict_mount(root + RUNTIME, linux.ATTR_RDONLY)
    attach(request["code"], root + CODE)
    mount_proc(root + "/proc")
    linux.restrict_mount(root, linux.ATTR_RDONLY, with_submounts=False)
