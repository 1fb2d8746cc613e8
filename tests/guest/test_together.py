"""Every mechanism at once, on one machine that has all three modules."""

import json

import pytest
from support import eventually
from support.guest_tiles import ALL_WAYS, SYSROOT, writes_in

from manx_tools.guest.rig import LEND
from manx_tools.node import MANX

pytestmark = pytest.mark.full

POLICIES = "/sys/devices/system/cpu/cpufreq/policy*"
SLOWEST, SUSTAINED, TOP = 1_000_000, 2_000_000, 3_000_000
MODULES = """
    insmod /manx_lend.ko; insmod /manx_flow.ko; insmod /manx_fake_power.ko shape=active
    insmod /manx_tile.ko record=1 record_classes=7,6,7,6
"""
AGENT = """
primary = [{ domain = "web", cpus = "2" }, { domain = "db", cpus = "3" }]
harvest = [{ domain = "batch*" }]
guard.enabled = false
lending.harvest_cores = 0
cache = { tiles = true, switch_l2 = true }
power = { frequency = true, limit_watts = 130 }
[boost]
sustained_mhz = 2000
share_watts = 400
margin_watts = 200
request = [{ workload = "web", metric = "utilisation", start = 10, stop = 5 }]
"""
SERVER = """
sandbox.enabled = false
storage.timeout_ms = 120000
server.flow = ["backend=kernel"]
"""
# The client library would take minutes to import under emulation.
STAGE = """
import os, socket, time
from urllib.parse import urlsplit
def ask(*commands):
    url = urlsplit(os.environ["REDIS_URL"])
    with socket.create_connection((url.hostname, url.port)) as link:
        link.sendall("".join(f"{it}\\r\\n" for it in (f"AUTH {url.password}", *commands)).encode())
        replies = link.makefile()
        for _ in range(len(commands) + 1):
            line = replies.readline()
            line = replies.readline() if line[0] == "$" and line[1] != "-" else line
        return line.strip()
def main(args):
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass
    name = os.environ["__OW_ACTION_NAME"].rpartition("/")[2]
    if name == "count":
        ask("SETNX price 5", "GET price", "INCR visits")
    time.sleep(0.5)
    return [ask("GET visits"), ask("GET price")] if name == "read" else args
"""


@pytest.fixture
def machine(with_flow, host, on_host_root):
    host.run(f"{MODULES}{SYSROOT}ln -s /sys/class ../..; ln -s /sys/fs/cgroup ..")
    yield f"{on_host_root} MANX_AGENT_SOCKET=/tmp/agent.sock MANX_DATA_DIR=/tmp/node/data"
    print(host.run("cat /tmp/agent.log /tmp/server.log || true"))
    host.rig.guest.attempt("killall -9 manx")
    eventually(lambda: host.rig.guest.attempt("pidof manx python3 redis-server")[0] != 0, 60)
    eventually(lambda: host.rig.guest.attempt("rmmod manx_flow")[0] == 0)
    host.run("rmmod manx_fake_power; rm -rf /tmp/root /tmp/node /tmp/*.log")


def settings(host, *vms):
    files = f"{POLICIES}/scaling_m??_freq {POLICIES}/scaling_governor"
    files += " /sys/class/powercap/intel-rapl:0/enabled /sys/class/powercap/*:0/*_limit_uw"
    groups = "find /sys/fs/cgroup -name cpuset.cpus -o -name cpu.idle -o -name cpu.weight"
    script = f"cat {files}; {groups} | sort | while read -r it; do echo $it $(cat $it); done"
    found = host.run(
        f"{script}; find /tmp/root/sys/fs/resctrl | sort; cat /sys/module/manx*/refcnt"
    )
    return found.splitlines(), [host.placement(vm.tid) for vm in vms]


def test_nothing_fights_and_stopping_leaves_the_machine_as_it_was(host, machine):
    def manx(arguments):
        return host.run(
            f"MANX_AGENT_SOCKET=/tmp/agent.sock MANX_DATA_DIR=/tmp/node/data manx {arguments}"
        )

    def shown(command):
        return json.loads(manx(f"{command} --json"))

    def speeds():
        return [int(khz) for khz in host.run(f"cat {POLICIES}/cpuinfo_cur_freq").split()]

    borrower = host.rig.spinner(2, cgroup=host.domain(1, "batch1"))
    roamer = host.rig.spinner(cgroup=host.domain(2, "batch2"))
    web = host.rig.server(2, cgroup=host.domain(3, "web"), rival=borrower)
    db = host.rig.server(cgroup=host.domain(4, "db"))
    found = settings(host, borrower, roamer, web, db)
    stop_tracing = host.rig.trace("manx_tile:manx_tile_record")

    host.configure(AGENT)
    for name, text in (("manx.toml", SERVER), ("stage.py", STAGE)):
        host.run(f"cat >/tmp/node/{name} <<'END'{text}END")
    host.agent = host.start_daemon(
        "exec manx agent --config /tmp/manx.toml --sysroot /tmp/root --socket /tmp/agent.sock",
        log="/tmp/agent.log",
        ready="is listening",
    )
    server = host.start_daemon(
        f"exec {machine} {MANX} serve --python /usr/bin/python3 --config /tmp/node/manx.toml"
    )
    tile = json.dumps({"l2": 3})
    for name in ("wait", "count", "read"):
        manx(f"action create {name} /tmp/node/stage.py -t 300000 -a cache-tile '{tile}'")
    manx("action create flow --sequence wait,count,read -a speculate true -a slo-ms 600000")

    web.set_busy()
    # CPUs 2 and 3 are threads of one core, and so have one frequency.
    eventually(lambda: speeds()[2:] == [TOP] * 2, seconds=60)
    seen = set()
    for visits in range(1, 21):
        assert json.loads(manx("action invoke flow --result")) == [str(visits), "5"]
        *functions, first, second = speeds()
        assert (first, second) == (TOP, TOP)
        assert max(functions) <= SUSTAINED, (visits, speeds(), shown("power")["machine"])
        seen.update(functions)
    assert SLOWEST in seen
    web.set_busy(False)
    host.rig.cycles(web, borrower, 20)
    roamer.wait_for_progress()
    assert (web.counters.overlaps, host.rig.stats(2).mode) == (0, LEND)

    status = shown("status")
    owned = {it["name"]: it["cores"] for it in status["workloads"]}
    assert (owned["web"], owned["db"], "0-1" in owned.values()) == ("2", "3", True)
    handlers = host.run("pidof python3").split()
    assert {host.rig.thread(int(pid)).cpus for pid in handlers} <= {"0-1", "0", "1"}
    assert {pool["cores"] for pool in shown("power")["machine"]["pools"]} == {"0-1"}
    metrics = host.run("wget -qO- 127.0.0.1:3233/metrics | grep -v '^#'")
    counts = {name: float(it) for name, it in (row.rsplit(" ", 1) for row in metrics.splitlines())}
    assert counts['manx_speculated_total{fate="committed"}'] > 0
    assert sum(count for name, count in counts.items() if "cache_hits" in name) > 0
    fetch = "wget -qO- --header 'Accept-Encoding: gzip' 127.0.0.1:3233/metrics"
    assert "manx_cores 2" in host.run(f"{fetch} | gunzip")
    assert host.run("cat /sys/module/manx_flow/refcnt") != "0"

    host.run(f"kill {server}; while [ -e /proc/{server} ]; do sleep 0.1; done")
    host.stop_agent()
    writes = writes_in(stop_tracing())
    assert {cpu for cpu, _, mask in writes if mask != ALL_WAYS} <= {0, 1}
    assert {mask.bit_count() for *_, mask in writes} == {3, 16}
    assert set({(cpu, register): mask for cpu, register, mask in writes}.values()) == {ALL_WAYS}
    warnings = host.run("grep WARN /tmp/agent.log || true").splitlines()
    # The server is in the root group, to which machine.slice does not yield.
    expected = ("has no core of its own", "batch2 is not lent functions's cores")
    assert not [it for it in warnings + status["notes"] if not any(map(it.count, expected))]
    eventually(lambda: settings(host, borrower, roamer, web, db) == found)


def test_a_trial_measures_every_mechanism_and_puts_it_back(host, machine):
    found = settings(host)
    flags = "--only lending,frequency,boost,accelerators --sustained-mhz 2000 --share-watts 400"
    files = "--state-dir /tmp/node --html /tmp/node/trial.html --python /usr/bin/python3"
    command = f"{machine} {MANX} trial --yes --json --rounds 1 --seconds 3 {flags} {files}"
    report = json.loads(host.run(f"{command} 2>/tmp/trial.log || (cat /tmp/trial.log; false)"))
    tried = {it["name"]: it for it in report["mechanisms"]}
    assert tried["lending"]["tier"] == "hardware"
    assert any(name.endswith("on kernel") for name in tried)
    for name in ("lending", "frequency", "boost"):
        assert "watts" in [figure["name"] for figure in tried[name]["figures"]]
    assert report["not_restored"] == []
    eventually(lambda: settings(host) == found)
