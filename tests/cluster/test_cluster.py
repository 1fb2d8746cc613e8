"""Three nodes as one server."""

import json
import os
import time

import pytest
from support import ECHO, at_once, eventually, manx, pairs, zipped
from support.cluster import Cluster, node_of, ran_on
from support.workflow import SCRIPTED, part, put_workflow, traced

from manx_tools.node import OWN

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), config="dispatch.cores = 1") as started:
        for name in "abc":
            started["a"].deploy(f"on-{name}", SCRIPTED, annotations=pairs(node=name))
        started["a"].deploy("free", SCRIPTED)
        yield started


def test_every_node_shows_a_write_as_soon_as_it_is_acknowledged(cluster):
    nodes = list(cluster)
    assert len({node.key for node in nodes}) == 1
    for number in range(15):
        code = f"def main(args):\n    return [{number}]\n"
        nodes[number % 3].deploy("latest", code, annotations=pairs(node="*"))
        assert [node.result("latest") for node in nodes] == [[number]] * 3
    nodes[0].delete("actions/latest").expect(200)
    assert [node.invoke("latest").status for node in nodes] == [404] * 3


def test_one_of_three_creations_at_once_wins(cluster):
    body = {"exec": {"kind": "python:3", "code": ECHO}}
    replies = at_once(lambda node: node.request("PUT", f"{OWN}/actions/raced", body), cluster)
    assert sorted(reply.status for reply in replies) == [200, 409, 409]


def test_a_namespace_and_its_key_are_valid_everywhere(cluster):
    key = cluster["b"].new_namespace("team")
    for node in cluster:
        assert node.request("GET", "/api/v1/namespaces", key=key).json == ["team"]
    assert cluster["c"].request("GET", "/manx/v1/cluster", key=key).status == 403


def test_large_code_stays_out_of_etcd(cluster):
    def etcd_bytes():
        return (cluster.folder / "etcd/member/snap/db").stat().st_size

    before, code = etcd_bytes(), zipped({"__main__.py": ECHO, "ballast": os.urandom(6 << 20)})
    cluster["a"].deploy("large", code, annotations=pairs(node="*"))
    assert [ran_on(node, "large") for node in cluster] == [*"abc"]
    assert etcd_bytes() < before + (1 << 20)


def test_an_action_has_one_home_wherever_it_is_invoked(cluster):
    homes = {}
    for number in range(9):
        cluster["a"].deploy(f"homely{number}", ECHO)
        homes[number] = {ran_on(node, f"homely{number}") for node in cluster}
    assert all(len(home) == 1 for home in homes.values())
    assert len(set.union(*homes.values())) > 1


def test_a_package_named_like_its_namespace_is_found_on_another_node(cluster):
    node = cluster["a"]
    node.write("packages/guest").expect(200)
    for name in ("twin", "guest/twin"):
        node.deploy(name, f"def main(args):\n    return ['{name}']\n", annotations=pairs(node="b"))
    assert (node.result("guest/twin"), ran_on(node, "guest/twin")) == (["guest/twin"], "b")


def test_records_are_read_from_any_node(cluster):
    cluster["a"].deploy("listed", "def main(args):\n    print('hi')\n", annotations=pairs(node="*"))
    ids = []
    for node in [*cluster, *cluster]:
        ids.insert(0, node.invoke("listed").json["activationId"])
        time.sleep(0.002)
    later = cluster["a"].invoke_later("on-c", {"n": 1})
    assert (node_of(later), cluster["b"].record(later)["response"]["result"]) == ("c", {"n": 1})
    for node in cluster:
        assert all(node.get(f"activations/{it}/logs").json["logs"][0].endswith("hi") for it in ids)
        page = node.get("activations?name=listed&skip=1&limit=4").json
        assert [record["activationId"] for record in page] == ids[1:5]
        assert node.get("activations?name=listed&count=true&skip=1").json == {"activations": 5}
    key = cluster["a"].new_namespace("outsider")
    assert cluster["a"].request("GET", f"{OWN}/activations/{later}", key=key).status == 404


def test_new_records_are_followed_on_every_node(cluster):
    def tail(query):
        page = cluster["a"].request("GET", f"/manx/v1/activations?name=followed&{query}")
        return [record["activationId"] for record in page.expect(200).json]

    def call_each():
        return {node.invoke("followed").json["activationId"] for node in cluster}

    cluster["a"].deploy("followed", ECHO, annotations=pairs(node="*"))
    call_each()
    latest = call_each()
    eventually(lambda: set(tail("latest=true")) == latest)
    newer = call_each()
    eventually(lambda: set(tail(f"after={','.join(latest)}")) == newer)
    assert tail(f"after={','.join(newer)}") == []


def test_a_web_action_answers_from_another_node(cluster):
    code = "def main(args):\n    return {'body': args['word']}\n"
    cluster["a"].deploy("page", code, annotations=pairs(web_export=True, node="b"))
    reply = cluster["a"].request("GET", "/api/v1/web/guest/default/page?word=hello", key="")
    assert (reply.body, node_of(reply.headers["x-openwhisk-activation-id"])) == (b"hello", "b")


def test_an_overloaded_action_spreads_and_an_input_then_keeps_to_its_node(cluster):
    node, spin = (
        cluster["a"],
        "end = time.thread_time() + 0.02\nwhile time.thread_time() < end: pass",
    )
    node.deploy("hot", SCRIPTED)
    assert (
        len(set(at_once(lambda n: ran_on(node, "hot", {"hot": spin, "n": n}), range(80), 12))) > 1
    )
    time.sleep(0.3)
    first, second = ([ran_on(node, "hot", {"n": n}) for n in range(16)] for _ in range(2))
    assert (first, len(set(first)) > 1) == (second, True)


def test_a_consumer_moves_to_its_producers_node(cluster):
    node = cluster["a"]
    for number in range(9):
        node.deploy(f"party{number}", SCRIPTED)
    producer, home = "party0", ran_on(node, "party0")
    consumer = next(f"party{n}" for n in range(1, 9) if ran_on(node, f"party{n}") != home)

    def are_together():
        key = os.urandom(4).hex()
        wrote = ran_on(node, producer, {producer: f"store.set('{key}', 1)"})
        return ran_on(cluster["b"], consumer, {consumer: f"store.get('{key}')"}) == wrote

    eventually(are_together)


def test_stages_pass_from_node_to_node(cluster):
    step = "result = args | {'n': args['n'] + 1}"
    payload = dict.fromkeys(["on-a", "on-b", "on-c", "free"], step) | {"n": 0}
    loop = part("repeat", "on-c", "on-b", count=2)
    body = ["on-b", "free", loop, "on-a", part("parallel", "on-b", ["on-c", "free"])]
    put_workflow(cluster["a"], "tour", body, node="a").expect(200)
    record, stages = traced(cluster["b"], "tour", payload)
    assert [it["n"] for it in record["response"]["result"]["value"]] == [8, 9]
    assert "".join(map(node_of, record["logs"])) == "bbcbcbabcc"
    assert {cluster["c"].record(it)["cause"] for it in record["logs"]} == {record["activationId"]}
    assert (len(stages), cluster["a"].metric("manx_relays_taken_back_total")) == (10, 0)


def test_an_error_on_another_node_reaches_its_handler(cluster):
    body = part("try", body=["on-b", "on-c", "on-a"], handler="on-b")
    put_workflow(cluster["a"], "caught", body, node="a").expect(200)
    record = cluster["a"].invoke("caught", {"on-c": "result = {'error': 'no'}"}).json
    assert (record["response"]["result"], "".join(map(node_of, record["logs"]))) == (
        {"error": "no"},
        "bcb",
    )


def test_a_stale_manifest_is_given_back_to_the_supervisor(cluster):
    node, before = cluster["a"], cluster["a"].metric("manx_relays_taken_back_total")
    put_workflow(node, "changing", ["on-b", "on-c"], node="a").expect(200)
    started = node.invoke_later("changing", {"on-b": "time.sleep(1)"})
    time.sleep(0.3)
    put_workflow(node, "changing", ["on-a"], node="a").expect(200)
    record = node.record(started)
    assert (record["response"]["success"], "".join(map(node_of, record["logs"]))) == (True, "ba")
    assert node.metric("manx_relays_taken_back_total") == before + 1


def test_a_straggler_is_run_again_only_if_the_workflow_allows_repeats(cluster):
    for resume, nodes in [(True, "ac"), (False, "bc")]:
        put_workflow(cluster["a"], "late", ["on-b", "on-c"], node="a", resume=resume).expect(200)
        cluster["a"].result("late")
        script = f"store.incr('late{resume}') > 1 or time.sleep(1.8)"
        record = cluster["a"].invoke("late", {"on-b": script}).expect(200).json
        assert "".join(map(node_of, record["logs"])) == nodes


def test_a_periodic_trigger_fires_on_one_node(cluster):
    node = cluster["b"]
    node.deploy("rung", ECHO)
    node.cli("trigger", "create", "bell", "--cron", "* * * * * *")
    node.cli("rule", "create", "ringing", "bell", "rung")
    records = eventually(lambda: (found := node.get("activations?name=bell").json)[2:] and found)
    node.cli("trigger", "delete", "bell")
    assert {node_of(record["activationId"]) for record in records} == {"a"}


def test_a_drained_node_finishes_its_work_and_gets_no_more(cluster):
    node = cluster["a"]
    running = node.invoke_later("on-c", {"on-c": "time.sleep(1)"})
    assert "can be stopped" in node.cli("cluster", "drain", "c").stdout
    assert node.get(f"activations/{running}").json["response"]["success"]
    assert "draining" in node.cli("cluster", "status").stdout
    assert cluster["c"].request("GET", "/healthz").status == 503
    assert "c" not in {ran_on(each, "on-c") for each in cluster}
    node.cli("cluster", "drain", "c", "--undo")
    eventually(lambda: ran_on(node, "on-c") == "c")
    assert "No node is named x" in node.cli("cluster", "drain", "x", check=False).stderr


def test_the_model_places_on_a_thousand_nodes():
    outcome = manx("model", "cluster", "--nodes", 1000, "--load", 20, "--seconds", 4, "--json")
    placed, random = json.loads(outcome.stdout)
    assert placed["calls"] == random["calls"] > 20_000
    assert placed["same_node_percent"] > 10 * random["same_node_percent"]
    assert placed["actions_per_node"] < random["actions_per_node"] / 2
