"""The agent puts back what the operator asked for, where the kernel's files show something else."""

import json
import time

import pytest
from support import eventually

POLICIES = "/sys/devices/system/cpu/cpufreq"
PACKAGE = "/sys/class/powercap/intel-rapl:0"
PARAMETERS = "/sys/module/manx_fake_power/parameters"
SLOWEST, LOW, HIGH, FASTEST = 1_000_000, 1_700_000, 2_400_000, 3_000_000
BOOSTING = "boost = { sustained_mhz = 1000, share_watts = 400, margin_watts = 260 }\n"
# The long-term and short-term limits are enabled, and neither is clamped.
UNCLAMPED = 0b0101

full = pytest.mark.full


class Machine:
    def __init__(self, host):
        self.host = host

    def load(self, shape="active", parameters=""):
        self.host.run(f"insmod /manx_fake_power.ko shape={shape} {parameters}")

    def write(self, policies, **files):
        """Writes `scaling_NAME`, and gives the kernel time to apply it."""
        writes = "; ".join(f"echo {value} >scaling_{name}" for name, value in files.items())
        self.host.run(f"for it in {POLICIES}/policy{policies}; do cd $it; {writes}; done")
        time.sleep(0.3)

    def set_firmware(self, least=0, most=0):
        self.host.run(
            f"cd {PARAMETERS}; echo {least} >firmware_min_khz; echo {most} >firmware_max_khz"
        )
        time.sleep(0.3)

    def read(self, name):
        return [int(it) for it in self.host.run(f"cat {POLICIES}/policy*/{name}").split()]

    def limits(self):
        return list(zip(self.read("scaling_min_freq"), self.read("scaling_max_freq"), strict=True))

    def rapl(self):
        files = f"{PARAMETERS}/limit_bits {PACKAGE}/*_limit_uw {PACKAGE}/*_window_us"
        return [int(it) for it in self.host.run(f"cat {files}").split()]

    def end(self, signal):
        self.host.stop_agent(signal)
        if signal == "KILL":
            self.host.run("manx restore")

    def notes(self):
        return "\n".join(self.host.status()["notes"])


@pytest.fixture
def machine(host):
    yield Machine(host)
    print(host.run("cat /tmp/agent.log"))
    host.run("killall -9 manx || true; sleep 0.3; rmmod manx_fake_power")


@pytest.mark.parametrize(
    ("shape", "signal"),
    [
        ("active", "KILL"),
        pytest.param("passive", "TERM", marks=full),
        pytest.param("table", "KILL", marks=full),
    ],
)
def test_passing_limits_and_clamp_bits_are_not_left_behind(machine, shape, signal):
    machine.load(shape, f"limit_bits={UNCLAMPED}")
    # The operator has capped one core, and pinned another at the top.
    machine.write(0, max_freq=LOW)
    machine.write(3, min_freq=FASTEST)
    found = machine.limits(), machine.rapl()
    machine.set_firmware(LOW, HIGH)
    machine.host.start_agent(BOOSTING)
    machine.host.run("manx boost capping")
    eventually(lambda: machine.rapl()[1] < 150e6)
    assert machine.read("scaling_max_freq") == [LOW, LOW, LOW, HIGH]
    notes = machine.notes()
    machine.end(signal)
    machine.set_firmware()
    assert (machine.limits(), machine.rapl()) == found
    assert "core 1-3 is capped by the firmware" in notes


@full
def test_a_speed_that_a_cap_has_dragged_down_is_not_left_behind(machine):
    machine.load("table")
    machine.write("*", governor="userspace", setspeed=FASTEST)
    machine.set_firmware(most=LOW)
    machine.host.start_agent(BOOSTING)
    eventually(lambda: machine.read("cpuinfo_cur_freq") == [SLOWEST] * 4)
    machine.end("TERM")
    machine.set_firmware()
    assert machine.read("cpuinfo_cur_freq") == [FASTEST] * 4


@full
def test_an_operators_limit_that_a_later_cap_hides_is_remembered(machine):
    machine.load()
    machine.write("*", max_freq=HIGH)
    machine.host.start_agent(BOOSTING)
    machine.host.reload("")
    machine.set_firmware(most=LOW)
    machine.host.reload(BOOSTING)
    eventually(lambda: machine.read("scaling_max_freq") == [SLOWEST] * 4)
    machine.end("TERM")
    machine.set_firmware()
    assert machine.limits() == [(SLOWEST, HIGH)] * 4


@full
def test_boosts_reach_the_top_again_once_a_cap_is_lifted(machine):
    def top():
        return json.loads(machine.host.run("manx boost --json"))["max_khz"]

    machine.load(parameters=f"firmware_max_khz={LOW}")
    machine.host.start_agent(BOOSTING)
    assert top() == LOW
    machine.set_firmware()
    eventually(lambda: top() == FASTEST, seconds=60)
    assert machine.read("scaling_max_freq") == [SLOWEST] * 4
    assert "capped" not in machine.notes()


@full
def test_a_core_that_was_offline_at_the_end_is_restored_later(machine):
    online = "/sys/devices/system/cpu/cpu3/online"
    machine.load()
    found = machine.limits()
    machine.host.start_agent(BOOSTING)
    try:
        machine.host.run(f"echo 0 >{online}")
        # Linux 5.10 gives the second of these.
        refusals = "-e 'Device or resource busy' -e 'Invalid argument'"
        eventually(lambda: machine.host.run(f"grep {refusals} /tmp/agent.log || true"))
        others = f"cat {POLICIES}/policy[012]/scaling_max_freq"
        eventually(lambda: machine.host.run(others).split() == [str(SLOWEST)] * 3)
        machine.host.stop_agent()
    finally:
        machine.host.run(f"echo 1 >{online}")
    machine.host.run("manx restore")
    assert machine.limits() == found


@full
def test_a_locked_limit_is_reported_once(machine):
    machine.load(parameters=f"limit_bits={UNCLAMPED} is_locked=1")
    machine.host.start_agent(BOOSTING)
    machine.host.run("manx boost capping")
    eventually(lambda: "the BIOS may have locked it" in machine.notes())
    time.sleep(2)
    machine.host.stop_agent()
    assert machine.host.run("cat /tmp/agent.log").count("cannot set the power limit") == 1
    assert "power-journal" not in machine.host.run("ls /var/lib/manx")
