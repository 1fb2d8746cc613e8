"""resctrl's rules, as the kernel documents and enforces them. resctrl_mount.py serves this."""

import errno
import itertools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

PAGE = 4096


class RefusalError(OSError):
    """Its text is what info/last_cmd_status says."""


def refuse(reason, number=errno.EINVAL):
    raise RefusalError(number, reason)


def is_run(mask):
    return "01" not in f"{mask:b}"


def parse(lines):
    """Schemata as {resource: {domain: number}}."""
    parsed = {}
    for name, _, values in (line.strip().partition(":") for line in lines):
        for domain, _, value in (each.partition("=") for each in values.split(";")):
            parsed.setdefault(name, {})[int(domain)] = int(value, 16 if name[0] == "L" else 10)
    return parsed


def cpus_in(text):
    spans = [[int(end) for end in span.split("-")] for span in text.split(",") if span.strip()]
    return {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}


@dataclass
class Cache:
    domains: list[int]
    ways: int
    classes: int = 16
    least: int = 1
    shareable: int = 0
    is_sparse: bool = False

    @property
    def whole(self):
        return 2**self.ways - 1

    def info(self):
        masks = {"cbm_mask": f"{self.whole:x}", "shareable_bits": f"{self.shareable:x}"}
        rules = {"min_cbm_bits": self.least, "sparse_masks": int(self.is_sparse)}
        return masks | rules | {"num_closids": self.classes}

    def read(self, text):
        if not re.fullmatch(r"(0x)?[0-9a-fA-F]+", text):
            refuse(f"Non-hex character in the mask {text}")
        mask = int(text, 16)
        if mask > self.whole or (self.least and not mask):
            refuse("Mask out of range")
        if not is_run(mask) and not self.is_sparse:
            refuse(f"The mask {mask:x} has non-consecutive 1-bits")
        if mask.bit_count() < self.least:
            refuse(f"Need at least {self.least} bits in the mask")
        return mask

    def show(self, mask):
        return f"{mask:05x}"


@dataclass
class Bandwidth:
    domains: list[int]
    classes: int = 8
    least: int = 10
    granularity: int = 10
    # Under mba_MBps this is 2**32 - 1.
    whole: int = 100
    is_linear: bool = True

    def info(self):
        steps = {"min_bandwidth": self.least, "bandwidth_gran": self.granularity}
        return steps | {"num_closids": self.classes, "delay_linear": int(self.is_linear)}

    def read(self, text):
        if not text.isdigit():
            refuse(f"Non-decimal digit in MB value {text}")
        if self.whole == 2**32 - 1:
            return int(text)
        if not self.least <= int(text) <= self.whole:
            refuse(f"MB value {text} out of range [{self.least},{self.whole}]")
        return -(-int(text) // self.granularity) * self.granularity

    def show(self, limit):
        return f"{limit:5}"


@dataclass(eq=False)
class Group:
    schemata: dict
    inode: int = field(default_factory=itertools.count(100).__next__)
    cpus: set = field(default_factory=set)
    is_exclusive: bool = False
    monitors: dict = field(default_factory=dict)
    counters: dict = field(default_factory=dict)


def offspring(tid):
    """The processes that a thread has forked, and the threads of a process."""
    try:
        children = Path(f"/proc/{tid}/task/{tid}/children").read_text().split()
        threads = list(map(int, os.listdir(f"/proc/{tid}/task")))
    except OSError:
        return []
    return [*map(int, children), *(threads[1:] if threads[:1] == [tid] else [])]


class Resctrl:
    """The root group's name is empty."""

    def __init__(self, cpus=(0, 1), **resources):
        self.resources, self.status = resources, "ok"
        self.groups = {}
        self.groups[""] = self.root = Group(self._fresh_schemata(), cpus=set(cpus))
        # For each thread, its group and its monitoring group.
        self._members = {}
        # A test's hook, which gets a resource and a value, and returns what to store.
        self.alter = lambda _, value: value

    def _exclusive(self, name, domain, other_than=None):
        """Code and data are the same ways."""
        groups = [it for it in self.groups.values() if it.is_exclusive and it is not other_than]
        peers = [peer for peer in self.resources if peer[:2] == name[:2] in ("L2", "L3")]
        taken = 0
        for group, peer in itertools.product(groups, peers):
            taken |= group.schemata[peer][domain]
        return taken

    def _fresh_schemata(self):
        return {
            name: {at: resource.whole & ~self._exclusive(name, at) for at in resource.domains}
            for name, resource in self.resources.items()
        }

    def create(self, name):
        if len(self.groups) >= min(resource.classes for resource in self.resources.values()):
            refuse("Out of CLOSIDs", errno.ENOSPC)
        self.groups[name] = Group(self._fresh_schemata())
        return self.groups[name]

    def remove(self, name):
        group = self.groups.pop(name)
        self.root.cpus |= group.cpus
        for tid in self.threads(group):
            self._members[tid] = (self.root, None)

    def schemata_text(self, group):
        show = lambda name, at, value: f"{at}={self.resources[name].show(value)}"  # noqa: E731
        return "\n".join(
            f"{name:>6}:{';'.join(show(name, *pair) for pair in values.items())}"
            for name, values in group.schemata.items()
        )

    def write_schemata(self, group, text):
        if len(text) > PAGE:
            refuse("", errno.E2BIG)
        if not text.endswith("\n"):
            refuse("")
        staged = {}
        for line in text[:-1].split("\n"):
            name, colon, values = line.strip().partition(":")
            if not colon or not values:
                refuse(f"Missing '{name}' value" if colon else "Missing ':'")
            if name not in self.resources:
                refuse(f"Unknown or unsupported resource name '{name}'")
            for pair in values.removesuffix(";").split(";"):
                domain, equals, value = pair.partition("=")
                if not equals or not domain.isdigit():
                    refuse("Missing '=' or non-numeric domain")
                key = (name, int(domain))
                if key[1] not in self.resources[name].domains or key in staged:
                    refuse(f"Duplicate domain {domain}" if key in staged else "")
                staged[key] = self.alter(name, self.resources[name].read(value.strip()))
                if staged[key] & self._exclusive(*key, other_than=group):
                    refuse("Overlaps with exclusive group")
        for (name, domain), value in staged.items():
            group.schemata[name][domain] = value

    def write_cpus(self, group, text):
        cpus = cpus_in(text)
        if not cpus <= set().union(*(each.cpus for each in self.groups.values())):
            refuse("Can only assign online CPUs")
        if group is self.root and not cpus >= group.cpus:
            refuse("Can't drop CPUs from default group")
        self.root.cpus |= group.cpus
        for each in self.groups.values():
            each.cpus -= cpus
        group.cpus = cpus

    def _inherit(self, tids):
        """A new thread is where its parent is, and only `admit` moves a parent."""
        while tids:
            parent = tids.pop()
            born = [tid for tid in offspring(parent) if tid not in self._members]
            self._members |= dict.fromkeys(born, self._members[parent])
            tids += born

    def admit(self, group, tid, monitor=None):
        if not os.path.exists(f"/proc/{tid}"):
            refuse(f"No task {tid}", errno.ESRCH)
        self._inherit(list(self._members))
        present, _ = self._members.setdefault(tid, (self.root, None))
        self._inherit([tid])
        if monitor and present is not group:
            refuse("Can't move task to different control group")
        self._members[tid] = (group, monitor)

    def threads(self, group, monitor=None):
        self._members = {
            tid: place for tid, place in self._members.items() if os.path.exists(f"/proc/{tid}")
        }
        self._inherit(list(self._members))
        untouched = filter(str.isdigit, os.listdir("/proc") if group is self.root else [])
        places = dict.fromkeys(map(int, untouched), (self.root, None)) | self._members
        return {tid for tid, (it, own) in places.items() if it is group and monitor in (None, own)}

    def snapshot(self):
        """All that a program must leave as it found it."""
        return {
            name: (self.schemata_text(it), set(it.cpus), self.threads(it) if name else None)
            for name, it in self.groups.items()
        }
