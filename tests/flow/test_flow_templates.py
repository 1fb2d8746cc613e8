"""T1 to T12 against peers that share no code with them, and the example service."""

import gzip
import http.server
import os
import socket
import subprocess
import threading

import pytest
from support import eventually
from support.flow import (
    KEY,
    TEXT,
    End,
    compile_schema,
    complaint,
    failure,
    message_class,
    open_flow,
    read_rpc,
    rpc,
    seal,
    skip_without_io_uring,
    tcp_pair,
    through,
    unseal,
)

from manx_tools.node import ROOT
from manxflow import Framing, Status


@pytest.fixture(scope="module")
def envelope(tmp_path_factory):
    output = tmp_path_factory.mktemp("envelope") / "envelope.pb"
    return message_class(
        compile_schema(ROOT / "accel/traces/envelope.proto", output), "manx.flow.Envelope"
    )


@pytest.fixture(params=[0, "1G"], ids=["queued", "inline"])
def flow(request):
    skip_without_io_uring()
    with open_flow(inline_bytes=request.param) as flow:
        yield flow


def attach(flow, name, answer):
    ours, theirs = tcp_pair()
    flow.connect(name, theirs)
    End(ours).answer_with(lambda sealed: seal(answer(unseal(sealed))))


@pytest.fixture
def stores(flow, envelope):
    """What the cache and the database hold: each key's body as it travels, and its flag."""
    held = {"cache": {}, "database": {}}

    def answer(entries, wire):
        asked = envelope.FromString(wire)
        reply = envelope(key=asked.key, error="it is read-only" * (asked.key == "locked"))
        if asked.op == "write":
            entries[asked.key] = asked.body, asked.compressed
        elif asked.key in entries:
            reply.body, reply.compressed = entries[asked.key]
            reply.found = True
        return reply.SerializeToString()

    for name, entries in held.items():
        attach(flow, name, lambda wire, entries=entries: answer(entries, wire))
    return held


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_request_comes_by_t1_and_is_answered_by_t2_or_t3(flow, envelope, is_compressed):
    ours, theirs = tcp_pair()
    flow["T1"].serve(theirs)
    client = End(ours)
    asked = envelope(body=gzip.compress(TEXT) if is_compressed else TEXT, compressed=is_compressed)
    client.send(seal(rpc(0, 77, asked.SerializeToString(), b"shout")), 5)
    call = flow.wait(0, 9)
    assert (call.method, call.value["body"]) == ("shout", TEXT)

    flow["T3" if is_compressed else "T2"].run({"body": TEXT.upper()}, origin=call.origin)
    data, tag = client.receive()
    kind, number, _, payload = read_rpc(unseal(data))
    reply = envelope.FromString(payload)
    assert (tag, kind, number, reply.compressed) == (5, 1, 77, is_compressed)
    assert (gzip.decompress(reply.body) if is_compressed else reply.body) == TEXT.upper()


@pytest.mark.parametrize("is_compressed", [False, True])
def test_t8_writes_and_t4_reads_through_the_cache(flow, stores, is_compressed):
    flow["T8"].run({"op": "write", "key": "k", "body": TEXT, "compressed": is_compressed})
    assert (len(stores["database"]["k"][0]) < len(TEXT)) == is_compressed
    assert flow["T4"].run({"op": "read", "key": "k"})["body"] == TEXT
    eventually(lambda: stores["cache"].get("k") == stores["database"]["k"])
    stores["database"].clear()
    assert flow["T4"].run({"op": "read", "key": "k"})["body"] == TEXT


def test_t6_and_t7_report_what_the_database_refuses(flow, stores):
    assert "no such key" in str(failure(flow["T4"], {"op": "read", "key": "absent"}))
    assert "it is read-only" in str(failure(flow["T8"], {"op": "write", "key": "locked"}))


def test_t9_calls_a_service_and_t10_takes_only_its_reply(flow, envelope):
    def answer(frame):
        _, call, method, payload = read_rpc(frame)
        body = gzip.compress(gzip.decompress(envelope.FromString(payload).body).upper())
        good = envelope(body=body, compressed=True).SerializeToString()
        return {
            b"upper": rpc(1, call, good),
            b"replayed": rpc(1, call - 1, good),
            b"thrown": rpc(2, call, b"it threw"),
            b"declined": rpc(1, call, envelope(error="it declined").SerializeToString()),
        }[method]

    attach(flow, "service", answer)
    call = {"body": TEXT, "compressed": True}
    assert flow["T9"].run(call, method="upper")["body"] == TEXT.upper()
    assert failure(flow["T9"], call, method="replayed").status == Status.CORRUPT
    assert "it threw" in str(failure(flow["T9"], call, method="thrown"))
    assert "it declined" in str(failure(flow["T9"], call, method="declined"))


class Shouting(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
        reply = gzip.compress(self.path.encode() + body.upper())
        self.send_response(201)
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


def test_t11_and_t12_speak_http_sealed_and_a_trace_without_the_cipher_speaks_it_plainly(flow):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Shouting) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        flow.connect("origin", socket.create_connection(server.server_address), Framing.HTTP)
        relay = flow.define("relay", "send to=origin", "receive")
        attach(flow, "web", relay.run)
        for _ in range(2):
            reply = flow["T11"].run({"path": "/a", "body": TEXT, "compressed": True})
            assert (reply["status"], reply["body"]) == (201, b"/a" + TEXT.upper())
        flow.close()
        server.shutdown()


def test_the_example_service_builds_with_pkg_config_and_answers(tmp_path):
    skip_without_io_uring()
    example, library = ROOT / "examples/rpc", ROOT / "build/lib"
    env = {**os.environ, "PKG_CONFIG_PATH": f"{library}/pkgconfig", "LD_LIBRARY_PATH": str(library)}
    flags = subprocess.check_output(
        ["pkg-config", "--cflags", "--libs", "manxflow"], env=env, text=True
    )
    subprocess.run(
        ["cc", example / "service.c", *flags.split(), "-o", tmp_path / "service"], check=True
    )
    (tmp_path / "key").write_bytes(KEY)
    (tmp_path / "wrong").write_bytes(bytes(32))
    with subprocess.Popen(
        [tmp_path / "service", "0", tmp_path / "key"], stderr=subprocess.PIPE, env=env
    ) as service:
        try:
            peer = ("--connect", "service=" + service.stderr.readline().split()[-1].decode())
            call, keyed = example / "call.flow", (*peer, "--key", tmp_path / "key")
            assert "refused" in complaint(
                "run", call, *peer, "--key", tmp_path / "wrong", "--method", "upper"
            )
            assert through(call, TEXT, *keyed, "--method", "upper") == TEXT.upper()
            assert through(call, b"four", *keyed, "--method", "length") == b"4"
            assert "no such method" in complaint("run", call, *keyed, "--method", "lower")
        finally:
            service.kill()
