"""Keys, namespaces, limits on load, and what is kept of activations."""

import contextlib
import os
import socket
import sqlite3

import pytest
from support import ECHO, GATED, OWN, at_once, error_of, eventually

from manx_tools.node import basic, exchange


def new_key(node, name):
    return node.request("PUT", f"/manx/v1/namespaces/{name}").expect(200).json["key"]


def test_the_api_needs_the_right_key_and_health_needs_none(node):
    assert node.request("GET", "/api/v1/namespaces").json == ["guest"]
    for key in ("", "nonsense", node.key[:-1], node.key + "0", node.key.split(":")[0] + ":"):
        assert node.request("GET", f"{OWN}/actions", key=key).status == 401
    assert [node.request("GET", path, key="").status for path in ("/healthz", "/metrics")] == [
        200,
        200,
    ]


def test_metrics_that_a_proxy_asks_for_need_the_first_key(node):
    operator = {"Authorization": basic(node.key)}
    for path, headers in [
        ("/metrics", {"X-Forwarded-For": "192.0.2.1"}),
        ("/metrics", {"Via": "1.1 proxy"}),
        ("/api/../metrics", {}),
    ]:
        assert exchange(node.port, "GET", path, None, headers).status == 401
        assert exchange(node.port, "GET", path, None, headers | operator).status == 200
    with socket.create_connection(("127.0.0.1", node.port), timeout=5) as connection:
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert connection.recv(100).split()[1] == b"401"


def test_many_scrapers_at_once_are_all_answered(node):
    statuses = at_once(lambda _: node.request("GET", "/metrics", key="").status, range(100), 20)
    assert set(statuses) == {200}


def test_a_namespace_cannot_reach_another(node):
    key = new_key(node, "tenant")
    node.deploy("private", ECHO)
    activation = node.invoke("private").json["activationId"]
    assert node.request("GET", "/api/v1/namespaces", key=key).json == ["tenant"]
    assert node.request("POST", "/api/v1/namespaces/guest/actions/private", key=key).status == 403
    for path in ("actions/private", f"activations/{activation}"):
        assert node.request("GET", f"{OWN}/{path}", key=key).status == 404
    assert node.request("GET", f"{OWN}/activations", key=key).json == []
    stolen = {"exec": {"kind": "sequence", "components": ["/guest/private"]}}
    assert node.request("PUT", f"{OWN}/actions/mine", stolen, key=key).status == 403
    assert node.request("PUT", "/manx/v1/namespaces/third", key=key).status == 403
    assert node.request("PUT", "/manx/v1/namespaces/tenant").status == 409


def test_rate_limits_are_off_until_set_and_count_each_namespace_apart(node, start_node):
    assert node.get("limits").json["invocationsPerMinute"] == 2**31 - 1
    limited = start_node("[limits]\ninvocations_per_minute = 3")
    key = new_key(limited, "other")
    limited.deploy("echo", ECHO)
    limited.request("PUT", f"{OWN}/actions/echo", {"exec": {"kind": "python:3", "code": ECHO}}, key)
    assert [limited.invoke("echo").status for _ in range(4)] == [200, 200, 200, 429]
    assert limited.request("POST", f"{OWN}/actions/echo", key=key).status == 202
    assert limited.get("limits").json["invocationsPerMinute"] == 3


@pytest.mark.parametrize(
    "limit",
    [
        "concurrent_invocations = 2",
        "max_in_flight = 2",
        "max_in_flight_per_action = 2",
        "max_in_flight_mib = 1",
    ],
)
def test_overload_gets_429_until_it_passes(start_node, tmp_path, limit):
    node = start_node(f"[limits]\n{limit}")
    node.deploy("gated", GATED)
    payload = {
        "started": str(tmp_path / "started"),
        "gate": str(tmp_path / "gate"),
        "pad": "x" * 600_000,
    }
    accepted = [node.invoke_later("gated", payload) for _ in range(2)]
    assert node.invoke("gated", payload).expect(429).headers["retry-after"] == "1"
    assert node.metric("manx_refused_total", reason=limit.split()[0]) == 1
    (tmp_path / "gate").touch()
    assert all(node.record(activation)["response"]["success"] for activation in accepted)
    assert node.invoke("gated", payload).status == 200


def test_a_call_that_waits_past_its_deadline_is_not_run(start_node, tmp_path):
    node = start_node("[limits]\nmax_queue_seconds = 1\n[functions]\nmax_handlers_per_action = 1")
    node.deploy("gated", GATED)
    payload = {"started": str(tmp_path / "started"), "gate": str(tmp_path / "gate")}
    node.invoke_later("gated", payload)
    assert "max_queue_seconds" in error_of(node.invoke("gated", payload).expect(500).json)[1]
    assert (tmp_path / "started").read_text() == "x"
    (tmp_path / "gate").touch()


def test_the_number_of_actions_is_bounded(start_node):
    node = start_node("[limits]\nmax_actions = 1")
    node.deploy("first", ECHO)
    node.deploy("first", ECHO)
    assert "max_actions" in node.sequence("second", "first").expect(429).json["error"]


def test_activations_are_listed_filtered_and_read_in_parts(start_node):
    node = start_node()
    for name in ("a", "b"):
        node.deploy(
            name, "import time\ndef main(args):\n print('line')\n time.sleep(0.01)\n return args"
        )
    records = [node.invoke(name, {"n": n}).json for n, name in enumerate("abab")]

    def listed(query):
        ids = [record["activationId"] for record in records]
        return [ids.index(item["activationId"]) for item in node.get(f"activations?{query}").json]

    assert listed("") == [3, 2, 1, 0]
    assert listed("name=a") == [2, 0]
    assert listed("limit=2&skip=1") == [2, 1]
    assert listed(f"since={records[1]['start']}&upto={records[2]['start']}") == [2, 1]
    assert node.get("activations?count=true&name=b").json == {"activations": 2}
    assert "response" not in node.get("activations").json[0]
    assert node.get("activations?docs=true").json == records[::-1]
    path = f"activations/{records[0]['activationId']}"
    assert node.get(f"{path}/logs").json == {"logs": records[0]["logs"]}
    assert node.get(f"{path}/result").json == records[0]["response"]


def test_only_the_newest_records_are_kept(start_node):
    node = start_node("[records]\nmax_count = 10")
    node.deploy("echo", ECHO)
    for number in range(30):
        node.result("echo", {"n": number})
    kept = [record["response"]["result"]["n"] for record in node.get("activations?docs=true").json]
    assert kept == list(range(29, 19, -1))


def test_a_slow_calls_record_is_not_older_than_those_that_overtook_it(start_node, tmp_path):
    node = start_node("[records]\nmax_count = 10")
    node.deploy("echo", ECHO)
    node.deploy("gated", GATED)
    slow = node.invoke_later("gated", {"started": os.devnull, "gate": str(tmp_path / "gate")})
    for _ in range(20):
        node.result("echo")
    (tmp_path / "gate").touch()
    assert node.record(slow)["response"]["success"]


def test_records_are_bounded_in_bytes(start_node):
    node = start_node("[records]\nmax_mib = 2")
    node.deploy("echo", ECHO)
    for _ in range(20):
        node.result("echo", {"pad": "x" * 500_000})
    assert 2 <= node.get("activations?count=true").json["activations"] <= 4


def test_records_are_bounded_in_age(start_node):
    node = start_node("[records]\nmax_age_hours = 1")
    node.deploy("echo", ECHO)
    old = node.record(node.invoke("echo").json["activationId"])["activationId"]
    new = node.invoke("echo").json["activationId"]
    node.stop()
    with (
        contextlib.closing(sqlite3.connect(node.data_dir / "activations.db")) as database,
        database,
    ):
        database.execute(
            "UPDATE runs SET last_start_ms = 0 WHERE last_serial = ?", [int(old[:16], 16)]
        )
    node.start()
    eventually(lambda: [record["activationId"] for record in node.get("activations").json] == [new])
