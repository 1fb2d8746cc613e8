"""The real server and agent, on the kernel's own cpufreq and powercap over a fake driver."""

import json
import time

import pytest
from support import eventually

from manx_tools.node import MANX

POLICIES = "/sys/devices/system/cpu/cpufreq/policy*"
PACKAGE = "/sys/class/powercap/intel-rapl:0"
SLOWEST, FASTEST = 1_000_000, 3_000_000
CONFIG = """
sandbox.enabled = false
power = { frequency = true, limit_watts = 120 }
"""
SPIN = """
import time
def main(args):
    end = time.thread_time() + args.get("seconds", 0.02)
    while time.thread_time() < end:
        pass
    return {}
"""


class Machine:
    def __init__(self, host, prefix):
        self.host, self.prefix, self.pid = host, prefix, None

    def load(self, shape):
        """Leaves settings that are not the defaults, as an operator might."""
        self.host.run(f"insmod /manx_fake_power.ko shape={shape}")
        governor = {"table": "userspace", "passive": "schedutil", "active": "powersave"}[shape]
        self.host.run(
            f"for policy in {POLICIES}; do cd $policy; echo {governor} >scaling_governor\n"
            "echo 2400000 2>/dev/null >scaling_setspeed || echo 2400000 >scaling_max_freq; done"
        )
        self.top = FASTEST if shape == "table" else 2_400_000
        time.sleep(0.3)

    def settings(self):
        files = [
            f"{POLICIES}/scaling_{name}"
            for name in ("min_freq", "max_freq", "setspeed", "governor")
        ]
        files += [f"{PACKAGE}/enabled", f"{PACKAGE}/constraint_0_power_limit_uw"]
        return self.host.run(f"cat {' '.join(files)}").split()

    def speeds(self):
        return [int(khz) for khz in self.host.run(f"cat {POLICIES}/cpuinfo_cur_freq").split()]

    def serve(self):
        self.pid = self.host.start_daemon(
            f"exec {self.prefix} /tmp/node/manx serve --python /usr/bin/python3 "
            "--config /tmp/manx.toml --data-dir /tmp/node/data"
        )

    def signal(self, name):
        self.host.run(f"kill -{name} {self.pid}; while [ -e /proc/{self.pid} ]; do sleep 0.1; done")

    def manx(self, arguments):
        return self.host.run(f"MANX_DATA_DIR=/tmp/node/data manx {arguments}")

    def power(self):
        return json.loads(self.manx("power --json"))["machine"]

    def slow_down(self):
        self.manx("action invoke spin --result")
        eventually(lambda: set(self.speeds()) == {SLOWEST})

    def start(self, shape):
        self.load(shape)
        found = self.settings()
        self.serve()
        self.manx("action create spin /tmp/node/spin.py -a slo-ms 600000")
        self.slow_down()
        return found


@pytest.fixture
def machine(host, on_host_root):
    host.configure(CONFIG)
    host.run(f"mkdir -p /tmp/node; cp /host{MANX} /tmp/node")
    host.run(f"cat >/tmp/node/spin.py <<'END'{SPIN}END")
    machine = Machine(host, on_host_root)
    yield machine
    print(host.run("cat /tmp/server.log || true"))
    host.rig.guest.attempt(f"kill -9 {machine.pid}")
    eventually(lambda: host.rig.guest.attempt("pidof manx python3")[0] != 0, seconds=60)
    host.run("rmmod manx_fake_power; rm -r /tmp/node")


@pytest.mark.parametrize(
    "shape", ["active", *(pytest.param(it, marks=pytest.mark.full) for it in ("passive", "table"))]
)
def test_pools_move_energy_is_counted_and_everything_is_put_back(machine, shape):
    found = machine.start(shape)
    assert [(it["khz"], it["cores"]) for it in machine.power()["pools"]] == [(SLOWEST, "0-3")]

    def reading():
        """The guest's time before and after, and the package's joules."""
        metrics = "wget -qO- 127.0.0.1:3233/metrics | grep package-0"
        lines = machine.host.run(f"cat /proc/uptime; {metrics}; cat /proc/uptime").splitlines()
        before, counted, after = map(str.split, lines)
        return float(before[0]), float(after[0]), float(counted[1])

    first = reading()
    # Batch work leaves the cores slow, and an unknown function takes one whole core to the top.
    machine.host.rig.background("exec manx batch -- timeout 4 sh -c 'while :; do :; done'")
    for _ in range(6):
        time.sleep(0.5)
        assert set(machine.speeds()) == {SLOWEST}
    machine.manx("action invoke spin -p seconds 3")
    eventually(lambda: sorted(machine.speeds()) == [SLOWEST] * 2 + [machine.top] * 2)
    assert len(set(machine.speeds()[:2])) == 1
    eventually(lambda: set(machine.speeds()) == {SLOWEST}, seconds=120)

    # The counter wraps every 300 J.
    last = reading()
    joules = last[2] - first[2]
    assert 600 < 100 * (last[0] - first[1] - 0.2) < joules < 100 * (last[1] - first[0] + 0.2)
    report = machine.power()
    assert (report["tier"], report["zones"][0]["limit_watts"]) == ("hardware", 120)
    eventually(lambda: machine.power()["total"]["watts"] == pytest.approx(120, rel=0.05))

    machine.signal("KILL")
    assert set(machine.speeds()) == {SLOWEST}
    machine.serve()
    assert machine.settings()[:-2] == found[:-2]
    assert machine.power()["frequency"]["levels_khz"][-1] == machine.top
    machine.slow_down()
    machine.signal("TERM")
    assert machine.settings() == found


@pytest.mark.full
def test_a_frequency_that_the_hardware_ignores_is_noticed(machine):
    machine.start("active")
    machine.host.run(f"echo {FASTEST} >/sys/module/manx_fake_power/parameters/stuck_khz")
    # Only a busy core is checked, and an emulator may have the time to keep only one busy.
    machine.host.rig.background("exec taskset -c 0 sh -c 'while :; do :; done'")
    said = "core 0-1 was set to 1000 MHz and runs at 3000 MHz"
    eventually(lambda: said in machine.host.run("cat /tmp/server.log"), seconds=120)
    assert said in machine.manx("power")
    assert (machine.power()["frequency"] or {}).get("cores") != "0-3"
    limits = machine.host.run(f"cat {POLICIES}/scaling_max_freq").split()
    assert limits[:2] == [str(machine.top)] * 2


@pytest.mark.full
def test_a_server_with_a_count_of_cores_gets_whole_ones_whose_frequency_it_can_set(machine):
    machine.host.configure(CONFIG + "dispatch.cores = 2")
    machine.load("active")
    machine.serve()
    assert eventually(lambda: machine.power()["frequency"], seconds=60)["cores"] in ("0-1", "2-3")


def test_doctor_counts_only_on_counters_that_move(host):
    host.run("insmod /manx_fake_power.ko shape=active")
    try:
        for is_counting, tier in (("Y", "hardware"), ("N", "model")):
            host.run(f"echo {is_counting} >/sys/module/manx_fake_power/parameters/is_counting")
            diagnosis = json.loads(host.run("manx doctor --json"))
            assert [diagnosis[it]["tier"] for it in ("energy", "frequency")] == [tier, "hardware"]
    finally:
        host.run("rmmod manx_fake_power")
