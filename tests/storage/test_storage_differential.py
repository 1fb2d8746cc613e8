"""The same seeded commands go to Redis itself and through the service. The bytes must match."""

import contextlib
import random
import re

import pytest
from support import TestNode
from support.storage import Wire, backed_by, storage_url

from manx_tools.redis_server import RedisServer

FAR_FUTURE = 4_000_000_000
KEYS = [b"a", b"b", b"c", b"d", b"e", b"", b"with space\r\n\0"]
# K is a key, V a value, N a small number, M a member, T a time to expire at and C a channel.
# Each command's reply is decided by the data alone: no clocks, and no order of a hash table.
STRINGS = ["GET K"] * 6 + ["SET K V"] * 3 + ["MGET K K K", "MSET K V K V", "DEL K", "LPUSH K V"]
OTHERS = """
    SET K V NX; SET K V XX GET; SET K V EXAT T; SET K V KEEPTTL; SETNX K V
    GETSET K V; GETDEL K; GETEX K PERSIST; APPEND K V; STRLEN K; GETRANGE K N N; SETRANGE K 2 V
    INCR K; DECRBY K N; INCRBYFLOAT K 0.5; MSETNX K V K V; SETBIT K 9 1; BITCOUNT K
    EXISTS K K; TYPE K; UNLINK K K; RENAME K K; COPY K K; COPY K K REPLACE; COPY K K DB 0; DBSIZE
    EXPIREAT K T; EXPIRETIME K; PERSIST K; PEXPIREAT K 1; EXPIRE K -1; KEYS a; TOUCH K
    RPUSH K V V; LPOP K; RPOP K 2; LRANGE K 0 -1; LLEN K; LINDEX K N; LMOVE K K LEFT RIGHT
    BLPOP K K 0.001; SORT K ALPHA; LPOS K V
    HSET K M N; HGET K M; HMGET K M M; HGETALL K; HDEL K M; HINCRBY K M N; HEXISTS K M; HSCAN K 0
    SADD K N N; SREM K N; SMEMBERS K; SISMEMBER K N; SCARD K; SMISMEMBER K N N
    ZADD K N M; ZADD K inf M; ZSCORE K M; ZRANGE K 0 -1 WITHSCORES; ZPOPMIN K; ZINCRBY K 0.1 M
    XADD K 7-* M N; XRANGE K - +; XREAD STREAMS K 0; XLEN K; PFADD K M; GEOADD K N N M; GEOPOS K M
    PING; PING V; ECHO V; SELECT 0; WATCH K; UNWATCH; EXEC; DISCARD; PUBLISH C V; WAIT 0 0
    CLIENT SETNAME M; CLIENT GETNAME; CLIENT SETINFO LIB-NAME M; SCRIPT EXISTS M; EVALSHA M 0
    GET; GET K K; SET K; SET K V BAD; MSET K; MGET; NOSUCH V; COPY K; COPY K K BAD; SELECT; get K
"""
TEMPLATES = [template.strip() for template in re.split("[;\n]", OTHERS.strip())]
SCRIPTS = [
    "return redis.call('GET', KEYS[1])",
    "return redis.pcall('INCR', 'a' .. '')",
    "redis.call('SET', KEYS[1], ARGV[1]) return {1, {ARGV[1], false, {}}, true, {ok='fine'}}",
    "redis.setresp(3) return {redis.call('HGETALL', KEYS[1]), {double=1.5}, {double=0/0}}",
    "return {{map={[{1}]=2}}, {set={[{}]=true}}, {big_number='123456789012345678901234567890'}}",
    "return {verbatim_string={format='abc', string=ARGV[1]}}",
    "return redis.error_reply('MINE bad')",
    "this is not Lua",
]
LISTENING = [
    *("SUBSCRIBE C C", "PSUBSCRIBE c* ?", "SSUBSCRIBE C", "UNSUBSCRIBE C", "UNSUBSCRIBE"),
    *("PUNSUBSCRIBE", "PUNSUBSCRIBE c*", "SUBSCRIBE", "PING", "GET K", "SELECT 0"),
]


class Script:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def word(self, name):
        choice, number = self.random.choice, self.random.randint
        makers = {
            "K": lambda: choice(KEYS),
            "V": lambda: choice(
                [b"", b"7", b"$-1\r\n", self.random.randbytes(number(1, 40))] * 20 + [b"x" * 70_000]
            ),
            "N": lambda: number(-3, 3),
            "M": lambda: choice(["m", "n", "o"]),
            "T": lambda: FAR_FUTURE + number(0, 9),
            "C": lambda: choice(["c", "c2", "d", ""]),
        }
        return makers[name]() if name in makers else name

    def command(self, templates):
        return [self.word(name) for name in self.random.choice(templates).split()]

    def any_command(self):
        dice = self.random.random()
        if dice < 0.06:
            return ["EVAL", self.random.choice(SCRIPTS), 1, self.word("K"), self.word("V")]
        if dice < 0.07:
            return ["FLUSHALL"]
        command = self.command(STRINGS if dice < 0.4 else TEMPLATES)
        # A pop that finds nothing waits for Redis's next tick.
        return command if command[0] != "BLPOP" or dice > 0.7 else self.any_command()

    def pipeline(self):
        dice, length = self.random.random(), self.random.randint(1, 12)
        if dice < 0.3:
            return [self.command(STRINGS) for _ in range(length * 2)]
        if dice < 0.6:
            return [self.any_command()]
        commands = [self.any_command() for _ in range(length)]
        ending = self.random.choice(["EXEC"] * 4 + ["DISCARD"])
        return commands if dice < 0.85 else [["MULTI"], *commands, [ending]]


def until_marker(wire, commands):
    """Every reply and message up to a PING's, however many a subscription has."""
    wire.send(*commands, ["PING", "marker"])
    replies = [wire.reply()]
    while b"marker" not in replies[-1]:
        assert replies[-1], replies
        replies.append(wire.reply())
    return replies


def play(url, protocol, seed, steps):
    """Yields each step's commands and replies. Three connections take turns."""
    script = Script(seed)
    with Wire(url, protocol) as one, Wire(url, protocol) as two, Wire(url, protocol) as listener:
        one.ask("FLUSHALL")
        for _ in range(steps):
            dice = script.random.random()
            if dice < 0.06:
                commands = [script.command(LISTENING)]
                if commands[0] in (["UNSUBSCRIBE"], ["PUNSUBSCRIBE"]):
                    # Redis ends subscriptions in the order of a hash table.
                    yield commands, len(until_marker(listener, commands))
                else:
                    yield commands, sorted(until_marker(listener, commands))
            elif dice < 0.09:
                two.pipeline(["DEL", "queue"], ["UNWATCH"])
                one.send(["BLMPOP", 0, 1, "queue", "LEFT"], ["GET", "a"])
                pushed = two.pipeline(["MULTI"], ["RPUSH", "queue", script.word("V")], ["EXEC"])
                yield "a blocking pop", [*pushed, one.reply(), one.reply()]
            else:
                commands = script.pipeline()
                yield commands, script.random.choice([one, two]).pipeline(*commands)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("differential")
    with (
        RedisServer(folder / "direct", "--hz", "500") as direct,
        RedisServer(folder / "behind", "--hz", "500") as behind,
        TestNode(folder / "node", backed_by(behind.url())) as node,
    ):
        second = storage_url(node, node.new_namespace("second"))
        yield {"direct": direct.url(), "first": storage_url(node), "second": second}


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("namespace", ["first", "second"])
@pytest.mark.parametrize(
    ("seed", "steps"),
    [(1, 1200), *(pytest.param(seed, 5000, marks=pytest.mark.full) for seed in range(2, 8))],
)
def test_replies_are_those_of_redis_itself(servers, namespace, protocol, seed, steps):
    seed = f"{seed} {namespace} {protocol}"
    games = [play(servers[name], protocol, seed, steps) for name in ("direct", namespace)]
    # A listener that outlived a failure would be counted by the next test's PUBLISH.
    with contextlib.closing(games[0]), contextlib.closing(games[1]):
        for step, ((commands, expected), (_, got)) in enumerate(zip(*games, strict=True)):
            assert got == expected, f"step {step}: {commands!r:.2000}"


@pytest.mark.parametrize("protocol", [2, 3])
def test_the_commands_that_the_service_answers_itself_match(servers, protocol):
    def converse(url):
        with Wire(url, log_in=False) as wire:
            replies = wire.pipeline(
                *(["GET", "a"], ["HELLO", 3], ["AUTH"], ["AUTH", "wrong"], ["AUTH", 1, 2, 3]),
                *(["HELLO", 4], ["HELLO", "x"], ["HELLO", 3, "AUTH", "default", "wrong"]),
                ["HELLO", protocol, "AUTH", "default", wire.token, "SETNAME", "me"],
                *(["GET", "none"], ["HELLO"], ["INFO", "cluster"], ["HELLO", 3, "BAD"]),
                *(["CLIENT", "SETNAME", "a b"], ["AUTH", "wrong"], ["SCRIPT", "EXISTS", "x"]),
                *(["CLIENT", "GETNAME"], ["HELLO", 5 - protocol], ["GET", "none"], ["RESET", 1]),
                *(["MULTI"], ["RESET"], ["GET", "none"], ["AUTH", wire.token], ["EXEC"]),
                *(["CLIENT", "GETNAME"], ["PUBSUB", "NUMSUB", "x"], ["PUBSUB", "CHANNELS"]),
            )
            wire.socket.sendall(
                b"CLIENT REPLY SKIP\r\nSET quiet 1\r\nINCR quiet\r\nCLIENT REPLY OFF\r\n"
                b"SORT quiet\r\nINCR quiet\r\nCLIENT REPLY ON\r\n\r\n*0\r\n*-1\r\n  get   quiet\n"
                b"ECHO \"a\\x41\\n\\\"b\"\r\nECHO 'it\\'s'\r\nQUIT\r\nPING\r\n"
            )
            replies.append(wire.file.read())
        return [re.sub(rb"id\r\n:\d+", b"id", reply) for reply in replies]

    assert converse(servers["second"]) == converse(servers["direct"])
