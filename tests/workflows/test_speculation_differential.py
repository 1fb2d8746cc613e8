"""Random workflows do the same with speculation as without."""

import itertools
import random
from pathlib import Path

import pytest
from support import SUPPORT, TestNode, pairs, texts
from support.storage import backed_by
from support.workflow import listening, part, put_workflow

from manx_tools.redis_server import RedisServer

STAGES = [f"stage{number}" for number in range(6)] + ["pure", "waits", "nested"]
TESTS = ["test0", "test1"]
RUNS_PER_CASE = 5
CODE = (SUPPORT / "random_stage.py").read_text()
READERS = {b"string": "GET", b"hash": "HGETALL", b"set": "SMEMBERS"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as started:
        yield started


@pytest.fixture(scope="module")
def node(tmp_path_factory, server, sharing):
    marks = {"pure": pairs(pure_function=True), "waits": pairs(non_speculative=True)}
    with TestNode(tmp_path_factory.mktemp("node"), sharing + backed_by(server.url())) as started:
        for name in [*STAGES[:-1], *TESTS, "again", "leaf0", "leaf1"]:
            started.deploy(name, CODE, annotations=marks.get(name, []))
        started.sequence("nested", "stage0", "stage1").expect(200)
        yield started


def workflow(pick, start, depth=0):
    """Branches that run at once have lanes of their own, as their order is anyone's guess."""

    def inner():
        return workflow(pick, start, depth + 1)

    def restart(lane=""):
        return part("literal", value=start | {"lane": start["lane"] + lane})

    def branch(lane):
        return [restart(lane), workflow(pick, start | {"lane": start["lane"] + lane}, depth + 1)]

    def forked():
        return [part("parallel", branch("a"), branch("b")), restart()]

    def mapped():
        items = [start | {"lane": start["lane"] + lane} for lane in "xyz"]
        return [part("literal", value=items), part("map", *pick.sample(STAGES, 2)), restart()]

    combinators = [
        lambda: part("if", test=pick.choice(TESTS), consequent=inner(), alternate=inner()),
        lambda: part("if", test=pick.choice(TESTS), consequent=inner()),
        lambda: part("while", test="again", body=pick.sample(STAGES, 2)),
        lambda: part("repeat", inner(), count=2),
        lambda: part("retry", inner(), count=2),
        lambda: part("try", body=inner(), handler=[restart(), inner()]),
        lambda: part("finally", body=inner(), finalizer=[restart(), pick.choice(STAGES)]),
        lambda: part("merge", inner()),
        lambda: pick.choice([forked, mapped])(),
    ]
    return [
        pick.choice(combinators)() if pick.random() < 0.4 - 0.2 * depth else pick.choice(STAGES)
        for _ in range(pick.randint(1, 2) if depth else pick.randint(3, 6))
    ]


def contents(client):
    def value(key):
        kind = client.type(key)
        words = (READERS[kind], key) if kind in READERS else (kind[:1] + b"RANGE", key, 0, -1)
        return client.execute_command(*words)

    return {key: (value(key), client.ttl(key) > 0) for key in client.keys("lane*")}


def story(node, record):
    """What its records say, without ids and times."""
    if record["name"] in ("case", "nested"):
        steps = [story(node, node.record(each)) for each in record["logs"]]
    else:
        steps = [line for line in texts(record) if line.startswith("stdout")]
    return record["name"], record["response"]["status"], record["response"]["result"], steps


def observe(node, client, body, payloads, paths, speculate):
    folder = Path(payloads[0]["folder"])
    client.flushall()
    paths.clear()
    # A new revision has none of the last one's files.
    node.deploy("keeper", CODE)
    put_workflow(node, "case", body, speculate=speculate).expect(200)
    records = [node.invoke("case", payload).json for payload in payloads]
    by_lane = itertools.groupby(sorted(paths, key=lane_of), lane_of)
    seen = {
        "records": [story(node, record) for record in records],
        "redis": contents(client),
        "requests": {lane: list(each) for lane, each in by_lane},
        "files": {file.name: file.read_text() for file in folder.iterdir()},
    }
    for file in list(folder.iterdir()):
        file.unlink()
    return seen


def lane_of(path):
    return path.split("/")[1]


@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(40, 1040), marks=pytest.mark.full)], ids=["20", "1000"]
)
def test_speculation_changes_no_result_record_key_request_or_file(node, server, tmp_path, seeds):
    with listening() as (port, paths), server.client() as client:
        for seed in seeds:
            pick = random.Random(seed)
            start = {"seed": seed, "v": 0, "lane": "lane", "port": port, "folder": str(tmp_path)}
            body = workflow(pick, start)
            # It uses its handler's own files. In a branch, which handler it gets is anyone's guess.
            for _ in range(seed % 4):
                body.insert(pick.randint(0, len(body)), "keeper")
            payloads = [start | {"v": int(pick.random() < 0.2)} for _ in range(RUNS_PER_CASE)]
            in_order = observe(node, client, body, payloads, paths, speculate=False)
            assert observe(node, client, body, payloads, paths, speculate=True) == in_order, seed
    for fate in ("committed", "mispredicted", "conflicted"):
        count = node.metric("manx_speculated_total", fate=fate)
        print(fate, count)
        assert count >= len(seeds) / 8
