"""A two-socket server in plain files. Its packages obey their RAPL limits, and its BMC is late."""

import contextlib
import math
import os
import threading
import time

from manx_tools.clocks import with_clocks, write_tree
from support.boost import METER, draw
from support.power import RANGE_UJ, zone

TDP_WATTS, IDLE_WATTS, BUSY_WATTS = 270, 60, 230
MEMORY_WATTS, OTHER_WATTS = 15, 220
RESPONSE_SECONDS = 0.3
# ACPI's all-ones milliwatts, as older kernels show them.
UNKNOWN_WATTS = 0xFFFFFFFF / 1000
ZONES = "sys/class/powercap/intel-rapl"


class FakeServer:
    """It draws 710 W when busy and 370 W when idle, and has been busy for a long time."""

    def __init__(self, root, delay=0, interval=1, is_unknown=False):
        self.root, self.delay, self.interval = with_clocks(root), delay, interval
        self.is_unknown, self.wanted = is_unknown, [BUSY_WATTS, BUSY_WATTS]
        self.packages, self.draws = list(self.wanted), []
        self._joules, self._done = [0.0, 0.0], threading.Event()
        for socket in (0, 1):
            limit = {
                "name": "long_term",
                "power_limit_uw": TDP_WATTS * 10**6,
                "max_power_uw": TDP_WATTS * 10**6,
                "time_window_us": 9_994_240,
            }
            files = {f"constraint_0_{name}": value for name, value in limit.items()}
            zone(root, f":{socket}", f"package-{socket}", enabled=1, **files)
            zone(root, f":{socket}:0", "dram")
        meter = {"name": "power_meter", "power1_average_interval": interval * 1000}
        write_tree(root / METER, meter)
        self._first_watts, self._began = self.watts(), time.monotonic()
        self._show()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def stop(self):
        self._done.set()
        self._thread.join()

    def watts(self):
        return sum(self.packages) + 2 * MEMORY_WATTS + OTHER_WATTS

    def setting(self, socket, name):
        """A file is empty while it is being written."""
        path = self.root / f"{ZONES}:{socket}/constraint_0_{name}"
        while not (text := path.read_text()):
            pass
        return int(text)

    def limits(self):
        return [self.setting(socket, "power_limit_uw") / 1e6 for socket in (0, 1)]

    def since(self, began):
        """Each draw, after the seconds that had passed by then."""
        return [(then - began, watts) for then, watts in self.draws if then >= began]

    def _show(self):
        end = time.monotonic() - self.delay
        span = [watts for then, watts in self.draws if end - self.interval < then <= end]
        known = min(1, max(0, end - self._began) / self.interval) if span else 0
        mean = known * sum(span) / max(len(span), 1) + (1 - known) * self._first_watts
        draw(self.root, UNKNOWN_WATTS if self.is_unknown else round(mean))

    def _count(self, number, joules):
        """Writes in place, since replacing a file can wait for the disk."""
        with open(self.root / f"{ZONES}{number}/energy_uj", "r+b", 0) as counter:
            counter.write(b"%15d\n" % (round(joules * 1e6) % RANGE_UJ))

    def _run(self):
        # A real counter is never late, however busy the machine is.
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), -20)
        then = shown_at = self._began
        while not self._done.wait(0.005):
            now = time.monotonic()
            seconds, then = now - then, now
            for socket, limit in enumerate(self.limits()):
                goal = max(IDLE_WATTS, min(self.wanted[socket], limit))
                gap = self.packages[socket] - goal
                self.packages[socket] = goal + gap * math.exp(-seconds / RESPONSE_SECONDS)
                self._joules[socket] += self.packages[socket] * seconds
                self._count(f":{socket}", self._joules[socket])
                self._count(f":{socket}:0", (now - self._began) * MEMORY_WATTS)
            self.draws.append((now, self.watts()))
            if now >= shown_at + 1:
                shown_at = now
                self._show()
