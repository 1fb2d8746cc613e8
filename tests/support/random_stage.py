"""An action whose behaviour follows from its name, its input's `seed`, and what storage holds."""

import contextlib
import os
import random
import socket
import time
import zlib

import redis

import manx

store = redis.Redis.from_url(os.environ["REDIS_URL"])
# Each action is another user.
os.umask(0)


def commands(lane, pick, number):
    text, other = (f"{lane}:text{pick.randrange(3)}" for _ in range(2))
    table, queue, group, ranks = (f"{lane}:{kind}" for kind in ("hash", "list", "set", "ranks"))
    field = f"field{pick.randrange(2)}"
    return [
        *[("GET", text), ("SET", text, number), ("INCR", text), ("HGET", table, field)] * 3,
        ("MGET", text, other),
        ("MSET", text, number, other, 1),
        ("SET", text, number, "NX"),
        ("SET", text, number, "XX", "EX", 900),
        ("SETNX", text, "word"),
        ("APPEND", text, 0),
        ("STRLEN", text),
        ("DECRBY", text, 2),
        ("DEL", text, pick.choice([other, table, queue, group])),
        ("EXISTS", text, table, queue),
        ("EXPIRE", pick.choice([text, table]), 900),
        ("TYPE", pick.choice([text, table, queue])),
        ("HSET", table, field, number),
        ("HINCRBY", table, field, 1),
        ("HMGET", table, "field0", "field1"),
        ("HGETALL", table),
        ("RPUSH", queue, number),
        ("LLEN", queue),
        ("LRANGE", queue, 0, -1),
        ("SADD", group, number),
        ("SISMEMBER", group, number),
        ("SCARD", group),
        # These cannot be buffered, or may meet a key of another type.
        ("LPOP", queue),
        ("HDEL", table, field),
        ("ZINCRBY", ranks, 1, field),
        ("ZRANGE", ranks, 0, -1),
        ("RENAME", text, other),
        ("HSET", text, field, 1),
        ("SET", queue, 1),
        ("EVAL", "return redis.call('INCR', KEYS[1])", 1, text),
    ]


def several(lane, pick, number):
    pipeline = store.pipeline(transaction=pick.random() < 0.3)
    for _ in range(3):
        pipeline.execute_command(*pick.choice(commands(lane, pick, number)))
    return [isinstance(it, Exception) or it for it in pipeline.execute(raise_on_error=False)]


def request(args, name, seen):
    with socket.create_connection(("127.0.0.1", args["port"])) as connection:
        connection.sendall(f"GET /{args['lane']}/{name}/{seen} HTTP/1.0\r\n\r\n".encode())
        return connection.makefile().read().rpartition("\n")[2]


def use_file(path, writes, seen):
    with contextlib.suppress(FileNotFoundError), open(path, "a" if writes else "r") as file:
        return file.write(f"{seen}\n") if writes else file.read()


def act(args, name, pick, seen):
    kind, lane = pick.randrange(24), args["lane"]
    if kind == 0:
        return request(args, name, seen)
    if kind == 1:
        return use_file(f"{args['folder']}/{lane}", pick.random() < 0.5, seen)
    if name == "keeper" and kind > 4:
        path = f"{pick.choice(['/tmp', '/dev/shm', '.'])}/kept"
        return [use_file(path, False, seen), use_file(path, seen % 3 == 0, seen)]
    if kind == 2:
        return several(lane, pick, seen % 4)
    if kind in (3, 4) and not name.startswith("leaf"):
        try:
            return manx.invoke(f"leaf{pick.randrange(2)}", args)["v"]
        except manx.ActionError as error:
            return error.status
    try:
        return store.execute_command(*pick.choice(commands(lane, pick, seen % 4)))
    except redis.ResponseError:
        return "refused"


def main(args):
    name = os.environ["__OW_ACTION_NAME"].rpartition("/")[2]
    if name == "again":
        return {"value": store.incr(f"{args['lane']}:rounds") % 3 != 0}
    pick, seen = random.Random(f"{args['seed']} {name}"), args["v"]
    for _ in range(0 if name == "pure" else pick.randrange(5)):
        time.sleep(pick.choice([0, 0, 0.001, 0.003]))
        seen = zlib.crc32(repr([seen, act(args, name, pick, seen)]).encode())
    if name != "pure":
        print(name, seen)
    if seen % pick.choice([4, 30, 1000, 1000]) == 1:
        return {"error": seen} if pick.random() < 0.7 else 1 / 0
    if name.startswith("test"):
        return {"value": seen % pick.choice([2, 5, 5, 50]) != 0}
    return args | {"v": pick.choice([args["v"], args["v"], args["v"] + 1, 7, seen % 2, seen % 9])}
