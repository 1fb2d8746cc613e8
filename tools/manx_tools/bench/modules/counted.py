"""A guest whose clock counts instructions, so that its timings do not depend on the host."""

import contextlib
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...guest.kernels import Kernel
from ...guest.machine import Guest, Shape
from ...guest.rig import EXCLUSIVE_SIBLINGS, RigClient

TREE = "/sys/fs/cgroup"


class CountedGuest(RigClient):
    """Also drives kmod/tests/load.c."""

    def __init__(self, guest: Guest) -> None:
        super().__init__(guest)
        self.run = guest.run
        # Sleeping costs the host nothing, and lets the work left over from booting finish.
        self.run(f"mount -t cgroup2 none {TREE}; insmod /manx_lend.ko; sleep 20")

    def group(self, path: str) -> str:
        """Makes a cgroup that has the CPU controller, and returns its folder."""
        folder = TREE
        for name in path.split("/"):
            self.run(f"echo +cpu >{folder}/cgroup.subtree_control; mkdir -p {folder}/{name}")
            folder += f"/{name}"
        return folder

    def load(self, words: str, group: str) -> str:
        script = f"echo $$ >{group}/cgroup.procs; exec load {words}"
        return self.run(f"sh -c {shlex.quote(script)}")

    def threads(self, pid: int) -> list[int]:
        return list(map(int, self.run(f"ls /proc/{pid}/task").split()))

    def start(self, script: str) -> int:
        """Starts a script as the leader of a process group."""
        return int(self.run(f"setsid sh -c {shlex.quote(script)} >/dev/null 2>&1 & echo $!"))

    def kill(self, pid: int) -> None:
        self.run(f"kill -9 -{pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done")

    @contextlib.contextmanager
    def lending(self, harvest: list[int]) -> Iterator[None]:
        """Lends the first CPU to these threads, with the agent's default flags."""
        self.require("open")
        self.set_harvest(*harvest)
        self.set_policy(0, flags=EXCLUSIVE_SIBLINGS)
        yield
        self.require("close")


@contextlib.contextmanager
def boot(kernel: Kernel, cpus: int = 1) -> Iterator[CountedGuest]:
    shape = Shape(cores=cpus, threads=1, counts_instructions=True)
    with tempfile.TemporaryDirectory() as folder, Guest(kernel, Path(folder), shape=shape) as guest:
        yield CountedGuest(guest)
