"""What /proc says of a tree of processes."""

import contextlib
import os
from pathlib import Path


def descendants(pid: int) -> list[int]:
    found: list[int] = []
    # Any of them may end while it is being read.
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return [member for child in found for member in (child, *descendants(child))]


def pss_mib(pid: int) -> float:
    """The memory of a process and its descendants, with each shared page counted once."""
    total_kib = 0
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{member}/smaps_rollup").read_text().splitlines()
            total_kib += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total_kib / 1024


def cpu_seconds(pid: int) -> float:
    """The time that a process and its descendants have run, counting their main threads."""
    total_ns = 0
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(OSError):
            total_ns += int(Path(f"/proc/{member}/schedstat").read_text().split()[0])
    return total_ns / 1e9
