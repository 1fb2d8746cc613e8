"""A guest whose clock counts instructions, so that its timings do not depend on the host."""

import contextlib
import json
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...guest.kernels import Kernel
from ...guest.machine import Guest, Shape

TREE = "/sys/fs/cgroup"
LEND, KEEP = 1, 2
EXCLUSIVE_SIBLINGS = 1


class CountedGuest:
    """Drives kmod/tests/rig.c, which controls the modules, and kmod/tests/load.c."""

    def __init__(self, guest: Guest) -> None:
        self.run, self._rig = guest.run, guest.rig
        # Sleeping costs the host nothing, and lets the work left over from booting finish.
        self.run(f"mount -t cgroup2 none {TREE}; insmod /manx_lend.ko; sleep 20")

    def ask(self, *words: object) -> Any:
        self._rig.send(" ".join(map(str, words)))
        answer = json.loads(self._rig.receive())
        if isinstance(answer, int) and answer < 0:
            raise OSError(-answer, f"the rig's `{words[0]}` failed")
        return answer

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

    def identify(self, tid: int) -> tuple[int, int]:
        """A thread's id and start time, as the modules take them."""
        return tid, int(self.run(f"cat /proc/{tid}/stat").rpartition(")")[2].split()[19])

    def threads(self, pid: int) -> list[int]:
        return list(map(int, self.run(f"ls /proc/{pid}/task").split()))

    def start(self, script: str) -> int:
        """Starts a script as the leader of a process group."""
        return int(self.run(f"setsid sh -c {shlex.quote(script)} >/dev/null 2>&1 & echo $!"))

    def kill(self, pid: int) -> None:
        self.run(f"kill -9 -{pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done")

    def set_harvest(self, tids: list[int]) -> None:
        self.ask("harvest", len(tids), *(word for tid in tids for word in self.identify(tid)))

    def set_policy(self, cpus: range, mode: int) -> None:
        """The flags are the agent's defaults."""
        words = (word for cpu in cpus for word in (cpu, mode, EXCLUSIVE_SIBLINGS, 0))
        self.ask("policies", len(cpus), *words)

    @contextlib.contextmanager
    def lending(self, harvest: list[int]) -> Iterator[None]:
        """Lends the first CPU to these threads."""
        self.ask("open")
        self.set_harvest(harvest)
        self.set_policy(range(1), LEND)
        yield
        self.ask("close")


@contextlib.contextmanager
def boot(kernel: Kernel, cpus: int = 1) -> Iterator[CountedGuest]:
    shape = Shape(cores=cpus, threads=1, counts_instructions=True)
    with tempfile.TemporaryDirectory() as folder, Guest(kernel, Path(folder), shape=shape) as guest:
        yield CountedGuest(guest)
