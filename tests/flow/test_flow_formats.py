"""JSON, protobuf and HTTP, against other implementations, on seeded values."""

import json
import random
import struct
import zlib

import pytest
from google.protobuf import json_format
from support.flow import TEXT, failure, message_class, open_flow, order_schema

from manxflow import Message, Status


@pytest.fixture(scope="module")
def flow():
    with open_flow() as flow:
        yield flow


@pytest.fixture(scope="module")
def orders(flow, tmp_path_factory):
    """Stores traces on shop.Order, and gives its class."""
    schema = order_schema(tmp_path_factory.mktemp("schema"))
    typed = [f"schema={schema}", "type=shop.Order"]
    flow.define("parse", ["parse", "protobuf", *typed])
    flow.define("serialize", ["serialize", "protobuf", *typed])
    flow.define("to json", ["convert", "protobuf", "json", *typed])
    flow.define("from json", ["convert", "json", "protobuf", *typed])
    return message_class(schema, "shop.Order")


def some_text(dice):
    return "".join(dice.choices('ab"\\\n\x01é€😀/ ', k=dice.choice([0, 1, 5, 200])))


def some_value(dice, depth=0):
    makers = [
        lambda: dice.choice([None, True, False, 0, 0.0, 1e300, -(2**63), 2**64 - 1]),
        lambda: dice.uniform(-1, 1) * 10 ** dice.randint(-30, 30),
        lambda: dice.getrandbits(dice.randint(1, 63)) * dice.choice([1, -1]),
        lambda: some_text(dice),
        lambda: [some_value(dice, depth + 1) for _ in range(dice.randint(0, 4))],
        lambda: {some_text(dice): some_value(dice, depth + 1) for _ in range(dice.randint(0, 4))},
    ]
    return dice.choice(makers[: 4 if depth > 4 else 6])()


def some_order(dice, depth=0):
    def whole(bits, is_signed=False):
        lowest = -(2 ** (bits - 1)) if is_signed else 0
        return lowest + dice.choice([0, 1, 2**bits - 1, dice.getrandbits(bits)])

    def line():
        gift = {"gift": some_order(dice, depth + 1)} if depth < 2 and dice.random() < 0.3 else {}
        return {
            "name": some_text(dice),
            "sizes": [whole(32, True) for _ in range(dice.randint(0, 3))],
            **gift,
        }

    fields = {
        "small": whole(32, True),
        "large": whole(64, True),
        "count": whole(32),
        "total": whole(64),
        "change": whole(64, True),
        "code": whole(32),
        "offset": whole(64, True),
        "weight": dice.choice([0.1, -1e30, float("inf")]),
        "price": dice.uniform(-1e9, 1e9),
        "is_paid": dice.random() < 0.5,
        "customer_name": some_text(dice),
        "signature": dice.randbytes(dice.randint(0, 200)),
        "colour": dice.choice([0, 1, -2, 9]),
        "lines": [line() for _ in range(dice.randint(0, 3))],
        "prices": [dice.random(), 0.0],
        "loose": [whole(64), 0],
        "stock": {some_text(dice): whole(32, True), "": 0},
        "by_number": {whole(64, True): line()},
        "rating": dice.choice([0, 5]),
        "notes": [some_text(dice), ""],
        **dice.choice([{"card": some_text(dice)}, {"voucher": line()}]),
    }
    return dict(dice.sample(sorted(fields.items()), dice.randint(0, len(fields))))


def test_json_agrees_with_pythons(flow):
    dice = random.Random(1)
    for _ in range(2000):
        value = some_value(dice)
        text = json.dumps(value, ensure_ascii=dice.random() < 0.5, indent=dice.choice([None, 1]))
        assert repr(flow["from-json"].run(text.encode())) == repr(value)
        assert repr(json.loads(flow["to-json"].run(value))) == repr(value)


def test_json_that_cannot_be_read_or_written_is_refused(flow):
    for text in (b"", b"{", b'{"a":1,}', b"[1] 2", b'"\xff"', b'"\\ud800"', b"1e999"):
        assert failure(flow["from-json"], text).status == Status.CORRUPT
    assert flow["from-json"].run(b"\xef\xbb\xbf" + b"[" * 64 + b"]" * 64)
    assert failure(flow["from-json"], b"[" * 100_000 + b"]" * 100_000).status == Status.TOO_LARGE
    assert "no way to write" in str(failure(flow["to-json"], [float("nan")]))
    assert flow["to-json"].run(Message(b"\xff")) == b'"/w=="'


def test_protobuf_agrees_with_googles(flow, orders):
    dice = random.Random(2)
    for _ in range(500):
        order, other = orders(**some_order(dice)), orders(**some_order(dice))
        wire = order.SerializeToString()
        assert orders.FromString(flow["serialize"].run(flow["parse"].run(wire))) == order
        assert json_format.Parse(flow["to json"].run(wire), orders()) == order
        text = json_format.MessageToJson(order, preserving_proto_field_name=dice.random() < 0.5)
        assert orders.FromString(flow["from json"].run(text.encode())) == order
        joined = wire + other.SerializeToString()
        merged = flow["serialize"].run(flow["parse"].run(joined))
        assert orders.FromString(merged) == orders.FromString(joined)


def test_protobuf_keeps_unknown_fields_and_refuses_wrong_ones(flow, orders):
    wire = orders(small=-1, colour=1).SerializeToString() + b"\xa2\x06\x02hi"
    assert flow["serialize"].run(flow["parse"].run(wire)) == wire
    assert json.loads(flow["to json"].run(wire)) == {"small": -1, "colour": "RED"}
    for wrong in (
        {"small": 2**31},
        {"count": -1},
        {"lines": [3]},
        {"customer_name": b"\xff"},
        {"smal": 1},
    ):
        assert next(iter(wrong)) in str(failure(flow["serialize"], wrong))
    for damaged in (wire[:-1], b"\x5a\x01\xff", b"\x00", b"\x08" + b"\xff" * 11):
        assert failure(flow["parse"], damaged).status == Status.CORRUPT
    deep = orders()
    inner = deep
    for _ in range(40):
        inner = inner.voucher.gift
    inner.small = 1
    assert failure(flow["parse"], deep.SerializeToString()).status == Status.TOO_LARGE


def test_stages_work_on_one_field_and_leave_the_rest(flow):
    there = flow.define(
        "there", "serialize json field=a.1", "zstd field=a.1 flag=z", "encrypt field=a.1"
    )
    back = flow.define(
        "back", "decrypt field=a.1", "unzstd field=a.1", "parse json field=a.1", "drop z"
    )
    value = {"a": [1, {"deep": ["é"] * 99}, 3], "b": None}
    sealed = there.run(value)
    assert (type(sealed["a"][1]), sealed["z"], back.run(sealed)) == (bytes, True, value)
    assert "no place for `a.1`" in str(failure(there, {"a": 5}))
    assert "whole number, not text or bytes" in str(failure(back, {"a": [0, 0]}))


@pytest.mark.parametrize(
    ("condition", "passing", "failing"),
    [
        ("a", [1, "x", [0], True], [0, "", [], None, 0.0]),
        ("a == 5", [5, 5.0, "5"], [6, "five", [5], None]),
        ("a != north", ["south", None, 3], ["north", b"north"]),
        ("a < -1.5", [-2, -(2**63)], [-1, 2**64 - 1, None]),
        ("a > 9223372036854775807", [2**63], [2**63 - 1]),
        ("a > 500", ["1000", "500.5"], ["60", "500"]),
        ("a & 0x14", [4, 16, -1], [3, None, "20"]),
        ("a == false", [False, 0, None], [True]),
    ],
)
def test_conditions_compare_by_the_fields_kind(flow, condition, passing, failing):
    trace = flow.define(condition, f"if {condition}", "set held:=true", "end")
    held = [value for value in passing + failing if "held" in trace.run({"a": value})]
    assert held == passing


def test_a_small_window_is_kept_to(flow):
    """zlib checks distances only against the output that it no longer has, so it gets little."""
    data = random.Random(3).randbytes(5000) * 20 + TEXT

    def inflate(stream):
        inflater, out = zlib.decompressobj(-12), []
        while not inflater.eof:
            out.append(inflater.decompress(stream, 64))
            stream = inflater.unconsumed_tail
        return b"".join(out)

    for level in (1, 2, 3):
        narrow = flow.define(f"level {level}", f"deflate window=4K level={level}")
        assert inflate(narrow.run(data)) == data
    with pytest.raises(zlib.error, match="too far back"):
        inflate(flow["deflate"].run(data))


def test_http_refuses_what_could_split_a_request(flow):
    write, read = flow.define("write", "serialize http"), flow.define("read", "parse http")
    for wrong in (
        {"path": "/ HTTP/1.1\r\n"},
        {"headers": {"a": "b\r\nc: d"}},
        {"headers": {"Content-Length": "1"}},
    ):
        assert failure(write, wrong).status == Status.CORRUPT
    chunked = b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 201 Made\r\n"
    chunked += b"Transfer-Encoding: chunked\r\n\r\n2;x\r\nhi\r\n0\r\n\r\n"
    assert (read.run(chunked)["status"], read.run(chunked)["body"]) == (201, b"hi")
    assert "truncated" in str(failure(read, chunked[:-2]))


def test_udp_is_found_behind_each_kind_of_header(flow):
    trace = flow.define("datagrams", "udp-read port=53")
    udp = struct.pack(">HHHH", 1, 53, 10, 0) + b"hi"
    ipv4 = b"\x08\x00\x45" + bytes(8) + b"\x11" + bytes(10)
    ipv6 = b"\x86\xdd" + bytes(6) + b"\x11" + bytes(33)
    for header in (ipv4, ipv6, b"\x81\x00\x00\x01" + ipv4):
        assert trace.run(bytes(12) + header + udp + b"padding") == b"hi"
        assert failure(trace, bytes(12) + header + udp[:-1]).status == Status.CORRUPT
    assert "port 54" in str(failure(trace, bytes(12) + ipv4 + udp.replace(b"5", b"6")))


@pytest.mark.parametrize("payload", [b"", b"odd", TEXT[:1400]])
def test_a_damaged_datagram_is_refused(flow, payload):
    def total(data):
        return int.from_bytes(data + bytes(len(data) % 2), "big") % 0xFFFF

    trace, size = flow.define(f"udp {len(payload)}", "udp-read"), 8 + len(payload)
    for start, addresses in (
        (b"\x08\x00\x45" + bytes(8) + b"\x11" + bytes(2), bytes(range(200, 208))),
        (b"\x86\xdd" + bytes(6) + b"\x11\x00", bytes(range(200, 232))),
    ):
        front, ports = bytes(12) + start + addresses, struct.pack(">HHH", 1, 53, size)
        pseudo_header = addresses + struct.pack(">HH", 17, size)
        offloaded, whole = total(pseudo_header), 0xFFFF - total(pseudo_header + ports + payload)
        for checksum in (offloaded, whole):
            packet = bytearray(front + ports + struct.pack(">H", checksum) + payload)
            assert trace.run(bytes(packet)) == payload
        packet[-1] ^= 4
        assert "checksum" in str(failure(trace, bytes(packet)))


def test_what_follows_a_deflate_stream_is_not_lost(flow):
    for data in (b"", b"a", TEXT, random.Random(4).randbytes(70_000)):
        for level in (0, 1, 9):
            stream = zlib.compress(data, level, wbits=-15)
            assert flow["inflate"].run(stream) == data
            for more in (b"\0", stream):
                assert f"{len(more)} bytes follow" in str(failure(flow["inflate"], stream + more))
