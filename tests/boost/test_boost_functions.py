"""A function server's boosts: its deadlines, its actions' metrics, and its cluster."""

import json
import time

import pytest
from support import ECHO, eventually, pairs
from support.boost import BOOSTED, ON, RESTING, draw, with_meter
from support.cluster import Cluster, ran_on
from support.power import deploy_worker, limits, power, teach

pytestmark = pytest.mark.usefixtures("strict_cpufreq")

ROUTE = "/manx/v1/boost"
NAP = "import time\ndef main(args):\n    time.sleep(0.05)\n    return {}"
SPIN = "import time\ndef main(args):\n    while time.time() < args['until']: pass\n    return {}"


@pytest.fixture
def root(tmp_path):
    return with_meter(tmp_path / "sysroot")


def grants(node):
    return node.request("GET", ROUTE).expect(200).json["grants"]


def test_pools_stop_at_the_sustained_frequency_until_a_deadline_is_at_risk(root, start_node):
    node = start_node(ON + "power.frequency = true", flags=("--sysroot", str(root)))
    deploy_worker(node, root, "easy", slo_ms=5000)
    teach(node, "easy")
    assert power(node)["machine"]["frequency"]["levels_khz"][-1] == 2_000_000
    assert grants(node) == []

    deploy_worker(node, root, "hard", slo_ms=25)
    eventually(lambda: node.result("hard", {"ms": 20})["khz"] == 3_000_000)
    assert [(it["workload"], it["priority"]) for it in grants(node)] == [("functions", "deadline")]
    assert node.metric("manx_boost_hertz", workload="functions") == 3e9
    eventually(lambda: max(most for _, most in limits(root)) <= 2_000_000)


def test_an_actions_latency_is_followed(root, start_node):
    request = "workload = 'functions', action = 'nap', metric = 'latency_us', start = 4e4, stop = 1"
    node = start_node(ON + f"boost.request = [{{ {request} }}]", flags=("--sysroot", str(root)))
    node.deploy("nap", NAP)
    node.deploy("other", NAP)
    teach(node, "other", calls=25)
    assert limits(root) == {RESTING}
    eventually(lambda: node.result("nap") == {} and limits(root) == {BOOSTED})


def test_the_operator_alone_gives_commands_over_http(root, start_node):
    node = start_node(ON, flags=("--sysroot", str(root)))
    ask = {"command": "ask", "ask": {"workload": "functions"}, "seconds": 30}
    assert node.request("POST", ROUTE, ask).expect(200).json["grants"][0]["khz"] == 3_000_000
    assert node.request("POST", ROUTE, {"command": "warning"}).json["totals"]["warnings"] == 1
    for body, reason in [
        ({"command": "release", "name": "x"}, "there is no request"),
        ({"command": "ask", "ask": {"workload": "functions"}, "second": 1}, "unknown field"),
        ({"command": "serving", "is_at_risk": True, "readings": []}, "Only Manx itself"),
    ]:
        assert reason in node.request("POST", ROUTE, body).expect(400).json["error"]
    key = node.request("PUT", "/manx/v1/namespaces/other").expect(200).json["key"]
    assert node.request("POST", ROUTE, ask, key=key).status == 403


def test_a_node_that_is_refused_gives_work_to_others_sooner(root, tmp_path):
    def load():
        nodes = json.loads(node.cli("cluster", "status", "--json").stdout)["nodes"]
        return nodes[0]["report"]["load"]

    with Cluster(tmp_path, names="") as cluster:
        config = ON + "dispatch.cores = 1"
        node = cluster.add("a", "--sysroot", str(draw(root, 900)), config=config)
        cluster.add("b")
        cluster.await_ready()
        node.deploy("spin", SPIN, annotations=pairs(node="a"))
        names = [f"echo{number}" for number in range(12)]
        for name in names:
            node.deploy(name, ECHO)
        own = next(name for name in names if ran_on(node, name) == "a")
        node.invoke_later("spin", {"until": time.time() + 30})
        eventually(lambda: load() == 1)
        assert ran_on(node, own) == "a"

        node.cli("boost", "ask", "functions")
        eventually(lambda: load() == 4)
        eventually(lambda: ran_on(node, own) == "b")
        node.process.kill()
