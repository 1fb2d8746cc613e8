"""Bad requests get OpenWhisk's status and a message that names the cause."""

import base64
import copy
import io
import socket
import struct
import zipfile

import pytest
from support import ECHO, OWN, manx, pairs, zip_bytes, zipped

from manx_tools.node import basic

EXEC = {"kind": "python:3", "code": ECHO}
MAIN = {"__main__.py": ECHO}


def assert_refused(reply, status, words):
    assert (reply.status, reply.json.keys()) == (status, {"error", "code"}), reply.body[:300]
    assert words in reply.json["error"]


@pytest.fixture(scope="module", autouse=True)
def echo(node):
    node.deploy("echo", ECHO)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"a": ', 400, "line 1 column"),
        (b'{"a": NaN}', 400, "malformed"),
        (b"{} {}", 400, "trailing"),
        (b"[1]", 400, "expected a JSON object"),
        (b'"text"', 400, "expected a JSON object"),
        (b'{"a": "\xff"}', 400, "UTF-8"),
        (b'{"a":' + b"[" * 100_000, 400, "nests deeper than 256"),
        (b'{"a":' + b"7" * 1_000_000 + b"}", 400, "more than 10000 digits"),
        (b'{"a":"' + b"x" * 2**20 + b'"}', 413, "> 1048576 bytes"),
        (b" " * 2**25, 413, "> 1048576 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_payloads(node, body, status, words):
    assert_refused(node.invoke("echo", body), status, words)


def test_a_payload_saved_with_a_byte_order_mark_is_read(node):
    assert node.result("echo", b'\xef\xbb\xbf{\r\n"a": 1\r\n}\r\n') == {"a": 1}


@pytest.mark.parametrize(
    ("head", "body"),
    [
        ("Content-Length: 99999999999", b""),
        ("Transfer-Encoding: chunked", (b"10000\r\n" + b" " * 0x10000 + b"\r\n") * 17),
    ],
    ids=["declared", "chunked"],
)
def test_an_oversized_body_is_refused_before_it_ends(node, head, body):
    with socket.create_connection(("127.0.0.1", node.port), timeout=5) as connection:
        start = f"POST {OWN}/actions/echo HTTP/1.1\r\nHost: x\r\nAuthorization: {basic(node.key)}"
        connection.sendall(f"{start}\r\n{head}\r\n\r\n".encode() + body)
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "malformed"),
        ([], 400, "expected a JSON object"),
        ({}, 400, "exec undefined"),
        ({"exec": {"kind": "python:3"}}, 400, "'code'"),
        ({"exec": {"kind": "blackbox", "image": "x"}}, 400, "'blackbox' is not supported"),
        ({"exec": {**EXEC, "kind": "python:3." + "0" * 9999}}, 413, "kind larger"),
        (b'{"parameters":[{"key":"a","value":' + b"7" * 10_001 + b"}]}", 400, "10000 digits"),
        ({"exec": EXEC, "parameters": {"a": 1}}, 400, "malformed"),
        ({"exec": EXEC, "version": "one"}, 400, "version"),
        ({"exec": EXEC, "limits": {"timeout": 99}}, 400, "100 to 300000 milliseconds"),
        ({"exec": EXEC, "limits": {"memory": 1}}, 400, "128 to 4096 MB"),
        ({"exec": EXEC, "limits": {"logs": -1}}, 400, "malformed"),
        ({"exec": EXEC, "annotations": pairs(share_import=1)}, 400, '"auto"'),
        ({"exec": EXEC, "parameters": [{"key": "a=", "value": 1, "init": True}]}, 400, "variable"),
        ({"exec": EXEC, "parameters": pairs(a="x" * 2**20)}, 413, "parameters larger"),
        ({"exec": {**EXEC, "code": "#" * (48 * 2**20 + 1)}}, 413, "code larger"),
    ],
    ids=lambda value: str(value)[:12] if isinstance(value, int | str) else "",
)
def test_bad_actions(node, body, status, words):
    assert_refused(node.put("bad", body), status, words)
    assert node.get("actions/bad").status == 404


@pytest.mark.parametrize(
    "name", ["%20a", "a%20", "-a", "a%2Fb", "%2E%2E", "a%22b", "%C3%A9", "a%00"]
)
def test_bad_names(node, name):
    assert_refused(node.request("PUT", f"{OWN}/actions/{name}", {"exec": EXEC}), 400, "illegal")


def test_the_longest_and_oddest_names(node):
    assert_refused(node.put("x" * 257, {"exec": EXEC}), 413, "longer than allowed")
    for name in ("x" * 256, "a b@c.d-e&f"):
        node.deploy(name, ECHO)
        assert node.result(name, {"a": 1}) == {"a": 1}


@pytest.mark.parametrize(
    ("request_line", "status", "words"),
    [
        ("POST actions/echo?blocking=maybe", 400, "'blocking'"),
        ("POST actions/echo?timeout=60001", 400, "up to 60000"),
        ("GET actions?limit=201", 400, "0 to 200"),
        ("GET actions?skip=-1", 400, "'skip'"),
        ("GET activations?since=yesterday", 400, "'since'"),
        ("GET activations?count=true&docs=true", 400, "'docs'"),
        ("GET activations/123", 400, "activation id"),
        (f"GET activations/{'f' * 32}", 404, "does not exist"),
        ("PUT actions/package/name", 404, "package /guest/package does not exist"),
        ("PATCH actions/echo", 405, "not allowed"),
        ("GET nothing", 404, "does not exist"),
    ],
)
def test_bad_routes_and_queries(node, request_line, status, words):
    method, path = request_line.split()
    assert_refused(node.request(method, f"{OWN}/{path}"), status, words)


@pytest.mark.parametrize(
    ("files", "links", "words"),
    [
        ({**MAIN, "../out": ""}, {}, "escapes"),
        ({**MAIN, "a/../../out": ""}, {}, "escapes"),
        ({**MAIN, "..\\out": ""}, {}, "escapes"),
        ({**MAIN, "/out": ""}, {}, "escapes"),
        (MAIN, {"link": "/"}, "escapes"),
        (MAIN, {"a/link": "../.."}, "escapes"),
        (MAIN, {"here": ".", "link": "here/.."}, "escapes"),
        ({**MAIN, "link/file": ""}, {"link": "."}, "inside a file or a link"),
        ({**MAIN, "./__main__.py": ""}, {}, "twice"),
        ({"main.py": ECHO}, {}, "no __main__.py"),
    ],
)
def test_bad_zips(node, files, links, words):
    assert_refused(node.put("zip", {"exec": {**EXEC, "code": zipped(files, links)}}), 400, words)


def put_zip(node, content):
    return node.put("zip", {"exec": {**EXEC, "code": base64.b64encode(content).decode()}})


def test_a_zip_that_expands_too_far_is_refused(node):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("__main__.py", ECHO)
        for number in range(9):
            archive.writestr(f"zeros{number}", bytes(2**26))
    assert_refused(put_zip(node, buffer.getvalue()), 413, "more than 512 MB")


def test_a_zips_implied_folders_and_its_blocks_count(node):
    deep = {f"{number}/{'d/' * 500}file": "" for number in range(300)}
    assert_refused(put_zip(node, zip_bytes(MAIN | deep)), 413, "65535 files and folders")
    # These are 5 MB short of the limit, until each is rounded up to whole blocks.
    small = {f"small{number}": "x" for number in range(2000)}
    large = {f"zeros{number}": bytes(39 * 2**20) for number in range(13)}
    assert_refused(put_zip(node, zip_bytes(MAIN | small | large)), 413, "more than 512 MB")


def test_a_zip_whose_entries_share_their_data_is_refused(node):
    # Empty blocks of deflate take time to read, and expand to nothing.
    nothing = b"\0\0\0\xff\xff" * 20_000 + b"\x03\0"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("__main__.py", ECHO)
        archive.writestr("nothing", nothing)
        shared = archive.filelist.pop()
        shared.compress_type, shared.file_size, shared.CRC = zipfile.ZIP_DEFLATED, 0, 0
        for number in range(100):
            archive.filelist.append(copy.copy(shared))
            archive.filelist[-1].filename = f"nothing{number}"
    assert_refused(put_zip(node, buffer.getvalue()), 400, "overlap")


def test_a_zip_that_lies_about_its_size_or_is_cut_short_is_refused(node):
    size = 12_345_678
    honest = zip_bytes({**MAIN, "zeros": bytes(size)})
    assert_refused(
        put_zip(node, honest.replace(struct.pack("<I", size), struct.pack("<I", 9))), 400, "damaged"
    )
    assert_refused(put_zip(node, honest[:-30]), 400, "not a valid zip")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "[records]\n\nmax_cuont = 5",
            "line 3: unknown key `max_cuont`; did you mean `max_count`?",
        ),
        ("[dispach]", "line 1: unknown key `dispach`; did you mean `dispatch`?"),
        (
            "[records]\nmax_count = 0",
            "line 2: invalid value: integer `0`, expected a nonzero whole",
        ),
        ("[server]\r\nlisten = 'nowhere'\r\n", "line 2: invalid socket address"),
        ("[server\n", "line 1"),
    ],
)
def test_a_bad_configuration_is_refused_before_anything_is_made(tmp_path, text, words):
    (tmp_path / "manx.toml").write_text(text)
    flags = ["--config", tmp_path / "manx.toml", "--data-dir", tmp_path / "data"]
    done = manx("serve", "--listen", "127.0.0.1:0", *flags, check=False)
    assert done.returncode == 1
    assert words in done.stderr
    assert not (tmp_path / "data").exists()


def test_a_configuration_saved_on_windows_is_read(start_node):
    node = start_node("\ufeff[dispatch]\r\n\r\ncores = 1\r\n")
    assert node.metric("manx_cores") == 1


def test_a_server_that_cannot_start_says_why(node, tmp_path):
    def failure(*flags):
        done = manx("serve", *flags, check=False)
        assert done.returncode == 1
        return done.stderr

    anywhere, fresh = ["--listen", "127.0.0.1:0"], ["--data-dir", tmp_path / "data"]
    assert "in use by another server" in failure(*anywhere, "--data-dir", node.data_dir)
    assert "cannot listen" in failure("--listen", f"127.0.0.1:{node.port}", *fresh)
    assert "--python" in failure(*anywhere, *fresh, "--python", tmp_path / "nothing")
    assert "not a Python" in failure(*anywhere, *fresh, "--python", "/bin/true")
    assert node.result("echo") == {}
