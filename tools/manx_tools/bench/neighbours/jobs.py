"""The neighbours, and how far each has got."""

import contextlib
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ...node import ROOT
from ...processes import descendants
from .groups import CORES
from .primaries import PROGRAMS

HOG_MIB = 900
MIB = 1 << 20


@dataclass(frozen=True)
class Neighbour:
    """Its command runs in an empty folder, and never ends."""

    command: tuple[object, ...]
    resource: str
    """What `manx why` should name."""
    settling_seconds: int
    """How long it runs before the measurement begins."""
    other_resource: str | None = None
    """What a Primary may suffer on instead."""


def compile_loop() -> tuple[str, ...]:
    includes = (f"-I{ROOT / it}" for it in ("accel/include", "accel/src", "kmod/uapi"))
    sources = sorted(map(str, ROOT.glob("accel/src/message/*.c")))
    compilers = ("xargs", "-0", "-n1", f"-P{len(CORES) + 1}", "cc", "-c", "-O2", "-D_GNU_SOURCE")
    build = f"printf '%s\\0' {shlex.join(sources * 20)} | {shlex.join([*compilers, *includes])}"
    return ("sh", "-c", f"while {build}; do :; done")


# The file is larger than the benchmark's memory, so buffered writes reach the disk too.
FIO = ("fio", "--name=flood", "--rw=write", "--bs=1M", "--size=2G", "--time_based", "--runtime=1h")
NEIGHBOURS = {
    "spinner": Neighbour((PROGRAMS / "batch", "spin", len(CORES), *CORES), "cpu", 1),
    "compile": Neighbour(compile_loop(), "cpu", 1),
    "streamer": Neighbour((PROGRAMS / "batch", "stream", len(CORES), *CORES), "cpu", 1, "cache"),
    "hog": Neighbour((PROGRAMS / "hog", HOG_MIB, 3), "memory", 0),
    "flood": Neighbour((*FIO, "--direct=1", "--ioengine=libaio", "--iodepth=32"), "disk", 3),
    # Copying each block into the page cache keeps a core in the kernel.
    "buffered": Neighbour(FIO, "disk", 3, "cpu"),
}


@dataclass(frozen=True)
class Progress:
    """Running totals of a process and its descendants, and of the idle time on their cores."""

    seconds: float
    cpu_ticks: int
    idle_ticks: int
    written_bytes: int

    @classmethod
    def of(cls, pid: int) -> Self:
        cpu_ticks = written_bytes = 0
        for member in (pid, *descendants(pid)):
            with contextlib.suppress(OSError):
                # Its user and system time, and those of the children that it has reaped.
                times = Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()[11:15]
                cpu_ticks += sum(map(int, times))
                words = Path(f"/proc/{member}/io").read_text().split()
                written_bytes += int(words[words.index("write_bytes:") + 1])
        rows = {row[0]: row for row in map(str.split, Path("/proc/stat").read_text().splitlines())}
        # Idle, and idle while a task waits for a disk.
        idle_ticks = sum(int(ticks) for core in CORES for ticks in rows[f"cpu{core}"][4:6])
        return cls(time.monotonic(), cpu_ticks, idle_ticks, written_bytes)

    def idle_share_since(self, before: Self, agent_ticks: int) -> float:
        """Its part of the time that nothing else wanted, which includes what the agent took."""
        used = self.cpu_ticks - before.cpu_ticks
        return used / max(1, used + agent_ticks + self.idle_ticks - before.idle_ticks)

    def mib_per_second_since(self, before: Self) -> float:
        return (self.written_bytes - before.written_bytes) / MIB / (self.seconds - before.seconds)
