"""A temporary tree of cgroups, on cgroup v2 or hybrid v1."""

import contextlib
import errno
import os
import signal
import time
from pathlib import Path
from typing import Self

MOUNTS = Path("/sys/fs/cgroup")
EMPTYING_SECONDS = 10


def below(top: Path = MOUNTS) -> list[Path]:
    """A group and all under it, parents first. Unlike a glob, it skips those removed meanwhile."""
    return [Path(folder) for folder, _children, _files in os.walk(top)]


class Cgroups:
    """Leaving the `with` block kills every process in the groups, and removes them."""

    def __init__(self, name: str) -> None:
        is_unified = (MOUNTS / "cgroup.subtree_control").exists()
        trees = [MOUNTS] if is_unified else [MOUNTS / "unified", MOUNTS / "cpu"]
        self.name = name
        self.tops = [tree / name for tree in trees if tree.exists()]
        for top in self.tops:
            top.mkdir()
        if is_unified and "cpu" in (self.tops[0] / "cgroup.controllers").read_text().split():
            (self.tops[0] / "cgroup.subtree_control").write_text("+cpu")

    def make(self, group: str) -> list[Path]:
        """Returns the group's folder in each tree."""
        for top in self.tops:
            (top / group).mkdir(parents=True, exist_ok=True)
        return [top / group for top in self.tops]

    def move(self, pid: int, group: str) -> None:
        for folder in self.make(group):
            (folder / "cgroup.procs").write_text(str(pid))

    def launcher(self, group: str) -> list[str]:
        """What to put before a command, to run it in the group."""
        moves = "".join(f"echo $$ >'{folder}/cgroup.procs' && " for folder in self.make(group))
        return ["sh", "-c", f'{moves}exec "$@"', "sh"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for top in self.tops:
            for group in reversed(below(top)):
                _remove(group)


def _remove(group: Path) -> None:
    deadline = time.monotonic() + EMPTYING_SECONDS
    while True:
        for pid in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        try:
            group.rmdir()
            return
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)
