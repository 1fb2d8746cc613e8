"""Every operation of OpenWhisk's Swagger file, with each status that it lists.

The file also lists 500 for every read and 202 for `setState`. Reads from memory cannot fail, and a
rule's state has changed by the time of the reply, so the node never sends those.
"""

import contextlib
import resource
import socket
import sqlite3

import pytest
from support import ECHO, TestNode, at_once, pairs

from manx_tools.node import OWN, basic

CODE = {"exec": {"kind": "python:3", "code": ECHO}}
RULE = {"trigger": "/_/wired", "action": "/_/echo"}
HUGE = {"annotations": pairs(a="x" * 1_100_000)}
OTHER = "/api/v1/namespaces/team"
ENTITY = {"namespace", "name", "version", "publish"}
ACTION = ENTITY | {"exec", "limits"}
BRIEF_RECORD = ENTITY | {"activationId", "start"}
RECORD = BRIEF_RECORD | {"subject", "response", "logs"}
RULE_FIELDS = ENTITY | {"trigger", "action"}
ID = {"activationId"}
NO_RECORD = f"activations/{'0' * 32}"


def action_operations(suffix, folder):
    at = f"actions/{folder}"
    return {
        f"getAction{suffix}ByName": [
            (200, "GET", f"{at}echo?code=false", None, ACTION),
            (403, "GET", f"{OTHER}/{at}echo"),
            (404, "GET", f"{at}missing"),
        ],
        f"updateAction{suffix}": [
            (200, "PUT", f"{at}written?overwrite=true", CODE, ACTION),
            (400, "PUT", f"{at}bad", {"exec": {"kind": "blackbox", "image": "a/b"}}),
            (403, "PUT", f"{OTHER}/{at}echo", CODE),
            (409, "PUT", f"{at}echo", CODE),
            (413, "PUT", f"{at}big", CODE | HUGE),
        ],
        f"deleteAction{suffix}": [
            (200, "DELETE", f"{at}doomed", None, ACTION),
            (400, "DELETE", "actions/bound/echo" if folder else "actions/%3Cbad%3E"),
            (403, "DELETE", f"{OTHER}/{at}echo"),
            (404, "DELETE", f"{at}missing"),
            *([] if folder else [(409, "DELETE", "actions/wired")]),
        ],
        f"invokeAction{suffix}": [
            (200, "POST", f"{at}echo?blocking=true", {}, RECORD),
            (202, "POST", f"{at}echo", {}, ID),
            (403, "POST", f"{OTHER}/{at}echo"),
            (404, "POST", f"{at}missing"),
            (502, "POST", f"{at}echo?blocking=true", {"error": "no"}, RECORD),
        ],
    }


# Each case is a status, a method, a path, a body, and the fields that the reply must have.
OPERATIONS = {
    "getAllNamespaces": [(200, "GET", "/api/v1/namespaces")],
    "getLimits": [(200, "GET", "limits", None, {"invocationsPerMinute", "allowedKinds"})],
    "getAllActions": [(200, "GET", "actions?limit=3&skip=1", None, ACTION)],
    **action_operations("", ""),
    **action_operations("InPackage", "tools/"),
    "getAllRules": [(200, "GET", "rules?limit=1", None, RULE_FIELDS)],
    "getRuleByName": [(200, "GET", "rules/wire", None, RULE_FIELDS), (404, "GET", "rules/missing")],
    "updateRule": [
        (200, "PUT", "rules/written-rule?overwrite=true", RULE, RULE_FIELDS),
        (400, "PUT", "rules/bad", {"trigger": "/_/wired"}),
        (404, "PUT", "rules/bad", RULE | {"action": "/_/missing"}),
        (409, "PUT", "rules/wire", RULE),
        (413, "PUT", "rules/big", RULE | HUGE),
    ],
    "deleteRule": [
        (200, "DELETE", "rules/doomed-rule", None, RULE_FIELDS),
        (404, "DELETE", "rules/missing"),
    ],
    "setState": [
        (200, "POST", "rules/switch", {"status": "inactive"}),
        (400, "POST", "rules/switch", {"status": "asleep"}),
        (404, "POST", "rules/missing", {"status": "active"}),
    ],
    "getAllTriggers": [(200, "GET", "triggers?limit=1", None, ENTITY)],
    "getTriggerByName": [
        (200, "GET", "triggers/wired", None, ENTITY | {"rules"}),
        (404, "GET", "triggers/missing"),
    ],
    "updateTrigger": [
        (200, "PUT", "triggers/written-trigger?overwrite=true", {}, ENTITY),
        (400, "PUT", "triggers/bad", {"parameters": 1}),
        (409, "PUT", "triggers/wired", {}),
        (413, "PUT", "triggers/big", HUGE),
    ],
    "deleteTrigger": [
        (200, "DELETE", "triggers/doomed-trigger", None, ENTITY),
        (404, "DELETE", "triggers/missing"),
    ],
    "fireTrigger": [
        (202, "POST", "triggers/wired", {}, ID),
        (204, "POST", "triggers/loose"),
        (404, "POST", "triggers/missing"),
    ],
    "getAllPackages": [(200, "GET", "packages?limit=2", None, ENTITY)],
    "getPackageByName": [
        (200, "GET", "packages/tools", None, ENTITY | {"actions", "feeds"}),
        (403, "GET", f"{OTHER}/packages/tools"),
        (404, "GET", "packages/missing"),
        (409, "GET", "packages/echo"),
    ],
    "updatePackage": [
        (200, "PUT", "packages/written-package?overwrite=true", {}, ENTITY),
        (400, "PUT", "packages/bad", {"binding": {"namespace": "_", "name": "missing"}}),
        (403, "PUT", "packages/bad", {"binding": {"namespace": "team", "name": "tools"}}),
        (409, "PUT", "packages/tools", {}),
        (413, "PUT", "packages/big", HUGE),
    ],
    "deletePackage": [
        (200, "DELETE", "packages/doomed-package", None, ENTITY),
        (404, "DELETE", "packages/missing"),
        (409, "DELETE", "packages/tools"),
    ],
    "getActivations": [(200, "GET", "activations?name=echo&since=1", None, BRIEF_RECORD)],
    "getActivationById": [(200, "GET", "activations/{id}", None, RECORD), (404, "GET", NO_RECORD)],
    "getActivationLogs": [
        (200, "GET", "activations/{id}/logs", None, {"logs"}),
        (404, "GET", f"{NO_RECORD}/logs"),
    ],
    "getActivationResult": [
        (200, "GET", "activations/{id}/result", None, {"status", "result", "success"}),
        (404, "GET", f"{NO_RECORD}/result"),
    ],
}
INVOCATIONS = ["actions/echo", "actions/tools/echo", "triggers/wired"]


def furnish(node):
    team = node.new_namespace("team")
    for key in (None, team):
        node.write("packages/tools", key=key).expect(200)
        for name in ("echo", "doomed", "tools/echo", "tools/doomed"):
            node.write(f"actions/{name}", CODE, key).expect(200)
    node.write("packages/bound", {"binding": {"namespace": "_", "name": "tools"}}).expect(200)
    node.write("packages/doomed-package").expect(200)
    for name in ("wired", "loose", "doomed-trigger"):
        node.write(f"triggers/{name}").expect(200)
    for name in ("wire", "switch", "doomed-rule"):
        node.write(f"rules/{name}", RULE).expect(200)
    node.recorded = node.invoke("echo").json["activationId"]
    return node


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with TestNode(tmp_path_factory.mktemp("node"), "server.stall_seconds = 1") as started:
        yield furnish(started)


def send(node, method, path, body=None, _fields=None, key=None):
    path = path.format(id=node.recorded)
    return node.request(method, path if path.startswith("/") else f"{OWN}/{path}", body, key)


def assert_error(reply, status):
    assert (reply.status, set(reply.json)) == (status, {"error", "code"})


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_gives_each_of_its_statuses(node, operation):
    for key in ("", "nobody:nothing"):
        assert_error(send(node, *OPERATIONS[operation][0][1:], key=key), 401)
    for status, *request in OPERATIONS[operation]:
        reply = send(node, *request)
        assert reply.status == status, (request[:2], reply.body)
        if len(request) == 4:
            documents = reply.json if isinstance(reply.json, list) else [reply.json]
            assert documents
            assert all(request[3] <= set(document) for document in documents), reply.body
        elif status >= 400:
            assert_error(reply, status)


def test_listing_the_packages_of_another_namespace_with_none_shared_is_forbidden(node):
    assert_error(node.request("GET", f"{OTHER}/packages"), 403)


def test_a_delete_that_loses_a_race_with_an_update_is_a_conflict(node):
    def race(_):
        node.write("actions/tools/raced", CODE)
        return node.delete("actions/tools/raced").status

    statuses = set()
    for _ in range(50):
        statuses.update(at_once(race, range(8)))
        if 409 in statuses:
            break
    assert {200, 409} <= statuses <= {200, 404, 409}


def test_an_invocation_whose_body_stalls_times_out(node):
    def stall(path):
        with socket.create_connection(("127.0.0.1", node.port), timeout=20) as connection:
            head = f"POST {OWN}/{path} HTTP/1.1\r\nAuthorization: {basic(node.key)}\r\n"
            connection.sendall(f"{head}Content-Length: 2\r\n\r\n{{".encode())
            return connection.makefile().read().split()[1]

    assert at_once(stall, INVOCATIONS) == ["408"] * 3


def test_invocations_past_a_rate_are_refused(start_node):
    node = furnish(start_node("[limits]\ninvocations_per_minute = 1\nfires_per_minute = 1"))
    assert send(node, "POST", "triggers/loose").status == 204
    for path in INVOCATIONS:
        assert_error(send(node, "POST", path), 429)


def test_every_write_is_an_internal_error_while_the_disk_refuses(start_node):
    node = furnish(start_node())
    node.get("activations")
    limit = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (1, limit[1]))
    successes = [case for cases in OPERATIONS.values() for case in cases if case[0] in (200, 202)]
    writes = [case[1:] for case in successes if case[1] != "GET" and "blocking" not in case[2]]
    assert len(writes) == 14
    for request in writes:
        assert_error(send(node, *request), 500)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, limit)
    assert all(send(node, *request).status < 300 for request in writes)


def test_reads_of_a_damaged_store_are_internal_errors(start_node):
    node = furnish(start_node())
    node.get("activations")
    for file, table in (("entities.db", "code"), ("activations.db", "sources")):
        with contextlib.closing(sqlite3.connect(node.data_dir / file)) as database:
            database.execute(f"ALTER TABLE {table} RENAME TO lost")
    records = [f"activations{part}" for part in ("", "/{id}", "/{id}/logs", "/{id}/result")]
    for path in ("actions/echo", "actions/tools/echo", *records):
        assert_error(send(node, "GET", path), 500)


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "POST"])
def test_a_web_action_takes_each_method(node, method):
    node.write("actions/tools/web", CODE | {"annotations": pairs(web_export=True)}).expect(200)
    reply = node.request(method, "/api/v1/web/guest/tools/web.json", key="").expect(200)
    assert reply.json["__ow_method"] == method.lower()
    assert_error(node.request(method, "/api/v1/web/guest/tools/echo.json", key=""), 404)
