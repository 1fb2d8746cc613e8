"""Agents that share a rack's power through a real etcd."""

import contextlib
import json
import signal

import pytest
from support import STORED, eventually
from support.boost import IDLE, Booster, primary, with_meter
from support.cluster import encoded

from manx_tools.agent import Agent
from manx_tools.cluster import EtcdServer

pytestmark = pytest.mark.usefixtures("strict_cpufreq")

CONFIG = """
lending = {{ module = false, adopt_batch_jobs = false }}
server.node_name = "{name}"
boost = {{ sustained_mhz = 2000, {boost} }}
rack = {{ etcd = "{etcd}", name = "r1", limit_watts = {limit}, servers = 2, lease_seconds = 2 }}
"""


class Rack(contextlib.ExitStack):
    def __init__(self, folder, start):
        super().__init__()
        self.folder, self.start = folder, start
        self.etcd = self.enter_context(EtcdServer(folder))

    def add(self, name, watts, boost="explore = false", limit=1300):
        root = with_meter(self.folder / name / "sysroot", watts)
        config = CONFIG.format(name=name, boost=boost, etcd=self.etcd.url, limit=limit)
        config += primary("db", self.start(IDLE))
        agent = self.enter_context(Agent(self.folder / name, config, "--sysroot", str(root)))
        return Booster(agent, root)


@pytest.fixture
def rack(tmp_path, start):
    with Rack(tmp_path, start) as made:
        yield made


def await_shares(servers, expected, basis="coordinator"):
    wanted = [[watts, basis] for watts in expected]
    eventually(lambda: [it.status().share for it in servers] == wanted, seconds=40)


def test_the_papers_rack_is_divided_unevenly_and_evenly_once_etcd_is_gone(rack):
    servers = [rack.add("x", 400, "core_watts = 50"), rack.add("y", 300, "core_watts = 100")]
    for server in servers:
        server.run("ask", "db", "--seconds", 600)
    await_shares(servers, [600, 700])
    assert [it.granted() for it in servers] == [{"db": 3000}] * 2
    assert "coordinates 2 servers in rack r1" in servers[1].run().stdout

    rack.etcd.kill()
    # Until the other must have come down, neither rises.
    await_shares(servers, [600, 650], "safe")
    assert "note: rack: etcd at" in servers[0].run().stdout
    await_shares(servers, [650, 650], "safe")
    rack.etcd.start()
    await_shares(servers, [600, 700])


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM])
def test_another_is_elected_and_keeps_a_safe_share_for_the_absent_one(rack, end):
    first = rack.add("x", 200)
    await_shares([first], [650])
    second = rack.add("y", 600)
    await_shares([first, second], [450, 850])
    assert second.status().rack["coordinator"] == "x"
    first.agent.process.send_signal(end)
    eventually(lambda: second.status().rack["coordinator"] == "y")
    await_shares([second], [650])


def test_with_no_share_yet_there_is_no_boost(rack):
    rack.etcd.kill()
    assert "has not yet given this server a share" in rack.add("x", 200).run("ask", "db").stdout


def test_a_second_server_of_one_name_is_kept_out(rack):
    await_shares([rack.add("x", 200)], [650])
    rack.folder /= "elsewhere"
    twin = rack.add("x", 200)
    eventually(lambda: "has its name" in twin.run().stdout)
    assert twin.status().rack["coordinator"] is None


def test_a_warning_to_one_server_reaches_the_others(rack):
    servers = [rack.add(name, 655, "explore = true") for name in "xy"]
    await_shares(servers, [650, 650])
    servers[1].run("ask", "db")
    eventually(lambda: servers[1].status().extra_watts == 20)
    servers[0].run("warning")
    eventually(lambda: servers[1].status().extra_watts == 0)


def test_a_deployment_spans_the_rack_and_the_stricter_limit_holds(rack):
    servers = [rack.add("x", 300), rack.add("y", 300, limit=1000)]
    await_shares(servers, [500, 500])
    assert "y has another `limit_watts`" in servers[0].run().stdout
    for server, value in zip(servers, [1, 30], strict=True):
        server.run("ask", "db", "--metric", "queue", "--start", 15, "--stop", 5, "--deployment")
        server.run("report", "db", "queue", value)
    eventually(servers[0].granted)


def test_etcds_keys_of_version_1_are_understood(rack):
    stored = json.loads((STORED / "rack-1/etcd.json").read_text())
    offers, card = "/manx-racks/r1/coordinator", "/manx-racks/r1/servers/y"
    for key in (offers, card):
        value, lease = stored[key]["value"], stored[key]["lease"]
        rack.etcd.call("lease/grant", ID=lease, TTL=600)
        rack.etcd.call("kv/put", key=encoded(key), value=encoded(value), lease=lease)
    server = rack.add("z", 400, "core_watts = 50")
    eventually(lambda: (server.status().rack or {}).get("coordinator") == "x")
    rack.etcd.call("kv/deleterange", key=encoded(offers))
    eventually(lambda: server.status().rack["coordinator"] == "z")
    assert "coordinates 2 servers in rack r1" in server.run().stdout
