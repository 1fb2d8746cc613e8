"""Drives kmod/tests/rig*.c, which runs tiny KVM machines in a guest and controls the modules."""

import json
from dataclasses import dataclass
from typing import Any

from .machine import Guest

OPEN, LEND, KEEP = range(3)
EXCLUSIVE_SIBLINGS, FLUSH_L1D, BRANCH_BARRIER = 1, 2, 4
SPINNER, SERVER, TICKER = range(3)
TRACING = "/sys/kernel/tracing"


@dataclass(frozen=True)
class Thread:
    state: str
    start_ticks: int
    cpu: int
    policy: int
    cpus: str


class RigClient:
    def __init__(self, guest: Guest) -> None:
        self.guest = guest

    def ask(self, *words: object) -> Any:
        """Returns the rig's answer. A negative number is an errno."""
        self.guest.rig.send(" ".join(map(str, words)))
        return json.loads(self.guest.rig.receive())

    def require(self, *words: object, answer: int = 0) -> None:
        if (given := self.ask(*words)) != answer:
            raise RuntimeError(f"the rig's `{words[0]}` gave {given}, and not {answer}")

    def thread(self, tid: int) -> Thread:
        files = self.guest.run(f"cat /proc/{tid}/task/{tid}/stat /proc/{tid}/status")
        stat, status = files.split("\n", 1)
        fields = stat.rpartition(")")[2].split()
        return Thread(
            state=fields[0],
            start_ticks=int(fields[19]),
            cpu=int(fields[36]),
            policy=int(fields[38]),
            cpus=status.split("Cpus_allowed_list:")[1].split()[0],
        )

    def set_policy(
        self, *cpus: int, mode: int = LEND, flags: int = 0, threshold_us: int = 0
    ) -> None:
        """Every other core becomes open."""
        words = (word for cpu in cpus for word in (cpu, mode, flags, threshold_us))
        self.require("policies", len(cpus), *words)

    def set_harvest(self, *tids: int) -> None:
        words = (word for tid in tids for word in (tid, self.thread(tid).start_ticks))
        self.require("harvest", len(tids), *words, answer=len(tids))
