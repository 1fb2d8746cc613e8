"""What a hold does to KVM's vCPUs. These are shares of the emulator's own time.

A guest that counts instructions hangs when two of its CPUs spin, so this one does not count them.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ...guest.rig import KEEP, SERVER, SPINNER, TICKER, RigClient

CORE, ROUNDS, SAMPLES = 2, 5, 20
POLLING = "/sys/module/kvm/parameters/halt_poll_ns"


@dataclass(frozen=True)
class Pair:
    """The rig's slots for two machines on one core, and the Harvest one's vCPU thread."""

    primary: int
    harvest: int
    harvest_tid: int


@contextlib.contextmanager
def _sharing(rig: RigClient, primary_kind: int, has_module: bool) -> Iterator[Pair]:
    harvest, _, tid = rig.ask("start", SPINNER, 0, 1 << CORE)
    primary, _, _ = rig.ask("start", primary_kind, 0, 1 << CORE)
    rig.guest.run(f"chrt -i -p 0 {tid}")
    if has_module:
        rig.require("open")
        rig.set_harvest(tid)
        rig.set_policy(CORE)
    yield Pair(primary, harvest, tid)
    rig.ask("quit")


def _share_percent(rig: RigClient, tid: int) -> float:
    """A thread's share of the next half second."""
    both = f"cut -d' ' -f1 /proc/{tid}/schedstat /proc/uptime"
    ran_ns, began, ran_more_ns, ended = map(
        float, rig.guest.run(f"{both}; sleep 0.5; {both}").split()
    )
    return 100 * (ran_more_ns - ran_ns) / 1e9 / (ended - began)


def harvested_beside_polling(rig: RigClient, has_module: bool) -> list[float]:
    """Harvest's percentage of a core after each burst of a vCPU that may poll in its halts."""
    rig.guest.run(f"for limit in {POLLING} {POLLING}_grow_start; do echo 1000000000 >$limit; done")
    shares = []
    with _sharing(rig, TICKER, has_module) as pair:
        for _ in range(ROUNDS):
            rig.require("busy", pair.primary, 1, answer=1)
            time.sleep(0.5)
            rig.require("busy", pair.primary, 0, answer=1)
            shares.append(_share_percent(rig, pair.harvest_tid))
    rig.guest.run(f"echo 0 >{POLLING}")
    return shares


def stops_unmarked(rig: RigClient, has_module: bool) -> float:
    """The percentage of a Harvest vCPU's stopped time in which it is not marked preempted.

    A guest's other vCPUs spin on its locks for that long. With the module, the core is kept, so
    that the stop is a hold. Without it, a busy Primary preempts the vCPU.
    """
    unmarked = []
    with _sharing(rig, SERVER, has_module) as pair:
        for _ in range(ROUNDS):
            if has_module:
                rig.set_policy(CORE, mode=KEEP)
            else:
                rig.require("busy", pair.primary, 1, answer=1)
            time.sleep(0.1)
            seen = [rig.ask("show", pair.harvest) for _ in range(SAMPLES + 2)]
            unmarked += [
                not now["is_preempted"]
                for before, now, after in zip(seen, seen[1:], seen[2:], strict=False)
                if before["progress"] == after["progress"]
            ]
            if has_module:
                rig.set_policy(CORE)
            else:
                rig.require("busy", pair.primary, 0, answer=1)
            time.sleep(0.1)
    return 100 * sum(unmarked) / len(unmarked)
