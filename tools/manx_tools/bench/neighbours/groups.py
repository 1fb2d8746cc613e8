"""The benchmark's own cgroups, on cgroup v2 or hybrid v1."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...cgroups import MOUNTS, below
from ...node import stop_with_parent

IS_V2 = (MOUNTS / "cgroup.subtree_control").exists()
REMOVAL_SECONDS = 60
# A few cores are enough, and on more the streamer's threads would not fit in memory.
CORES = sorted(os.sched_getaffinity(0))[:4]


def lack() -> str | None:
    """What this machine would need for the groups, if anything."""
    if os.geteuid() != 0:
        return "root"
    if IS_V2:
        enabled = (MOUNTS / "cgroup.subtree_control").read_text().split()
        return None if {"cpu", "memory"} <= {*enabled} else "the cpu and memory controllers"
    missing = [name for name in ("unified", "cpu", "memory") if not (MOUNTS / name).exists()]
    return f"the cgroup tree {MOUNTS / missing[0]}" if missing else None


def own_folder(tree: str) -> Path:
    """This process's group in one tree of a hybrid machine."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    path = next(path for _, names, path in rows if tree in (names or "unified").split(","))
    return MOUNTS / tree / path.lstrip("/")


@dataclass(frozen=True)
class Group:
    """One group, with a folder in each tree. On cgroup v2 the three are the same."""

    unified: Path
    cpu: Path
    memory: Path

    @classmethod
    def home(cls) -> Self:
        """On cgroup v2, a group with processes cannot give controllers to its children."""
        if IS_V2:
            return cls(MOUNTS, MOUNTS, MOUNTS)
        return cls(own_folder("unified"), own_folder("cpu"), own_folder("memory"))

    @property
    def folders(self) -> set[Path]:
        return {self.unified, self.cpu, self.memory}

    @property
    def rule(self) -> str:
        """Its path in a `cgroup` rule."""
        return str(self.unified.relative_to(MOUNTS if IS_V2 else MOUNTS / "unified"))

    @contextlib.contextmanager
    def child(self, name: str) -> Iterator["Group"]:
        """At the end, whatever is in it is killed."""
        if IS_V2 and self.unified != MOUNTS:
            (self.unified / "cgroup.subtree_control").write_text("+cpu +memory")
        child = Group(self.unified / name, self.cpu / name, self.memory / name)
        try:
            for folder in child.folders:
                folder.mkdir()
            yield child
        finally:
            child._remove()

    def kill(self) -> None:
        for group in below(self.unified):
            with contextlib.suppress(OSError):
                for pid in (group / "cgroup.procs").read_text().split():
                    os.kill(int(pid), signal.SIGKILL)

    def _remove(self) -> None:
        deadline = time.monotonic() + REMOVAL_SECONDS
        while left := [group for top in self.folders for group in below(top)]:
            if time.monotonic() > deadline:
                raise RuntimeError(f"cannot remove {left[0]}: its processes do not end")
            self.kill()
            for folder in reversed(left):
                with contextlib.suppress(OSError):
                    folder.rmdir()
            time.sleep(0.01)

    def add(self, pid: int) -> None:
        for folder in self.folders:
            (folder / "cgroup.procs").write_text(str(pid))
        os.sched_setaffinity(pid, CORES)

    def start(self, *command: object, **options: Any) -> "subprocess.Popen[bytes]":
        def enter() -> None:
            self.add(0)
            stop_with_parent()

        words = list(map(str, command))
        return subprocess.Popen(words, preexec_fn=enter, start_new_session=True, **options)

    def limit_memory(self, mib: int) -> None:
        limit = "memory.max" if IS_V2 else "memory.limit_in_bytes"
        (self.memory / limit).write_text(f"{mib}M")
        # A kernel without swap accounting lacks the first of these.
        no_swap = self.memory / ("memory.swap.max" if IS_V2 else "memory.swappiness")
        if no_swap.exists():
            no_swap.write_text("0")

    def apply_recipe(self, memory_mib: int) -> None:
        """CPUWeight=idle and MemoryHigh.

        cgroup v1 has no MemoryHigh, and its soft limit does nothing until the whole machine is
        short. Its hard limit stops a job at the same size.
        """
        (self.cpu / "cpu.idle").write_text("1")
        if IS_V2:
            (self.memory / "memory.high").write_text(f"{memory_mib}M")
        else:
            self.limit_memory(memory_mib)

    def memory_kills(self) -> int:
        words = (self.memory / ("memory.events" if IS_V2 else "memory.oom_control")).read_text()
        return int(dict(map(str.split, words.splitlines()))["oom_kill"])
