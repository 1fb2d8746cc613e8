"""Frames, waits and lost connections, on loopback."""

import json
import socket
import struct
import subprocess
import threading

import pytest
from support.flow import (
    TEXT,
    End,
    failure,
    open_flow,
    seal,
    skip_without_io_uring,
    tcp_pair,
    unseal,
)

from manx_tools.node import MANX
from manxflow import Framing, Status


@pytest.fixture
def flow():
    skip_without_io_uring()
    with open_flow(max_bytes="1M", tenant_limit=64) as flow:
        flow.define("echo", "receive", "decrypt", "encrypt", "send")
        flow.define("ask", "send to=peer", "receive")
        flow.define("ask briefly", "send to=peer timeout-ms=50", "receive timeout-ms=50")
        flow.define("answer", "send")
        yield flow


def client_of(trace, framing=Framing.TAGGED):
    ours, theirs = tcp_pair()
    trace.serve(theirs, framing)
    return End(ours, framing == Framing.TAGGED)


def peer_of(flow, framing=Framing.TAGGED):
    ours, theirs = tcp_pair()
    flow.connect("peer", theirs, framing)
    return End(ours, framing == Framing.TAGGED)


def test_frames_may_be_split_or_joined_anywhere(flow):
    client = client_of(flow["echo"])
    client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in client.frame(seal(b"slow"), 7):
        client.socket.send(bytes([byte]))
    client.socket.sendall(
        b"".join(client.frame(seal(TEXT[:size]), size) for size in (0, 300_000, 9))
    )
    client.socket.shutdown(socket.SHUT_WR)
    replies = {tag: unseal(data) for data, tag in (client.receive() for _ in range(4))}
    assert replies == {7: b"slow", 0: b"", 300_000: TEXT[:300_000], 9: TEXT[:9]}
    with pytest.raises(EOFError):
        client.receive()


@pytest.mark.parametrize("framing", [Framing.TAGGED, Framing.LENGTH])
def test_a_forged_or_oversized_frame_is_refused_alone(flow, framing):
    client = client_of(flow["echo"], framing)
    for tag, data in enumerate([seal(TEXT), b"forged" * 9, bytes(3 << 20), seal(b"fine")]):
        client.send(data, tag)
    replies = [client.receive() for _ in range(4)]
    replies.sort(key=lambda reply: reply[1])
    assert [data and unseal(data) for data, _ in replies] == [TEXT, None, None, b"fine"]
    errors = {result.error.status for _ in range(4) if (result := flow.wait(0, 9)).error}
    assert errors == {Status.CORRUPT, Status.TOO_LARGE}


def test_answers_without_tags_leave_in_the_order_of_their_requests(flow):
    client = client_of(flow["copy"], Framing.LENGTH)
    client.socket.sendall(b"".join(client.frame(b"%d" % number) for number in range(5)))
    for call in reversed([flow.wait(0, 9) for _ in range(5)]):
        flow["answer"].run(call.value, origin=call.origin)
    assert [int(client.receive()[0]) for _ in range(5)] == [0, 1, 2, 3, 4]


def test_an_answer_that_dropped_refusals_would_displace_closes_the_connection(flow):
    flow.define("open", "receive", "decrypt")
    client = client_of(flow["open"], Framing.LENGTH)
    frames = client.frame(seal(b"first")) + client.frame(b"forged" * 9) * 6000
    threading.Thread(target=client.socket.sendall, args=[frames]).start()
    (call,) = [result for _ in range(6001) if not (result := flow.wait(0, 9)).error]
    assert failure(flow["answer"], call.value, origin=call.origin).status == Status.DISCONNECTED
    with pytest.raises(EOFError):
        client.receive()


def test_a_flood_waits_in_the_socket_and_none_of_it_is_lost(flow):
    client, count = client_of(flow["copy"]), 3000
    frames = b"".join(client.frame(b"%2000d" % number) for number in range(count))
    threading.Thread(target=client.socket.sendall, args=[frames]).start()
    assert flow.wait(0, 9)
    assert flow["copy"].run(b"there is room for a response")
    assert {int(flow.wait(0, 9).value) for _ in range(count - 1)} == set(range(1, count))


def test_replies_find_their_requests_in_any_order(flow):
    peer = peer_of(flow)
    for number in range(20):
        flow["ask"].submit(b"%d" % number, number)
    for data, tag in reversed([peer.receive() for _ in range(20)]):
        peer.send(data + b"0", tag)
    assert all(
        int(result.value) == 10 * result.context for result in [flow.wait(0, 9) for _ in range(20)]
    )


@pytest.mark.parametrize("framing", [Framing.TAGGED, Framing.LENGTH])
def test_a_late_reply_is_not_taken_for_the_next(flow, framing):
    peer = peer_of(flow, framing)
    error = failure(flow["ask briefly"], b"first")
    assert (error.status, "`receive timeout-ms=50`" in str(error)) == (Status.TIMED_OUT, True)
    peer.answer_with(bytes.upper)
    assert flow["ask"].run(b"second") == b"SECOND"


def test_a_peer_that_does_not_read_makes_sends_time_out(flow):
    peer = peer_of(flow)
    errors = [str(failure(flow["ask briefly"], bytes(1 << 20))) for _ in range(20)]
    assert "could not be sent" in errors[-1]
    peer.close()


def test_a_lost_peer_fails_its_requests_and_can_be_replaced(flow):
    peer = peer_of(flow)
    flow["ask"].submit(b"")
    peer.receive()
    peer.close()
    assert flow.wait(0, 9).error.status == Status.DISCONNECTED
    assert "no peer named peer" in str(failure(flow["ask"], b""))
    peer_of(flow).answer_with(bytes.upper)
    assert flow["ask"].run(b"back") == b"BACK"


def test_an_answer_never_goes_to_a_later_client(flow):
    client = client_of(flow["copy"])
    client.send(b"")
    call = flow.wait(0, 9)
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()
    later = client_of(flow["echo"])
    later.send(seal(b"mine"))
    assert unseal(later.receive()[0]) == b"mine"
    assert "the client has gone" in str(failure(flow["answer"], b"", origin=call.origin))
    assert "no origin" in str(failure(flow["answer"], b""))


def test_closing_sends_what_is_queued_and_does_not_wait_for_replies(flow):
    peer = peer_of(flow)
    flow.define("patient", "send to=peer", "receive timeout-ms=3600000").submit(TEXT)
    assert peer.receive()[0] == TEXT
    flow.define("tell", "gzip", "send to=peer").submit(TEXT * 3)
    flow.close()
    assert peer.receive()[0].startswith(b"\x1f\x8b")


def test_the_command_serves_frames(flow):
    command = [MANX, "flow", "run", "from-json", "--listen", "127.0.0.1:0", "--count", "3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        address = ("127.0.0.1", int(server.stderr.readline().split(b":")[-1]))
        clients = [End(socket.create_connection(address)) for _ in range(3)]
        for client, data in zip(clients, [b"[1]", b"{", b" 2"], strict=True):
            client.send(data)
        out, errors = server.communicate(timeout=20)
    assert sorted(map(json.loads, out.splitlines()), key=str) == [2, [1]]
    assert (b"not JSON" in errors, clients[1].receive()[0]) == (True, None)
