"""Mutations of good input at each door of a running node. Unit tests fuzz the parsers inside."""

import collections
import contextlib
import gzip
import json
import random
import re
import socket
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import ECHO, manx, pairs, zipped
from support.boost import with_meter
from support.proxy import Proxy
from support.storage import Wire, encode, storage_url
from support.workflow import part

from manx_tools.node import OWN, basic

NUMBERS = f"0 1 -1 256 65536 {2**31} {2**32 - 1} {2**63 - 1} {-(2**63)} {2**64 - 1} 1e308 1e-9 0.5"
MARKS = [it.encode() for it in " \t\r\n\0\"'\\/,;:=-*#%@?&.[]{}é\u0130\ufeff"] + [b"\xff", b"%ff"]
WORD, NUMBER = re.compile(rb"\w+"), re.compile(rb"\d+")


@pytest.fixture
def count(request):
    return 20_000 if request.config.getoption("--full") else 600


def mutated(text, other, chance):
    start = chance.randint(0, len(text))
    end = start + chance.choice([0, 1, 4, 30])
    kind = chance.choice([None, NUMBER, NUMBER, WORD])
    if kind and (found := list(kind.finditer(text))):
        start, end = chance.choice(found).span()
        choices = NUMBERS.encode().split() if kind is NUMBER else WORD.findall(other) or [b""]
    else:
        choices = [b"", chance.choice(MARKS), text[start:end] * chance.choice([2, 300])]
    return text[:start] + chance.choice(choices) + text[end:]


def mutants(seeds, count):
    chance = random.Random(1)
    for _ in range(count):
        text, other = chance.choices(seeds, k=2)
        for _ in range(chance.choice([1, 1, 2, 3])):
            text = mutated(text, other, chance)
        yield text


def request(head, body=b""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    line, *headers = head.split("\n")
    return "\r\n".join([f"{line} HTTP/1.1", *headers, "", ""]).encode() + body


def status_of(port, key, text):
    """The length and the key are put right, so that a mutant gets past them."""
    head, _, body = text.partition(b"\r\n\r\n")
    ours = f"\r\nAuthorization: {basic(key)}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(head + ours.encode() + body)
        line = connection.recv(12)
    assert line.startswith(b"HTTP/1."), text
    return int(line[9:])


def fuzz_http(port, key, seeds, count, allowed=()):
    for seed in seeds:
        assert status_of(port, key, seed) < 300, seed
    statuses = collections.Counter()
    for text in mutants(seeds, count):
        statuses[status := status_of(port, key, text)] += 1
        assert status < 500 or status in (502, 505, *allowed), text
    assert min(statuses[200], statuses[400]) > count / 50


def test_the_api(start_node, count):
    node = start_node()
    code = {"kind": "python:3", "code": ECHO}
    limits = {"timeout": 900, "memory": 256, "logs": 1, "concurrency": 2}
    notes = pairs(web_export=True, slo_ms=50, cache_tile={"l2": 2}, max_cores=1, max_handlers=4)
    flow = part("retry", "a", part("map", "a"), count=2)
    dates = {"startDate": "2031-01-01T00:00:00Z", "stopDate": 4102444800000, "maxTriggers": 3}
    feed = {"triggerName": "/_/t", "lifecycleEvent": "CREATE", "trigger_payload": {"n": 1}}
    alarms = "POST /api/v1/namespaces/whisk.system/actions/alarms"
    web = "POST /api/v1/web/guest/default/a"
    response = {"statusCode": 200, "headers": {"Content-Type": "text/plain"}, "body": "é"}

    def put(path, **body):
        return request(f"PUT {OWN}/{path}?overwrite=true", body)

    def scheduled(kind, **settings):
        order = request(f"{alarms}/{kind}?blocking=true", feed | settings)
        return [put("triggers/t"), order, request(f"DELETE {OWN}/triggers/t")]

    node.deploy("known", ECHO, annotations=pairs(slo_ms=100))
    node.result("known")
    seeds = [
        put("actions/a", exec=code, limits=limits, annotations=notes, parameters=pairs(n=1)),
        put("actions/z", exec=code | {"code": zipped({"__main__.py": ECHO})}),
        put("actions/s", exec={"kind": "sequence", "components": ["/_/a", "z"]}),
        put(
            "actions/w",
            exec=code,
            annotations=pairs(workflow_definition={"version": 1, "body": flow}),
        ),
        put("packages/p", publish=True, version="0.0.1"),
        put("packages/b", binding={"namespace": "guest", "name": "p"}),
        *scheduled("alarm", cron="5 4 * * 1-5", timezone="Europe/Oslo", **dates),
        *scheduled("interval", minutes=5, **dates),
        *scheduled("once", date="2031-01-01T00:00:00Z", deleteAfterFire="rules"),
        put("triggers/u"),
        put("rules/r", trigger="/_/u", action="/_/a"),
        request(f"POST {OWN}/triggers/u", {"n": 2}),
        *(
            request(f"POST {OWN}/actions/{it}?blocking=true&timeout=9000", {"value": [1, {}]})
            for it in "asw"
        ),
        request(f"POST {OWN}/actions/a\nContent-Encoding: gzip", gzip.compress(b"{}", mtime=0)),
        request(
            f"GET {OWN}/activations?name=a&since=1&upto=4102444800000&skip=1&limit=5&docs=true"
        ),
        request(f"GET {OWN}/actions?limit=9&skip=0\nAccept-Encoding: gzip;q=0.5, zstd, *;q=0"),
        request("GET /manx/v1/workflows/runs?name=w&limit=3"),
        request("POST /manx/v1/power/history", node.request("GET", "/manx/v1/power/history").body),
        request(f"{web}.http/x%20y?q=1\nContent-Type: application/json", response),
        request(f"{web}.json\nContent-Type: application/x-www-form-urlencoded", b"a=1&b=%C3%A9"),
        request(f'{web}.json\nContent-Type: text/plain; charset="ISO-8859-1"', b"caf\xe9"),
    ]
    fuzz_http(node.port, node.key, seeds, 3 * count)
    assert node.stop() == 0
    # Whatever it stored, it can read.
    node.start()
    assert node.result("known", {"n": 1}) == {"n": 1}


def test_the_proxy(tmp_path, count):
    (tmp_path / "echo.py").write_text(ECHO)
    event = {"specversion": "1.0", "type": "t", "source": "/s", "id": "7", "data_base64": "AAEC"}
    binary = "ce-specversion: 1.0\nce-type: t\nce-source: /s\nce-id: 7\nce-subject: a%20b"
    seeds = [
        request("POST /\nContent-Type: application/cloudevents+json", event),
        request(f"POST /\n{binary}\nContent-Type: application/json", {"n": 1}),
        request("POST /a?b=1\nContent-Type: application/json", {"n": 1}),
    ]
    with Proxy(tmp_path / "proxy", "--function", tmp_path / "echo.py") as proxy:
        # An echoed mutant may be a result that is no valid reply.
        fuzz_http(proxy.port, "", seeds, count, allowed=[500])
        assert proxy.stop() == 0


def test_the_storage_service(start_node, count):
    url = storage_url(start_node())
    scripts = [
        "HELLO 3 SETNAME a; SET k 1 PX 9000; MGET k j; HSET h f 1; HGETALL h; COPY k j DB 0",
        "WATCH k; MULTI; INCRBY k 5; GETRANGE k 0 -1; EXEC; SELECT 0; CLIENT REPLY SKIP; GET k",
        "SUBSCRIBE a b; PSUBSCRIBE c*; UNSUBSCRIBE a; RESET; PUBLISH a 1; PUBSUB NUMSUB a",
    ]
    commands = lambda text: b"".join(encode(*it.split()) for it in text.split(b";"))  # noqa: E731
    seeds = [script.encode() for script in scripts]
    framed = [*map(commands, seeds), b"SET k \"a\\x41\\n\" EX 5\r\nget 'k'\n"]
    for text in (*map(commands, mutants(seeds, count)), *mutants(framed, count)):
        wire = Wire(url)
        with wire.socket, wire.file, contextlib.suppress(ConnectionError):
            wire.socket.sendall(text)
            wire.socket.shutdown(socket.SHUT_WR)
            wire.file.read()
    assert Wire(url).pipeline(("SET", "k", 1), ("GET", "k"))[1] == b"$1\r\n1\r\n"


SEND_FRAMES = """
    import contextlib, socket
    from manx._link import _Link
    def main(args):
        answered = 0
        for frame in args["frames"]:
            with _Link().socket as link, contextlib.suppress(ConnectionError):
                link.sendall(bytes.fromhex(frame))
                link.shutdown(socket.SHUT_WR)
                answered += bool(link.recv(1))
        return [answered]
"""


def test_the_socket_for_functions_calls(start_node, count):
    node = start_node()
    node.deploy("send", SEND_FRAMES)
    node.deploy("echo", ECHO)
    frame = bytes.fromhex("01000000 00000000 07000000 0400 0100") + b'echo{"n":1}'
    frames = [it.hex() for it in mutants([frame, frame * 2], count)]
    batches = (frames[start : start + 50] for start in range(0, count, 50))
    assert sum(node.result("send", {"frames": batch})[0] for batch in batches) > count / 10
    assert node.stop() == 0


def replies_to(path, lines):
    kinds = collections.Counter()
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.settimeout(30)
        connection.connect(str(path))
        for line in lines:
            connection.sendall(line.replace(b"\n", b" ") + b"\n")
            reply = replies.readline()
            assert reply, line
            kinds.update(json.loads(reply).keys())
    return kinds


def test_the_agents_socket(tmp_path, start_booster, count):
    booster = start_booster("power.frequency = true\n", with_meter(tmp_path / "sysroot"))
    metric = {"workload": "db", "metric": "latency_us"}
    boosts = [
        {"command": "ask", "ask": metric | {"start": 900, "stop": 300, "hold_seconds": 2}},
        {"command": "ask", "ask": {"workload": "d*", "schedule": "mon 01:00-02:00"}, "seconds": 9},
        {"command": "report", "value": 1000} | metric,
        {"command": "power", "watts": 250},
        {"command": "release", "name": "db"},
    ]
    setting = {"cores": "0", "pool_khz": 1000000, "khz": 2000000}
    requests = [
        {"request": "cores", "name": "own", "allowed": "0-1", "at_most": 1},
        {"request": "gears"},
        {"request": "pace", "settings": [setting]},
        {"request": "report", "primary": "db", "latency_us": 700},
        {"request": "forest", "trees": [[[0, 1.5, 1, 2], [1, 2], [3, 4]]]},
        *({"request": "boost"} | it for it in boosts),
    ]
    seeds = [json.dumps({"version": 1} | it).encode() for it in requests]
    # The asker becomes a Primary, so it is a process of its own.
    with ProcessPoolExecutor(1) as asker:
        kinds = asker.submit(replies_to, booster.agent.socket, [*seeds, *mutants(seeds, count)])
    assert min(kinds.result()[it] for it in ("boost", "error")) > count / 50
    assert booster.agent.stop() == 0


CONFIG = b"""
server = { listen = "127.0.0.1:3233", threads = 2, drain_seconds = 5, flow = ["threads=2"] }
functions = { memory_budget_mib = 512, keep_alive_seconds = 60, env = { A = "b" } }
limits = { max_in_flight_mib = 64, max_queue_seconds = 9, invocations_per_minute = 60 }
records = { max_mib = 8, max_age_hours = 1, batch_ms = 10 }
storage = { cache_mib = 8, timeout_ms = 100, cache_applications = { "guest/a" = 1 } }
warming = { policy = "forecast", window_seconds = 60, memory_percent = 84 }
power = { frequency = true, min_mhz = 1000, limit_watts = 90 }
agent.housekeeping_cpus = []
primary = [{ unit = "web", cores = 1, latency_target_us = 500 }]
[boost]
sustained_mhz = 2000
share_watts = 400
request = [{ workload = "web", schedule = "mon-fri 09:00-10:00" }]
"""


def test_the_configuration(tmp_path, count):
    def status(text):
        (tmp_path / "manx.toml").write_bytes(text)
        return manx("config", "check", tmp_path / "manx.toml", check=False).returncode

    assert status(CONFIG) == 0
    assert {status(text): text for text in mutants([CONFIG], count // 4)}.keys() == {0, 1}
