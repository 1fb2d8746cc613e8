"""`manx flow`, beside the ordinary tools."""

import base64
import gzip
import io
import json
import random
import subprocess
import zlib

import pytest
from support.flow import KEY, TEXT, complaint, flow_command, seal, through, unseal

SAMPLES = [b"", b"a", TEXT, random.Random(1).randbytes(200_000), bytes(3_000_000)]


def tool(*command, data):
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout


@pytest.fixture
def trace(tmp_path):
    def write(text):
        path = tmp_path / "mine.flow"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize("data", SAMPLES, ids=len)
def test_compression_interoperates_with_gzip_zlib_and_zstd(data):
    assert tool("gzip", "-d", data=through("gzip", data)) == data
    assert through("gunzip", tool("gzip", "-9", data=data)) == data
    assert zlib.decompress(through("deflate", data), -15) == data
    assert through("inflate", zlib.compress(data, wbits=-15)) == data
    assert tool("zstd", "-d", data=through("zstd", data)) == data
    assert through("unzstd", tool("zstd", "--long=27", data=data)) == data


def test_named_joined_and_padded_members_are_read_as_gzip_reads_them():
    named = io.BytesIO()
    with gzip.GzipFile("name.txt", "wb", fileobj=named) as file:
        file.write(TEXT)
    assert through("gunzip", named.getvalue() + gzip.compress(b"end") + bytes(9)) == TEXT + b"end"
    assert through("unzstd", through("zstd", TEXT) + through("zstd", b"end")) == TEXT + b"end"
    assert "after byte" in complaint("run", "gunzip", data=named.getvalue() + b"something else")


@pytest.mark.parametrize("key", [KEY, KEY[:16]], ids=len)
@pytest.mark.parametrize("spell", [bytes, lambda key: f"\ufeff{key.hex()}\r\n".encode()])
def test_encryption_is_aes_gcm(tmp_path, key, spell):
    (tmp_path / "key").write_bytes(spell(key))
    flag = ("--key", tmp_path / "key")
    for data in SAMPLES[:3]:
        assert unseal(through("encrypt", data, *flag), key) == data
        assert through("decrypt", seal(data, key), *flag) == data
    assert "forged" in complaint("run", "decrypt", *flag, data=seal(TEXT, bytes(len(key))))
    assert "--key" in complaint("run", "encrypt")


def test_checksums_and_base64_are_the_usual_ones(trace):
    assert through("crc", b"123456789") == b"123456789" + (0xE3069283).to_bytes(4, "little")
    assert through(trace("crc kind=crc32"), TEXT)[-4:] == zlib.crc32(TEXT).to_bytes(4, "little")
    assert through("base64", TEXT) == base64.b64encode(TEXT)
    assert through("unbase64", base64.encodebytes(TEXT)) == TEXT


@pytest.mark.parametrize(
    ("maker", "reader"), [("gzip", "gunzip"), ("zstd", "unzstd"), ("crc", "check-crc")]
)
def test_damaged_data_gives_an_error_and_no_output(maker, reader):
    made = through(maker, TEXT)
    middle = len(made) // 2
    flipped = made[:middle] + bytes([made[middle] ^ 4]) + made[middle + 1 :]
    for damaged in (b"", made[:3], made[:middle], made[:-1], flipped):
        assert f"`{reader}`" in complaint("run", reader, data=damaged)


@pytest.mark.parametrize(
    ("maker", "reader"), [("gzip", "gunzip"), ("zstd", "unzstd"), ("deflate", "inflate")]
)
def test_a_bomb_stops_at_the_limit(maker, reader):
    bomb = through(maker, bytes(1 << 20))
    assert len(through(reader, bomb, "--max-bytes", "1M")) == 1 << 20
    assert "limit of 1048575 bytes" in complaint("run", reader, "--max-bytes", 2**20 - 1, data=bomb)
    assert "input is over the limit" in complaint("run", maker, "--max-bytes", "1K", data=TEXT)


ROUTING = """# Orders
version 1
trace route
  parse json
  if total >= 100 and not customer.is_new or "rush order"
    set lane=fast 'note=a # b'
  else
    set lane=slow tries:=3
    drop customer
  end
  dispatch by=kind 7=done *=unknown
trace done
  serialize json
trace unknown
  fail "no such kind"
"""


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").replace("  ", "\t\xa0").encode(),
    ],
)
def test_a_trace_file_branches_on_fields_however_it_was_saved(trace, save):
    path = trace(save(ROUTING))
    route = lambda **order: json.loads(through(path, json.dumps({"kind": 7, **order}).encode()))  # noqa: E731
    assert route(total=100) == {"kind": 7, "total": 100, "lane": "fast", "note": "a # b"}
    assert route(total=1e3, customer={"is_new": True}) == {
        "kind": 7,
        "total": 1e3,
        "lane": "slow",
        "tries": 3,
    }
    assert route(**{"rush order": 1})["lane"] == "fast"
    assert "no such kind" in complaint("run", path, data=b"{}")
    assert through(path, b" [1] ", "--name", "done") == b"[1]"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("gzip\nfrobnicate", 2, "no such step"),
        ("parse json\ngzip", 2, "takes bytes, and gets a message"),
        ("gzip\nserialize json", 2, "takes a message, and gets bytes"),
        ("if @size > 9\n parse json\nend\ncrc", 4, "on one path"),
        ("trace a\n link b\ntrace b\n copy\n link a", 5, "cycle"),
        ("trace a\n fork\n  link a\n end", 3, "cycle"),
        ("link nowhere", 1, "no trace named nowhere"),
        ("gzip\nlink T2", 2, "trace T2 takes a message"),
        ("fail\ncopy", 2, "can never run"),
        ("copy\nreceive", 2, "straight after `send to=`"),
        ("copy\nlink T5", 2, "straight after `send to=`"),
        ("if a\n copy", 1, "no `end`"),
        ("copy\nelse", 2, "no `if`"),
        ("if a==1\nend", 1, "spaces"),
        ("gzip level=9", 1, "from 1 to 3"),
        ("gzip levle=1", 1, "levle"),
        ("encrypt key=a key=b", 1, "twice"),
        ("parse yaml", 1, "json, protobuf, http"),
        ("parse protobuf schema=gone.pb type=a", 1, "gone.pb"),
        ("set a:={", 1, "not JSON"),
        ('fail "open', 1, "quote"),
        ("version 2", 1, "version 1"),
        ("gzip".encode("utf-16"), 1, "UTF-8"),
        pytest.param("fork\n" * 33, 33, "32 deep", id="nesting"),
        pytest.param("fork\nend\n" * 65, 129, "64 forks", id="forks"),
        pytest.param(
            "".join(f"trace t{n}\nlink t{n + 1}\n" for n in range(99)), 130, "64 links", id="links"
        ),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(trace, text, line, cause):
    said = complaint("run", trace(text))
    assert (f"mine.flow:{line}" in said, cause in said) == (True, True), said


def test_what_cannot_be_used_is_named(trace):
    assert "gunzip" in complaint("run", "gnuzip")
    assert "no steps" in complaint("run", trace("# nothing"))
    assert "over 1048576 bytes" in complaint("run", "/dev/zero")
    assert "dpdk=" in complaint("run", "gzip", "--backend", "dpdk")
    assert "threads must be" in complaint("run", "gzip", "--set", "threads=0")
    assert "takes JSON" in complaint("run", "T2", data=b"not")
    assert "--connect" in complaint("run", trace("send to=cache"))


def test_show_gives_a_file_that_reads_back_the_same(trace):
    shown = flow_command("show", trace(ROUTING.replace("7=done *=unknown", "*=to-json"))).stdout
    assert b'    set lane=fast "note=a # b"\n' in shown
    assert flow_command("show", trace(shown)).stdout == shown
    report = json.loads(flow_command("show", "--json").stdout)
    assert list(report["devices"]) == ["dsa", "iaa", "dpdk", "kernel"]
    sizes = {name: engine["inline_bytes"] for name, engine in report["engines"].items()}
    assert 0 < sizes["compressor"] < sizes["mover"]
    assert b"T12" in flow_command("show").stdout


def test_bench_times_stages_and_traces(tmp_path):
    rows = json.loads(flow_command("bench", "--time-ms", 5, "--sizes", 64, "--json").stdout)
    rates = {row["trace"]: row["latency_us"] for row in rows if row["backend"] == "software"}
    assert 0 < rates["copy"] < rates["deflate"]
    (tmp_path / "in.gz").write_bytes(gzip.compress(TEXT))
    assert b"gunzip" in flow_command("bench", "gunzip", "--input", tmp_path / "in.gz").stdout
    assert "--input" in complaint("bench", "gunzip")


def test_setup_fits_each_free_device(tmp_path):
    bus = tmp_path / "sys/bus/dsa/devices"
    assert "--devices" in complaint("setup", "--sysroot", tmp_path)
    for name, state, abilities in [
        ("dsa0", "disabled", "0x40915f010e"),
        ("iax1", "disabled", "0x1"),
        ("dsa2", "enabled", "0x1"),
    ]:
        (bus / name).mkdir(parents=True)
        files = {"state": state, "gen_cap": abilities, "max_engines": 2, "max_work_queues_size": 64}
        for file, value in files.items():
            (bus / name / file).write_text(f"{value}\n")
    done = flow_command("setup", "--sysroot", tmp_path, "--kernel", "--mode", "dedicated")
    assert b"dsa2 is left out" in done.stderr
    keys = ("dev", "mode", "size", "block_on_fault", "type", "driver_name", "threshold")
    groups = [device["groups"][0] for device in json.loads(done.stdout)]
    assert [tuple(map(queue.get, keys)) for it in groups for queue in it["grouped_workqueues"]] == [
        ("wq0.0", "dedicated", 48, 0, "user", "user", None),
        ("wq0.1", "dedicated", 16, 0, "kernel", "dmaengine", None),
        ("wq1.0", "shared", 48, 1, "user", "user", 48),
        ("wq1.1", "dedicated", 16, 0, "kernel", "crypto", None),
    ]
    assert [engine["dev"] for engine in groups[1]["grouped_engines"]] == ["engine1.0", "engine1.1"]
    (bus / "dsa0/pasid_enabled").write_text("0\n")
    assert "sm_on" in complaint("setup", "--sysroot", tmp_path)
    flow_command("setup", "--devices", "iax3", "-o", tmp_path / "other.json")
    assert json.loads((tmp_path / "other.json").read_text())[0]["dev"] == "iax3"
