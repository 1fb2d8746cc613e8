"""Books a room in a city's cheapest hotel.

manx workflow deploy hotel examples/workflows/hotel.py --speculate
manx action invoke hotel -r -p register true -p city Douglas -p hotel Quay -p rooms 9 -p cents 8000
manx action invoke hotel -r -p guest ann -p city Douglas -p night 2027-05-01
"""

import os
from typing import Any

import redis

from manx import workflow as wf

Args = dict[str, Any]
TAX_PERCENT = 20

# Looking up its own version would cost the client 10 ms in each new handler.
store: Any = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True, driver_info=None)


def register(args: Args) -> Args:
    store.hset(f"hotel:{args['hotel']}", mapping={"rooms": args["rooms"], "cents": args["cents"]})
    store.sadd(f"city:{args['city']}", args["hotel"])
    return {"hotel": args["hotel"]}


def search(args: Args) -> Args:
    hotels = sorted(store.smembers(f"city:{args['city']}"))
    return {"hotels": hotels} if hotels else {"error": "no hotel is in that city"}


def choose(args: Args) -> Args:
    cents, hotel = min((int(store.hget(f"hotel:{it}", "cents")), it) for it in args["hotels"])
    return {"hotel": hotel, "cents": cents}


def has_room(args: Args) -> Args:
    taken = int(store.hget(f"taken:{args['hotel']}", args["night"]) or 0)
    return {"value": taken < int(store.hget(f"hotel:{args['hotel']}", "rooms"))}


def reserve(args: Args) -> Args:
    # Another guest may have taken the last room since it was seen to be free.
    rooms = int(store.hget(f"hotel:{args['hotel']}", "rooms"))
    if store.hincrby(f"taken:{args['hotel']}", args["night"], 1) > rooms:
        store.hincrby(f"taken:{args['hotel']}", args["night"], -1)
        return {"error": "the last room has just gone"}
    return args


@wf.pure
def add_tax(args: Args) -> Args:
    return {"total_cents": args["cents"] * (100 + TAX_PERCENT) // 100}


def charge(args: Args) -> Args:
    store.hincrby(f"guest:{args['guest']}", "owed_cents", args["total_cents"])
    return args


def confirm(args: Args) -> Args:
    store.rpush(f"stays:{args['guest']}", f"{args['hotel']} {args['night']}")
    owed_cents = int(store.hget(f"guest:{args['guest']}", "owed_cents"))
    return {"hotel": args["hotel"], "total_cents": args["total_cents"], "owed_cents": owed_cents}


book = wf.sequence(reserve, wf.merge(add_tax), charge, confirm)
full = wf.literal({"error": "the hotel is full that night"})
find = wf.sequence(wf.merge(search), wf.merge(choose), wf.if_(has_room, book, full))
main = wf.if_(wf.field("register"), register, find)
