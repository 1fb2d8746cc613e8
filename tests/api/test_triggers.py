"""Triggers, rules, and periodic triggers."""

import json
import time

import pytest
from support import ECHO, GATED, annotation, eventually, pairs

from manx_tools.node import OWN

FEEDS = "/api/v1/namespaces/whisk.system/actions/alarms"


def wire(node, name, **trigger):
    """A trigger, a rule and an action, all named after `name`."""
    node.deploy(f"{name}-action", ECHO)
    node.write(f"triggers/{name}", trigger).expect(200)
    node.write(f"rules/{name}-rule", {"trigger": name, "action": f"{name}-action"}).expect(200)


def fire(node, name, payload=None):
    return node.request("POST", f"{OWN}/triggers/{name}", payload)


def results(node, name):
    records = node.get(f"activations?name={name}-action&docs=true").json
    return [record["response"]["result"] for record in records]


def feed(node, kind, name, event="CREATE", **settings):
    order = {"triggerName": f"/_/{name}", "lifecycleEvent": event, **settings}
    return node.request("POST", f"{FEEDS}/{kind}?blocking=true&result=true", order)


def test_a_firing_invokes_each_active_rule_and_records_what_became_of_them(node):
    wire(node, "order", parameters=pairs(a="trigger", b="trigger"))
    node.deploy("gone", ECHO)
    for rule, action in (("dangling", "gone"), ("off", "order-action")):
        node.write(f"rules/{rule}", {"trigger": "/_/order", "action": f"/_/{action}"}).expect(200)
    node.delete("actions/gone").expect(200)
    node.request("POST", f"{OWN}/rules/off", {"status": "inactive"}).expect(200)

    record = node.record(fire(node, "order", {"b": "call"}).expect(202).json["activationId"])
    dangling, off, applied = map(json.loads, record["logs"])
    assert (record["name"], record["response"]["result"]) == ("order", {"b": "call"})
    assert [line["success"] for line in (dangling, off, applied)] == [False, False, True]
    assert "inactive" in off["error"]
    invoked = node.record(applied["activationId"])
    assert invoked["response"]["result"] == {"a": "trigger", "b": "call"}
    assert node.get("triggers/order").json["rules"]["guest/off"]["status"] == "inactive"


@pytest.fixture
def crowded(start_node, tmp_path):
    """A node whose action `busy` takes no call until the gate, which comes with it, is made."""
    node, gate = start_node("limits.max_in_flight_per_action = 1"), tmp_path / "gate"
    node.deploy("busy", GATED, parameters=pairs(started=str(tmp_path / "started"), gate=str(gate)))
    node.invoke_later("busy")
    wire(node, "both")
    node.write("rules/second", {"trigger": "both", "action": "busy"}).expect(200)
    yield node, gate
    gate.touch()


def test_a_firing_starts_all_of_its_rules_or_none(crowded):
    node, gate = crowded
    fire(node, "both", {"n": 1}).expect(429)
    gate.touch()
    eventually(lambda: fire(node, "both", {"n": 2}).status == 202)
    eventually(lambda: len(node.get("activations?name=busy").json) == 2)
    assert eventually(lambda: results(node, "both")) == [{"n": 2}]


def test_a_periodic_firing_waits_for_room(crowded):
    node, gate = crowded
    feed(node, "once", "both", date=int(time.time() * 1000) + 500).expect(200)
    eventually(lambda: node.metric("manx_refused_total"))
    gate.touch()
    eventually(lambda: len(node.get("activations?name=busy").json) == 2)
    assert eventually(lambda: results(node, "both")) == [{}]


def test_a_rule_is_inactive_without_its_trigger_and_an_update_keeps_its_state(node):
    wire(node, "fickle")
    node.request("POST", f"{OWN}/rules/fickle-rule", {"status": "inactive"}).expect(200)
    assert fire(node, "fickle").status == 204
    updated = node.write("rules/fickle-rule", {"status": "", "trigger": None}).expect(200).json
    assert (updated["status"], updated["trigger"]["name"]) == ("inactive", "fickle")
    node.request("POST", f"{OWN}/rules/fickle-rule", {"status": "active"}).expect(200)
    node.delete("triggers/fickle").expect(200)
    assert node.get("rules/fickle-rule").json["status"] == "inactive"


def test_a_rule_cannot_reach_into_another_namespace(node):
    key = node.new_namespace("outsider")
    wire(node, "private")
    node.write("triggers/own", key=key).expect(200)
    for trigger in ("/guest/private", "own"):
        rule = {"trigger": trigger, "action": "/guest/private-action"}
        assert node.write("rules/spy", rule, key).status == 403
    order = {"triggerName": "/guest/private", "cron": "* * * * * *"}
    assert node.request("POST", f"{FEEDS}/alarm", order, key).status == 403


def test_a_periodic_trigger_fires_its_count_across_a_crash(start_node):
    node = start_node()
    wire(node, "tick")
    settings = {"cron": "* * * * * *", "maxTriggers": "3", "trigger_payload": {"n": 1}}
    feed(node, "alarm", "tick", **settings).expect(200)
    eventually(lambda: results(node, "tick"))
    node.crash()
    node.start()
    eventually(lambda: not feed(node, "alarm", "tick", "READ").json["status"]["active"])
    time.sleep(1.2)
    assert results(node, "tick") == [{"n": 1}] * 3


def test_a_single_firing_can_take_its_trigger_and_rules_with_it(node):
    wire(node, "once")
    date = int(time.time() * 1000) + 500
    feed(node, "once", "once", date=date, deleteAfterFire="rules").expect(200)
    eventually(lambda: node.get("triggers/once").status == 404)
    assert eventually(lambda: results(node, "once")) == [{}]
    assert node.get("activations?name=once").json[0]["start"] >= date
    assert node.get("rules/once-rule").status == 404


def test_updates_at_the_due_moment_lose_no_firing(node):
    wire(node, "busy")
    feed(node, "alarm", "busy", cron="* * * * * *", maxTriggers=3).expect(200)
    while len(starts := [each["start"] for each in node.get("activations?name=busy").json]) < 3:
        node.write("triggers/busy")
    assert starts[0] // 1000 - starts[2] // 1000 == 2


def test_a_single_firing_becomes_periodic_and_a_bad_update_changes_nothing(node):
    node.cli("trigger", "create", "shift", "--at", "January 31, 2100 09:00:00", "-a", "owner", "me")
    node.cli("trigger", "update", "shift", "--every", 5)
    config = json.loads(node.cli("trigger", "schedule", "shift").stdout)["config"]
    assert (config["startDate"] < "2100", "remainingTriggers" in config) == (True, False)
    before = node.get("triggers/shift").json
    assert [annotation(before, key) for key in ("owner", "feed")] == [
        "me",
        "/whisk.system/alarms/interval",
    ]
    node.cli("trigger", "update", "shift", "--cron", "bad", "-p", "a", 1, check=False)
    assert node.get("triggers/shift").json == before


def test_a_schedule_is_paused_resumed_and_removed(node):
    wire(node, "slow")
    start = "2100-01-01T09:00:00Z"
    status = feed(node, "interval", "slow", minutes=5, startDate=start).json["status"]
    assert status == {"active": True, "nextFiring": start}
    events = ("PAUSE", "UNPAUSE", "DELETE")
    states = [feed(node, "interval", "slow", event).json["status"]["active"] for event in events]
    assert states == [False, True, False]


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("alarm", {}, "'cron' is not valid: it is missing"),
        ("alarm", {"cron": "* * *"}, "3 fields"),
        ("alarm", {"cron": "0 61 * * *"}, 'in "61"'),
        ("alarm", {"cron": "0 0 30 2 *"}, "never fire"),
        ("alarm", {"cron": "* * * * *", "timezone": "Mars/Olympus"}, "Mars/Olympus"),
        ("alarm", {"cron": "* * * * *", "stopDate": "2001-01-01"}, "never fire"),
        ("interval", {"minutes": 0}, "above 0"),
        ("once", {"date": "soon"}, "write it like"),
        ("once", {"date": 5}, "in the future"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(node, kind, settings, cause):
    node.write("triggers/unscheduled").expect(200)
    assert cause in feed(node, kind, "unscheduled", **settings).expect(400).json["error"]


def test_trigger_and_rule_commands(node):
    node.deploy("daily-action", ECHO)
    node.cli("trigger", "create", "daily", "--cron", "0 9 1 1 *", "--timezone", "Europe/Oslo")
    schedule = json.loads(node.cli("trigger", "schedule", "daily").stdout)
    assert schedule["status"]["nextFiring"].endswith("-01-01T08:00:00Z")
    assert "no active rule" in node.cli("trigger", "fire", "daily").stdout
    node.cli("rule", "create", "daily-rule", "daily", "daily-action")
    node.cli("rule", "disable", "daily-rule")
    assert node.cli("rule", "list", "-l", 1).stdout.split()[-1] == "inactive"
    node.cli("rule", "enable", "daily-rule")
    node.cli("trigger", "update", "daily", "-p", "a", 1)
    assert "triggered daily" in node.cli("trigger", "fire", "daily", "-p", "b", 2).stdout
    assert eventually(lambda: results(node, "daily")) == [{"a": 1, "b": 2}]
    assert json.loads(node.cli("trigger", "schedule", "daily").stdout) == schedule
    node.cli("rule", "delete", "daily-rule")
    node.cli("trigger", "delete", "daily")

    refused = node.cli("trigger", "create", "typo", "--cron", "nine", check=False)
    assert "needs 5" in refused.stderr
    assert node.get("triggers/typo").status == 404
