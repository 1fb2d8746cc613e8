"""HTTP/1.1 as clients and proxies really send it, on connections that are used again."""

import http.client
import json
import socket
import time

import pytest
from support import ECHO, GATED, eventually

from manx_tools.node import basic, result_path


@pytest.fixture(scope="module", autouse=True)
def deployed(node):
    node.deploy("echo", ECHO)


@pytest.fixture
def link(node):
    with socket.create_connection(("127.0.0.1", node.port), timeout=20) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection


def head(node, *fields, name="echo", key=None, version="1.1"):
    lines = [f"POST {result_path(name)} HTTP/{version}", f"Authorization: {basic(key or node.key)}"]
    return "\r\n".join([*lines, *fields, "", ""]).encode()


def call(node, body=b"{}", **how):
    return head(node, f"Content-Length: {len(body)}", **how) + body


def reply(link):
    response = http.client.HTTPResponse(link)
    response.begin()
    return response.status, response.read()


def rest_of(link):
    return b"".join(iter(lambda: link.recv(1 << 16), b""))


CHUNKS = b'3;note=x\r\n{"a\r\nA\r\n":[1,2,34]\r\n1\r\n}\r\n0\r\nTrailer: yes\r\n\r\n'


def test_a_request_reads_the_same_a_byte_at_a_time_and_in_chunks(node, link):
    for request in (
        head(node, "Transfer-Encoding: chunked") + CHUNKS,
        call(node, b'{"a":[1,2,34]}'),
    ):
        for byte in request:
            link.send(bytes([byte]))
            time.sleep(0.0002)
        assert reply(link) == (200, b'{"a":[1,2,34]}')


def test_pipelined_requests_are_answered_in_order_past_an_unread_body(node, link):
    refused = call(node, call(node, b'{"smuggled":1}'), key="no:key")
    last = head(node, "Connection: close")
    link.sendall(call(node, b'{"n":1}') + refused + call(node, b'{"n":2}') + last)
    replies = rest_of(link).split(b"HTTP/1.1 ")[1:]
    assert [it[:3] for it in replies] == [b"200", b"401", b"200", b"200"]
    assert (replies[0][-7:], replies[2][-7:]) == (b'{"n":1}', b'{"n":2}')


@pytest.mark.parametrize(
    ("fields", "body", "status"),
    [
        (["Content-Length: 2", "Content-Length: 3"], b"{} ", 400),
        (["Content-Length: 5", "Transfer-Encoding: chunked"], b"0\r\n\r\n", 400),
        (["Content-Length : 2"], b"{}", 400),
        (["Transfer-Encoding: chunked"], b"2\n{}\n0\n\n", 400),
        (["Transfer-Encoding: chunked"], b"2\r\n{}x\r\n0\r\n\r\n", 400),
        (["Transfer-Encoding: chunked"], b"f" * 17 + b"\r\n", 400),
        (["Transfer-Encoding: chunked"], b"0\r\n" + b"A: b\r\n" * 5000 + b"\r\n", 400),
        ([f"Field{n}: x" for n in range(101)], b"", 431),
        (["Long: " + "x" * 300_000], b"", 431),
    ],
    ids=range(9),
)
def test_a_request_whose_end_is_in_doubt_ends_its_connection(node, link, fields, body, status):
    link.sendall(head(node, *fields) + body + call(node))
    received = rest_of(link)
    assert (received.count(b"HTTP/1.1 "), int(received[9:12])) == (1, status)


def test_a_withheld_body_is_asked_for_only_if_it_is_wanted(node, link):
    fields = ("Expect: 100-continue", "Content-Length: 2")
    link.sendall(head(node, *fields))
    assert link.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    link.sendall(b"{}")
    assert reply(link) == (200, b"{}")
    link.sendall(head(node, *fields, key="no:key"))
    assert rest_of(link).startswith(b"HTTP/1.1 401")


def test_http_1_0_closes_unless_it_asks_not_to_and_a_head_has_no_body(node, link):
    link.sendall(head(node, "Connection: keep-alive", version="1.0"))
    assert reply(link) == (200, b"{}")
    link.sendall(b"HEAD /healthz HTTP/1.0\r\n\r\n")
    received = rest_of(link)
    assert (b"content-length: 15\r\n" in received, received[-4:]) == (True, b"\r\n\r\n")


def test_a_repeated_request_sees_each_change_of_its_action_and_of_its_key(node, link):
    key = node.new_namespace("team")

    def twice(key):
        answers = []
        for _ in range(2):
            link.sendall(call(node, name="changes", key=key))
            status, body = reply(link)
            answers.append(json.loads(body)[0] if status == 200 else status)
        return answers

    for version in (1, 2):
        node.deploy("changes", f"def main(args): return [{version}]")
        assert twice(node.key) == [version] * 2
    assert (twice(key), twice(node.key), twice(node.key[:-1])) == ([404] * 2, [2] * 2, [401] * 2)
    code = {"exec": {"kind": "python:3", "code": "def main(args): return [3]"}}
    node.write("actions/changes", code, key).expect(200)
    newer = node.cli("key", "create", "--apihost", node.url, "--auth", key).stdout.strip()
    assert twice(key) == [3] * 2
    node.cli("key", "revoke", key.partition(":")[0], "--apihost", node.url, "--auth", newer)
    assert (twice(key), twice(newer)) == ([401] * 2, [3] * 2)
    node.request("DELETE", "/api/v1/namespaces/_/actions/changes", key=newer).expect(200)
    assert twice(newer) == [404] * 2


def test_a_client_that_hangs_up_frees_its_connection_while_its_call_goes_on(node, link, tmp_path):
    node.deploy("gated", GATED)
    gate = {"started": str(tmp_path / "started"), "gate": str(tmp_path / "gate")}
    link.sendall(call(node, json.dumps(gate).encode(), name="gated"))
    link.shutdown(socket.SHUT_WR)
    assert rest_of(link) == b""
    (tmp_path / "gate").touch()
    eventually(lambda: node.get("activations?name=gated").json)
