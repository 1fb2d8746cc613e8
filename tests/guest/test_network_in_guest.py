"""The guard on cgroup v2, with a link of 2 Mb/s to another network namespace."""

import json
import re

import pytest
from support import eventually

from manx_tools.node import ROOT

RULES = """
    guard.max_delay_us = 1000000
    primary = [{ cgroup = "web", name = "web" }]
"""
NEAR, FAR = "10.77.0.1", "10.77.0.2"
TRAFFIC = ROOT / "build/bench/traffic"


@pytest.fixture
def link(host, on_host_root):
    """The far end discards what comes to one port, and echoes what comes to another."""
    far = host.rig.background("exec unshare -n sleep 3600")
    eventually(lambda: host.read(f"/proc/{far}/comm") == ["sleep"])
    there = f"nsenter -t {far} -n"
    host.run(f"""
        {on_host_root} ip link add near type veth peer name far netns {far}
        ip address add {NEAR}/24 dev near; ip link set near up
        {there} ip address add {FAR}/24 dev far; {there} ip link set far up
        {on_host_root} tc qdisc add dev near root tbf rate 2mbit burst 4k latency 400ms""")
    host.rig.background(f"exec {there} {on_host_root} {TRAFFIC} receive {FAR}")
    host.rig.background(f"exec {there} nc -l -p 7 -e cat")
    eventually(lambda: host.run(f"{there} netstat -ltn").count("LISTEN") == 2, seconds=60)
    yield
    host.run("ip link delete near")
    host.rig.clean_up()
    eventually(lambda: host.rig.guest.attempt("pidof manx")[0] != 0, seconds=60)
    host.run("manx restore; rm -f /var/lib/manx/episodes.json")


def round_trip_ms(host):
    """The mean of five, or a second if none came back."""
    said = host.rig.guest.attempt(f"ping -q -c 5 -i 0.2 {FAR}")[1]
    return float(mean[1]) if (mean := re.search(r"= [\d.]+/([\d.]+)/", said)) else 1000


def cap(host):
    return host.workloads().get("upload", {}).get("restraint", {}).get("network_cap")


def test_on_v2_an_upload_is_capped_until_the_agent_dies(host, on_host_root, link):
    web = host.group("web")
    talk = f"while sleep 0.05; do echo; done | nc {FAR} 7"
    host.rig.background(f"echo 0 >{web}/cgroup.procs; {talk}")
    upload = f"{on_host_root} {TRAFFIC} send {FAR} cubic 8"
    host.rig.background(f"exec manx batch --name upload -- {upload}")
    eventually(lambda: round_trip_ms(host) > 100, seconds=60)

    host.start_agent(RULES)
    eventually(lambda: cap(host) and round_trip_ms(host) < 30, seconds=90)
    episodes = json.loads(host.run("manx why --json"))
    assert {it["culprit"] for it in episodes if it["resource"] == "network"} == {"upload"}

    host.stop_agent("KILL")
    # A frozen job stays so until `manx restore`, and a cap must go without it.
    host.run("echo 0 | tee /sys/fs/cgroup/manx-batch-*/cgroup.freeze")
    eventually(lambda: round_trip_ms(host) > 100, seconds=60)
