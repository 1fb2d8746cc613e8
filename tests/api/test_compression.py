"""The server compresses large responses and stored code, and expands requests."""

import base64
import contextlib
import gzip
import json
import random
import sqlite3
import subprocess

import pytest
from support import ECHO, manx, pairs

from manx_tools.node import basic, exchange, result_path

REPLY = "/api/v1/web/guest/default/reply"
LARGE = {"rows": [f"row {number}" for number in range(5000)]}


def zstd(data, *flags):
    return subprocess.run(["zstd", *flags], input=data, capture_output=True, check=True).stdout


@pytest.fixture(scope="module", autouse=True)
def _actions(node):
    node.deploy("echo", ECHO)
    node.deploy("web", ECHO, annotations=pairs(web_export=True, raw_http=True))
    node.deploy(
        "reply", "def main(args):\n    return args['reply']\n", annotations=pairs(web_export=True)
    )


def call(node, body, path=None, **headers):
    headers = {name.replace("_", "-").title(): value for name, value in headers.items()}
    return exchange(
        node.port,
        "POST",
        path or result_path("echo"),
        body,
        {"Authorization": basic(node.key), **headers},
    )


@pytest.mark.parametrize(
    ("accepted", "coding"),
    [
        ("gzip", "gzip"),
        ("deflate, GZIP , br", "gzip"),
        ("gzip, zstd", "zstd"),
        ("zstd;q=0.5, gzip; q=0.8", "gzip"),
        ("*", "gzip"),
        ("gzip;q=0, *", None),
        ("gzip;q=0.1, identity", None),
        ("br", None),
        ("", None),
    ],
)
def test_a_large_response_comes_as_the_client_prefers(node, accepted, coding):
    reply = call(node, LARGE, accept_encoding=accepted).expect(200)
    expand = {"gzip": gzip.decompress, "zstd": lambda data: zstd(data, "-d"), None: bytes}[coding]
    assert (reply.headers["Content-Encoding"], reply.headers["Vary"]) == (coding, "Accept-Encoding")
    assert json.loads(expand(reply.body)) == LARGE


def test_small_responses_stay_plain_and_the_setting_moves_the_line(node, start_node):
    assert call(node, {"a": "a" * 999}, accept_encoding="gzip").headers["Content-Encoding"] is None
    for setting, coding in [(100, "gzip"), (0, None)]:
        other = start_node(f"server.compress_bytes = {setting}\nserver.flow = ['threads=1']")
        other.deploy("echo", ECHO)
        assert (
            call(other, {"a": "a" * 999}, accept_encoding="gzip").headers["Content-Encoding"]
            == coding
        )


def test_a_web_actions_own_headers_are_respected(node):
    def visit(**headers):
        text = "text " * 9000
        body = base64.b64encode(text.encode()).decode() if "image" in str(headers) else text
        headers = {"Content-Type": "text/plain", "ETag": '"v1"', **headers}
        reply = {"reply": {"headers": headers, "body": body}}
        seen = exchange(node.port, "POST", REPLY, reply, {"Accept-Encoding": "gzip"}).expect(200)
        return seen.headers["Content-Encoding"], seen.headers["ETag"]

    assert visit() == ("gzip", 'W/"v1"')
    assert visit(**{"Cache-Control": "private, no-transform"}) == (None, '"v1"')
    assert visit(**{"Content-Type": "image/png"}) == (None, '"v1"')
    assert visit(**{"Content-Encoding": "br"}) == ("br", '"v1"')


@pytest.mark.parametrize(
    ("sent", "returned", "coding"),
    [
        ({"Cookie": "session=1"}, {}, None),
        ({"Authorization": "Basic YTpi"}, {}, None),
        ({}, {"Set-Cookie": "session=1"}, None),
        ({"Cookie": "session=1"}, {"Cache-Control": "max-age=60, public"}, "gzip"),
    ],
)
def test_a_page_that_may_hold_a_visitors_secret_is_not_compressed(node, sent, returned, coding):
    reply = {"reply": {"headers": returned, "body": "text " * 9000}}
    seen = exchange(node.port, "POST", REPLY, reply, {"Accept-Encoding": "gzip", **sent})
    assert (seen.status, seen.headers["Content-Encoding"]) == (200, coding)


@pytest.mark.parametrize(("coding", "pack"), [("gzip", gzip.compress), ("zstd", zstd)])
def test_a_compressed_request_is_expanded_within_the_limit(node, coding, pack):
    plain = json.dumps(LARGE).encode()
    assert call(node, pack(plain), content_encoding=coding).json == LARGE
    assert call(node, plain, content_encoding=coding).json == LARGE
    damaged = call(node, pack(plain)[:-5], content_encoding=coding)
    assert (damaged.status, f"not sound {coding}" in damaged.json["error"]) == (400, True)
    assert call(node, pack(b" " * (50 << 20) + b"{}"), content_encoding=coding).status == 413
    path = "/api/v1/web/guest/default/web.json"
    raw = call(
        node, pack(plain), path, content_encoding=coding, content_type="application/octet-stream"
    )
    assert base64.b64decode(raw.json["__ow_body"])[10:] == pack(plain)[10:]


def test_code_is_stored_compressed_where_that_helps(start_node):
    node = start_node()
    noise = base64.b85encode(random.Random(1).randbytes(20)).decode()
    codes = {"large": ECHO + "# a comment\n" * 50_000, "small": f"{ECHO}# {noise}"}
    for name, code in codes.items():
        node.deploy(name, code)
    node.stop()
    with contextlib.closing(sqlite3.connect(node.data_dir / "entities.db")) as database:
        stored = dict(database.execute("SELECT coding, content FROM code"))
    assert (zstd(stored["zstd"], "-d").decode(), stored[None].decode()) == tuple(codes.values())
    node.start()
    for name, code in codes.items():
        assert (node.get(f"actions/{name}").json["exec"]["code"], node.result(name)) == (code, {})


def test_a_bad_flow_setting_is_named(tmp_path):
    (tmp_path / "a.toml").write_text("server.flow = ['treads=1']")
    for command in (
        ["config", "check"],
        ["serve", "--listen", "127.0.0.1:0", "--data-dir", tmp_path, "--config"],
    ):
        done = manx(*command, tmp_path / "a.toml", check=False)
        assert (done.returncode, "treads=1" in done.stdout + done.stderr) == (1, True)
