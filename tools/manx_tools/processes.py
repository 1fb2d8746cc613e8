"""What /proc says of a tree of processes."""

import contextlib
import os
import time
from collections import defaultdict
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


def cpu_seconds_by_thread(pid: int) -> dict[str, float]:
    """The time that each of a process's threads has run, by name, and that of its descendants.

    A descendant that has ended counts, if it has been waited for.
    """
    used: dict[str, float] = defaultdict(float)
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            name = (thread / "comm").read_text().strip()
            used[name] += int((thread / "schedstat").read_text().split()[0]) / 1e9
    for member in descendants(pid):
        with contextlib.suppress(OSError):
            ended_ticks = Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()[13:15]
            used["its processes"] += sum(map(int, ended_ticks)) / os.sysconf("SC_CLK_TCK")
            # This is the id that clock_getcpuclockid gives.
            used["its processes"] += time.clock_gettime((~member << 3) | 2)
    return used
