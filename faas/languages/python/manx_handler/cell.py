"""The work of a cell's keeper: the first process of an action's namespaces.

It keeps its privileges, to mount file systems, and so it never runs an action's code.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TypedDict

from . import enclosure, linux
from .control import Channel
from .enclosure import ACTION, CODE

# The folders that an action can write to, by their names in the cell's tmpfs.
WRITABLE = {"action": ACTION, "tmp": "/tmp", "shm": "/dev/shm"}


class MountPlan(TypedDict):
    # A name in the folder of all actions' code.
    code: str
    size_bytes: int
    user: int | None
    group: int | None
    uses_overlay: bool
    # Host paths that lie under a writable folder, and must show through it.
    beneath: list[str]
    links: dict[str, str]
    # Host folders that only their owner can read.
    private: list[str]


def join_cgroups(procs_files: list[int]) -> None:
    for procs_file in procs_files:
        os.write(procs_file, b"0")
        os.close(procs_file)


class Cell:
    """Every process that imports the action gets writable folders that no other has used."""

    _plan: MountPlan

    def __init__(self) -> None:
        """Does what can be done before the action is known."""
        self._bare_namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self._are_files_claimed = False
        linux.call("unshare", linux.CLONE_NEWNS | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS)
        enclosure.mount_proc("/proc")

    def close(self) -> None:
        """A child of the keeper calls it, to drop what only the keeper may hold."""
        os.close(self._bare_namespace)

    def mount_files(self, plan: MountPlan) -> None:
        """Mounts the action's code and its writable folders."""
        self._plan = plan
        with _opened(f"{CODE}/{plan['code']}") as code, self._showing_host_paths():
            self._mount_tmpfs()
            if plan["uses_overlay"]:
                self._overlay(code, "action")
            else:
                linux.bind(code, ACTION)
            for name in ("tmp", "shm"):
                linux.bind(f"{CODE}/{name}", WRITABLE[name])
        if plan["user"] is not None:
            self._name_user()
            for path in plan["private"]:
                self._map_owner(path)

    def claim_files(self) -> None:
        """Sets the writable folders aside for the keeper's next child."""
        self.release_files()
        self._are_files_claimed = True

    def release_files(self) -> None:
        """Leaves claimed folders to their process, so that they end with it, and makes new ones."""
        if self._are_files_claimed:
            linux.call("setns", self._bare_namespace, linux.CLONE_NEWNS)
            linux.call("unshare", linux.CLONE_NEWNS)
            enclosure.mount_proc("/proc")
            self.mount_files(self._plan)
            self._are_files_claimed = False

    def send_view(self, handler: Channel) -> None:
        """Sends a mount namespace, and its root, in which every write is the handler's alone.

        It starts from the files that the template's import left.
        """
        home = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        fds: list[int] = []
        try:
            linux.call("unshare", linux.CLONE_NEWNS)
            with self._showing_host_paths():
                self._mount_tmpfs()
                for name, folder in WRITABLE.items():
                    if os.listdir(folder):
                        self._overlay(folder, name)
                    else:
                        linux.bind(f"{CODE}/{name}", folder)
            fds += (os.open(path, os.O_RDONLY) for path in ("/proc/self/ns/mnt", "/"))
            handler.send({"report": "done"}, fds)
        except OSError as error:
            handler.send({"report": "failed", "error": str(error)})
        finally:
            linux.call("setns", home, linux.CLONE_NEWNS)
            for fd in (home, *fds):
                os.close(fd)

    def _mount_tmpfs(self) -> None:
        """Mounts the cell's tmpfs over the folder of all actions' code, which hides the others'."""
        size = self._plan["size_bytes"]
        linux.mount("tmpfs", CODE, f"mode=700,size={size},nr_inodes={size // 4096}")
        for name in WRITABLE:
            os.mkdir(f"{CODE}/{name}")
            os.chmod(f"{CODE}/{name}", 0o755 if name == "action" else 0o1777)
        if self._plan["user"] is not None and self._plan["group"] is not None:
            os.chown(f"{CODE}/action", self._plan["user"], self._plan["group"])

    def _overlay(self, lower: str, name: str) -> None:
        os.mkdir(f"{CODE}/{name}.work")
        options = f"lowerdir={lower},upperdir={CODE}/{name},workdir={CODE}/{name}.work"
        # Only the machine's root may set the trusted attributes that an overlay uses by default,
        # and without them it cannot rename a folder.
        extra = ",userxattr" if self._plan["user"] is None else ",redirect_dir=on"
        linux.mount("overlay", WRITABLE[name], options + extra)

    @contextlib.contextmanager
    def _showing_host_paths(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            sources = {path: stack.enter_context(_opened(path)) for path in self._plan["beneath"]}
            umask = os.umask(0o022)
            stack.callback(os.umask, umask)
            yield
            for path, source in sources.items():
                enclosure.attach(source, path)
            enclosure.link(self._plan["links"])

    def _name_user(self) -> None:
        """Programs fail in odd ways when their user has no name."""
        user, group = self._plan["user"], self._plan["group"]
        files = {
            "passwd": f"root:x:0:0::/:/bin/sh\nfunction:x:{user}:{group}::/tmp:/bin/sh\n",
            "group": f"root:x:0:\nfunctions:x:{group}:\n",
        }
        for name, text in files.items():
            if os.path.isfile(f"/etc/{name}"):
                linux.write_file(f"{CODE}/{name}", text)
                os.chmod(f"{CODE}/{name}", 0o444)
                linux.bind(f"{CODE}/{name}", f"/etc/{name}")

    def _map_owner(self, path: str) -> None:
        """Lets the action's user read a folder as its owner does."""
        owner = os.stat(path)
        (has_unshared, unshared), (released, release) = os.pipe(), os.pipe()
        holder = os.fork()
        if holder == 0:
            with contextlib.suppress(OSError):
                linux.call("unshare", linux.CLONE_NEWUSER)
            os.close(unshared)
            os.close(release)
            os.read(released, 1)
            os._exit(0)
        try:
            os.close(unshared)
            os.read(has_unshared, 1)
            linux.write_file(f"/proc/{holder}/uid_map", f"{owner.st_uid} {self._plan['user']} 1")
            linux.write_file(f"/proc/{holder}/gid_map", f"{owner.st_gid} {self._plan['group']} 1")
            with open(f"/proc/{holder}/ns/user", "rb") as namespace:
                linux.map_owner(path, namespace.fileno())
        except OSError as error:
            raise OSError(f"only its owner can read {path} ({error})") from None
        finally:
            for fd in (has_unshared, released, release):
                os.close(fd)
            os.waitpid(holder, 0)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[str]:
    """A name for the path that still works once a mount has covered it."""
    fd = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)
