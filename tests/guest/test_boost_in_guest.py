"""The agent's boosts, on the kernel's own cpufreq and powercap over a fake driver."""

import json

import pytest
from support import eventually

POLICY = "/sys/devices/system/cpu/cpufreq/policy2"
LIMIT = "/sys/class/powercap/intel-rapl:0/constraint_0_power_limit_uw"
SUSTAINED, TOP = 2_000_000, 3_000_000
# The budget is 12 seconds a week, and the server draws 120 W by RAPL.
CONFIG = """
primary = [{ cgroup = "web", cpus = "2" }]
scale_out.webhook = "http://127.0.0.1:8099/"
[boost]
sustained_mhz = 2000
share_watts = 400
margin_watts = 255
lifetime_percent = 0.002
request = [{ workload = "web", metric = "utilisation", start = 30, stop = 10 }]
"""
WEBHOOK = r"""
ip link set lo up
while :; do
    (sleep 1; printf 'HTTP/1.1 204 OK\r\n\r\n') | nc -l -p 8099 >>/tmp/notices; echo >>/tmp/notices
done"""


@pytest.mark.parametrize(
    "shape", ["active", *(pytest.param(it, marks=pytest.mark.full) for it in ("passive", "table"))]
)
def test_a_spike_is_boosted_until_the_budget_is_spent(host, shape):
    def read(name):
        return int(host.run(f"cat {POLICY}/{name}"))

    def settings():
        return host.run(f"cat {POLICY}/scaling_min_freq {POLICY}/scaling_max_freq {LIMIT}")

    def notices():
        lines = host.run("cat /tmp/notices").splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    host.run(
        f"insmod /manx_fake_power.ko shape={shape}; : >/tmp/notices; rm -f /var/lib/manx/boost-*"
    )
    try:
        found, group = settings(), host.group("web")
        listener = host.rig.background(WEBHOOK)
        host.start_agent(CONFIG)
        # A table may lack the sustained frequency itself.
        eventually(lambda: max(read("scaling_max_freq"), read("cpuinfo_cur_freq")) <= SUSTAINED)

        spike = host.spin_in(group)
        eventually(lambda: read("cpuinfo_cur_freq") == TOP)
        eventually(lambda: int(host.run(f"cat {LIMIT}")) <= 140e6)
        eventually(lambda: read("cpuinfo_cur_freq") <= SUSTAINED, seconds=60)
        (refusal, *_) = json.loads(host.run("manx boost --json"))["refusals"]
        assert (refusal["workload"], refusal["reason"]) == ("web", "lifetime")
        assert ("web", "lifetime") in [(it["workload"], it["reason"]) for it in eventually(notices)]

        host.run(f"kill -9 {spike} {listener}")
        host.stop_agent()
        assert settings() == found
    finally:
        host.run("killall -9 nc manx || true; sleep 0.3; rmmod manx_fake_power")
