"""libmanxflow under ASan, UBSan and TSan, and its parsers under libFuzzer."""

import gzip
import os
import subprocess

import pytest
from support.flow import PROGRAMS, TEXT, message_class, open_flow, order_schema, rpc

from manx_tools.node import ROOT

# The sanitizers of Debian 12's clang cannot always start in a randomised address space.
FIXED = ["setarch", "--addr-no-randomize"]
TYPED = "schema=shop.pb type=shop.Order"
JSON = b'{"small": -1, "lines": [{"name": "\\u00e9", "sizes": [1]}], "stock": {"a": 1}, "a": [{}]}'


def run(program, *arguments, **options):
    done = subprocess.run(
        [*FIXED, PROGRAMS / program, *map(str, arguments)], capture_output=True, **options
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-5000:]
    return done.stderr.decode(errors="replace")


@pytest.fixture
def scale(request):
    return 20 if request.config.getoption("--full") else 1


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize(
    "settings", ["inline_bytes=0 queue=2 overflow=2 tenant_limit=16", "inline_bytes=900 threads=3"]
)
def test_everything_at_once_is_clean(sanitizer, settings, scale):
    assert not run(f"stress-{sanitizer}", 60 * scale, "devices=none", *settings.split())


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_every_codec_is_clean(sanitizer, scale):
    assert not run(f"differential-{sanitizer}", 1, 30 * scale, 200_000, "once", "inline_bytes=0")


def test_the_c_interface_keeps_its_promises():
    assert not run("calls-address")


def seeds(folder):
    """Each trace, with an input that it takes."""
    order = message_class(order_schema(folder), "shop.Order")
    wire = order(
        small=-1,
        lines=[{"name": "a", "sizes": [1, 2]}],
        stock={"a": 1},
        by_number={3: {}},
        card="c",
        weight=0.1,
    ).SerializeToString()
    with open_flow() as flow:
        made = {name: flow[name].run(TEXT[:900]) for name in ("deflate", "zstd", "encrypt", "crc")}
    response = b"HTTP/1.1 200 OK\r\nA: b\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
    return {
        "parse json\nserialize json": JSON,
        "parse json\nserialize http": b'{"path": "/", "headers": {"a": "b"}, "body": "c"}',
        "parse json\nset a.0.b=c\ndrop lines.0\nif small < 1.5\nbase64 field=lines.0\nend": JSON,
        "parse json\nif *.*.a\ndrop *.0 a.b\nend\ncrc field=a.*.b\nset *.0.c=d\nserialize json": (
            b'{"a": 1, "a": [{"b": "x", "b": "y"}, {"a": 1}], "a.b": [{}]}'
        ),
        f"parse protobuf {TYPED}\nserialize protobuf {TYPED}": wire,
        f"convert protobuf json {TYPED}": wire,
        f"convert json protobuf {TYPED}": JSON.replace(b', "a": [{}]', b""),
        "parse http": response,
        "gunzip": gzip.compress(TEXT[:900]) * 2,
        "inflate": made["deflate"],
        "unzstd": made["zstd"],
        "decrypt": made["encrypt"],
        "check-crc": made["crc"],
        "unbase64": b"aGVsbG8=",
        "rpc-read\ndispatch get=copy": rpc(0, 1, b"payload", b"get"),
        "udp-read": bytes(12) + b"\x08\x00\x45" + bytes(8) + b"\x11" + bytes(14) + b"\x00\x09abc",
        "serialize json": b"\x09\x07\0\0\0\x01\0\0\0a\x02\x01",
    }, response


def test_the_parsers_survive_fuzzing(tmp_path, scale):
    traces, response = seeds(tmp_path)
    text = "".join(f"trace t{number}\n{steps}\n" for number, steps in enumerate(traces))
    (tmp_path / "fuzz.flow").write_text(text)
    files = [
        (ROOT / "accel/traces/built-in.flow").read_bytes(),
        (tmp_path / "shop.pb").read_bytes(),
        response,
    ]
    (tmp_path / "corpus").mkdir()
    for choice, data in enumerate([*traces.values(), *files]):
        (tmp_path / f"corpus/{choice}").write_bytes(bytes([choice]) + data)
    own = b"parse json\nif a.0 >= 1 or not b\nfork\nset b:=[1] c=d\ndrop a.*.b\\.c\nend\nend\n"
    own += b"serialize json field=a"
    (tmp_path / "corpus/own").write_bytes(bytes([len(traces)]) + own)
    env = {**os.environ, "FUZZ_TRACES": str(tmp_path / "fuzz.flow")}
    runs = 50_000 * scale
    assert f"Done {runs} runs" in run(
        "fuzz", "corpus", "-seed=1", f"-runs={runs}", "-timeout=20", cwd=tmp_path, env=env
    )
