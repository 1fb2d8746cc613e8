"""The data buffer, on a real Redis."""

import threading

import pytest
from support import TestNode, at_once
from support.storage import backed_by
from support.workflow import NAP, SCRIPTED, deploy_file, fates, finished_early, traced, trained

from manx_tools.node import ROOT
from manx_tools.redis_server import RedisServer

pytestmark = pytest.mark.alone

READ = "result = {'read': store.get('key')}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as started:
        yield started


@pytest.fixture(scope="module")
def node(tmp_path_factory, server):
    with TestNode(tmp_path_factory.mktemp("node"), backed_by(server.url())) as started:
        yield started


@pytest.fixture(autouse=True)
def operator(node, server):
    """New revisions, so that no test meets what another taught."""
    for name in "abc":
        node.deploy(name, SCRIPTED)
    trained(node, [*"abc"])
    with server.client() as client:
        client.flushall()
        yield client


def run(node, **scripts):
    record, stages = traced(node, "flow", scripts)
    return record["response"]["result"], stages


def test_a_write_is_forwarded_to_later_stages_and_hidden_from_earlier_ones(node, operator):
    first = f"{NAP}; assert store.get('key') is None"
    result, stages = run(node, a=first, b="store.set('key', 5)", c=f"time.sleep(0.1); {READ}")
    assert (result, operator.get("key")) == ({"read": "5"}, b"5")
    assert finished_early(stages, "b")
    assert finished_early(stages, "c")


def test_writes_reach_redis_in_program_order(node, operator):
    push = "store.set('last', {0}); store.rpush('order', {0})"
    run(
        node, a=f"{NAP}; {push.format(1)}", b=f"time.sleep(0.1); {push.format(2)}", c=push.format(3)
    )
    assert (operator.lrange("order", 0, -1), operator.get("last")) == ([b"1", b"2", b"3"], b"3")


def test_a_reader_that_keeps_being_squashed_learns_to_wait_for_the_write(node):
    writer = "time.sleep(0.1); store.incr('key'); time.sleep(0.1)"
    runs = [run(node, a=writer, c=READ) for _ in range(6)]
    assert [result for result, _ in runs] == [{"read": str(n)} for n in range(1, 7)]
    assert fates(runs[0][1], "c") == ["conflicted", "early"]
    assert fates(runs[-1][1], "c") == ["early"]
    assert finished_early(runs[-1][1], "c")


def test_an_outside_write_squashes_what_read_too_early(node, operator):
    writer = threading.Timer(0.3, operator.set, ["key", "outside"])
    writer.start()
    result, stages = run(node, a="while not store.get('key'): time.sleep(0.01)", c=READ)
    writer.join()
    assert (result, fates(stages, "c")) == ({"read": "outside"}, ["conflicted", "committed"])


@pytest.mark.parametrize(
    "command",
    [
        "store.lpop('key')",
        "store.publish('channel', 1)",
        "store.eval('return 1', 0)",
        "store.pipeline().incr('key').execute()",
        "store.set('key', 'x' * 600_000)",
    ],
)
def test_what_cannot_be_buffered_waits_for_its_turn(node, command):
    _, stages = run(node, a=NAP, b=command)
    assert (fates(stages, "b"), finished_early(stages, "b")) == (["early"], False)


def test_runs_at_once_lose_no_update(node, operator):
    scripts = dict.fromkeys("abc", "time.sleep(0.01); store.rpush('seen', store.incr('count'))")
    at_once(lambda _: node.result("flow", scripts), range(40), threads=4)
    assert sorted(map(int, operator.lrange("seen", 0, -1))) == list(range(1, 121))


def test_another_namespaces_buffer_is_committed_to_its_own_keys(node, operator):
    own_key, node.key = node.key, node.new_namespace("team")
    try:
        for name in "abc":
            node.deploy(name, SCRIPTED)
        trained(node, [*"abc"])
        _, stages = run(node, a=NAP, b="store.incr('key')")
        assert finished_early(stages, "b")
        assert node.result("c", {"c": READ}) == {"read": "1"}
    finally:
        node.key = own_key
    assert operator.get("key") is None


def example(node, name):
    """Each call gives its result, or its error."""
    deploy_file(node, name, ROOT / f"examples/workflows/{name}.py", "--speculate")

    def call(**payload):
        result = node.invoke(name, payload).json["response"]["result"]
        return result.get("error", result)

    return call


def test_the_smart_home_example(node, operator):
    call = example(node, "smart_home")
    call(register=True, home="lake", token="secret", fahrenheit=68)
    for _ in range(5):
        assert call(home="lake", token="secret") == {"celsius": 20, "air": "off"}
    operator.hset("home:lake", "fahrenheit", 86)
    assert call(home="lake", token="guess") == "unknown home or token"
    assert call(home="lake", token="secret") == {"celsius": 30, "air": "on"}
    assert operator.get("home:lake:checks") == b"6"


def test_the_banking_example(node, operator):
    call = example(node, "banking")
    for account, cents in [("ann", 1000), ("bob", 0)]:
        call(register=True, account=account, token="secret", cents=cents)
    transfer = {"account": "ann", "token": "secret", "to": "bob", "cents": 100}
    for left in range(900, 400, -100):
        assert call(**transfer) == {"balance_cents": left}
    assert call(**transfer | {"token": "guess"}) == "unknown account or token"
    assert at_once(lambda _: call(**transfer), range(8)).count("not enough money") == 3
    operator.sadd("watched-accounts", "bob")
    assert call(**transfer) == {"held_for_review": True}
    assert operator.mget("balance:ann", "balance:bob") == [b"0", b"1000"]
    assert operator.llen("ledger:ann") == 10


def test_the_hotel_example(node, operator):
    call = example(node, "hotel")
    for hotel, cents in [("Quay", 8000), ("Grand", 20000)]:
        call(register=True, city="Douglas", hotel=hotel, rooms=5, cents=cents)
    for count in range(1, 6):
        booked = {"hotel": "Quay", "total_cents": 9600, "owed_cents": 9600 * count}
        assert call(guest="ann", city="Douglas", night="1") == booked
    assert call(guest="ann", city="Douglas", night="1") == "the hotel is full that night"
    assert operator.hgetall("taken:Quay") == {b"1": b"5"}
