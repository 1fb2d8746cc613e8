"""The rig's machines, for tests. The guest's CPUs 0 and 1 share a core, as do 2 and 3."""

import time
from dataclasses import dataclass
from types import SimpleNamespace

from manx_tools.guest.rig import SERVER, SPINNER, TICKER, TRACING, RigClient
from support import eventually

IDLE, PRIMARY, HARVEST, KERNEL = range(4)


@dataclass
class Vm:
    rig: "Rig"
    slot: int
    pid: int
    tid: int

    @property
    def counters(self):
        return SimpleNamespace(**self.rig.ask("show", self.slot))

    def progress_in(self, seconds):
        before = self.counters.progress
        time.sleep(seconds)
        return (self.counters.progress - before) % 2**32

    def wait_for_progress(self):
        eventually(lambda: self.progress_in(0.05))

    def set_busy(self, is_busy=True):
        assert self.rig.ask("busy", self.slot, int(is_busy)) == 1, "a wake was lost"

    def signal(self, number, pause=False):
        assert self.rig.ask("signal", self.slot, int(number), int(pause)) == 0

    def has_ended(self):
        return self.rig.ask("reap", self.slot) == self.pid

    @property
    def thread(self):
        return self.rig.thread(self.tid)

    def wait_until_held(self):
        # A hold sleeps in TASK_IDLE, which nothing else in these machines does.
        # An idle-class thread must first be picked again, which beside a busy Primary takes long.
        eventually(lambda: self.thread.state == "I", seconds=120)


class Rig(RigClient):
    def __init__(self, guest):
        super().__init__(guest)
        self._background = []

    def _start(self, kind, rival, cpus, cgroup):
        mask = sum(1 << cpu for cpu in cpus)
        return Vm(self, *self.ask("start", kind, rival, mask, cgroup))

    def spinner(self, *cpus, cgroup="", is_idle_class=False):
        vm = self._start(SPINNER, 0, cpus, cgroup)
        if is_idle_class:
            self.guest.run(f"chrt -i -p 0 {vm.tid}")
        return vm

    def server(self, *cpus, rival=None, cgroup=""):
        return self._start(SERVER, rival.slot if rival else 0, cpus, cgroup)

    def ticker(self, *cpus):
        """A machine that halts for 10 ms at a time, and is woken by its own timer."""
        return self._start(TICKER, 0, cpus, "")

    def background(self, script):
        """Starts a shell in its own process group, and returns its id."""
        self.guest.run(f"cat >/tmp/job{len(self._background)} <<'END'\n{script}\nEND")
        started = f"setsid sh /tmp/job{len(self._background)} >/dev/null 2>&1 & echo $!"
        self._background.append(int(self.guest.run(started)))
        return self._background[-1]

    def cycles(self, server, spinner, count):
        """Returns the shortest time from a request to the spinner's next progress, in seconds."""
        result = self.ask("cycles", server.slot, spinner.slot, count)
        assert result["done"] == count, "a wake or a loan was lost"
        return result["shortest_ns"] / 1e9

    def stats(self, cpu):
        return SimpleNamespace(**self.ask("stats", cpu))

    def trace(self, *events):
        """Starts recording only these events, and returns a function that stops and reads."""
        self.guest.run(f"echo >{TRACING}/trace; echo {' '.join(events)} >{TRACING}/set_event")
        return lambda: self.guest.run(f"echo >{TRACING}/set_event; cat {TRACING}/trace")

    def clean_up(self):
        while self._background:
            self.guest.attempt(f"kill -9 -{self._background.pop()}")
        self.ask("quit")
        self.guest.run(
            f"echo >{TRACING}/set_event; cd /sys/devices/system/cpu\n"
            "for cpu in cpu[1-3]; do echo 1 >$cpu/online; done"
        )


def bucket_start_ns(bucket):
    return 256 * (bucket if bucket < 4 else (4 + bucket % 4) << (bucket // 4 - 1))
