"""How long a Primary waits for its core, beside each kind of Harvest work in each layout."""

import bisect
import contextlib
import json
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...guest.rig import SPINNER, TRACING
from .counted import TREE, CountedGuest

BURSTS, REQUESTS, WORKER_WAKES = 25, 200, 200
KINDS = ("spin", "long-calls", "kernel-worker", "vcpu")
MAX_WORKER_WAIT_US = 100


@dataclass(frozen=True)
class Layout:
    primary: str
    harvest: str
    """The agent makes this group idle, unless the Primary is in it too."""
    weights: dict[str, int] = field(default_factory=dict)
    is_lent: bool = True


LAYOUTS = {
    "top-level": Layout("machine.slice/vm", "harvest.slice"),
    "siblings": Layout("machine.slice/vm", "machine.slice/job"),
    "one group": Layout("machine.slice/vm", "machine.slice/vm"),
    # The kubelet's weights, for a Guaranteed pod of one CPU.
    "pods": Layout(
        "kubepods/web", "kubepods/besteffort/job", {"kubepods/web": 39, "kubepods/besteffort": 1}
    ),
    "nested": Layout("machine.slice/vm", "system.slice/job", is_lent=False),
}


@dataclass(frozen=True)
class Waits:
    share_percent: float
    """What a Primary with bursts of 20 ms loses of its runnable time, interrupts included."""
    reclaim_median_us: float
    reclaim_p99_us: float
    worker_us: float
    """The mean time from an interrupt until the Primary's vhost worker runs."""

    def meets_targets(self, kind: str) -> bool:
        max_percent = 10 if kind == "long-calls" else 2
        return self.share_percent <= max_percent and self.worker_us <= MAX_WORKER_WAIT_US


def _worker_wait_us(guest: CountedGuest, group: str) -> float:
    """From a trace, since the kernel's statistics leave out a wait that ends in preemption."""
    guest.run(
        f"cd {TRACING}; echo mono >trace_clock; echo 0 >options/record-cmd\n"
        """echo 'next_comm ~ "vhost-*"' >events/sched/sched_switch/filter\n"""
        "echo sched_switch >set_event"
    )
    due_ns = json.loads(guest.load(f"vhost-wakes {WORKER_WAKES}", group))
    trace = guest.run(f"cd {TRACING}; echo >set_event; cat trace; echo >trace")
    ran_us = [1e6 * float(time) for time in re.findall(r" (\d+\.\d+): sched_switch:", trace)]
    due_us = (time_ns / 1000 for time_ns in due_ns)
    return statistics.fmean(ran_us[bisect.bisect(ran_us, due)] - due for due in due_us)


def measure(guest: CountedGuest, layout: Layout) -> Waits:
    group = guest.group(layout.primary)
    share_percent = float(guest.load(f"bursts {BURSTS}", group))
    late_ns = json.loads(guest.load(f"requests {REQUESTS}", group))
    return Waits(
        share_percent=share_percent,
        reclaim_median_us=statistics.median(late_ns) / 1000,
        reclaim_p99_us=statistics.quantiles(late_ns, n=100, method="inclusive")[-1] / 1000,
        worker_us=_worker_wait_us(guest, group),
    )


@contextlib.contextmanager
def harvesting(guest: CountedGuest, layout: Layout, kind: str) -> Iterator[list[int]]:
    """Runs Harvest work as the software tier would, and yields its threads."""
    guest.group(layout.primary)
    group = guest.group(layout.harvest)
    for path, weight in layout.weights.items():
        guest.run(f"echo {weight} >{TREE}/{path}/cpu.weight")
    if layout.harvest != layout.primary:
        guest.run(f"cd {group}; [ -e cpu.idle ] && echo 1 >cpu.idle || echo 1 >cpu.weight")
    if kind == "vcpu":
        _, pid, _ = guest.ask("start", SPINNER, 0, 0, group)
    else:
        pid = guest.start(f"echo $$ >{group}/cgroup.procs; exec load {kind}")
    guest.run(f"sleep 0.02; /bin/chrt --all-tasks --idle --pid 0 {pid}")
    yield guest.threads(pid)
    if kind == "vcpu":
        guest.ask("quit")
    else:
        guest.kill(pid)
