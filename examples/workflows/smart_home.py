"""Turns a home's air conditioning on when it is too hot.

manx workflow deploy home examples/workflows/smart_home.py --speculate
manx action invoke home -r -p home lake -p token secret -p register true -p fahrenheit 86
manx action invoke home -r -p home lake -p token secret
"""

import hmac
import os
from typing import Any

import redis

from manx import workflow as wf

Args = dict[str, Any]
COMFORTABLE_CELSIUS = 25

# Looking up its own version would cost the client 10 ms in each new handler.
store: Any = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True, driver_info=None)


def register(args: Args) -> Args:
    if not store.set(f"home:{args['home']}:token", args["token"], nx=True):
        return {"error": "that home is registered already"}
    store.hset(f"home:{args['home']}", mapping={"fahrenheit": args["fahrenheit"], "air": "off"})
    return {"home": args["home"]}


def login(args: Args) -> Args:
    token = store.get(f"home:{args['home']}:token")
    given = str(args["token"]).encode()
    return {"value": token is not None and hmac.compare_digest(token.encode(), given)}


def read_temperature(args: Args) -> Args:
    reading = float(store.hget(f"home:{args['home']}", "fahrenheit"))
    return {"home": args["home"], "fahrenheit": reading}


def normalize(args: Args) -> Args:
    return {"home": args["home"], "celsius": round((args["fahrenheit"] - 32) / 1.8, 1)}


def is_too_hot(args: Args) -> Args:
    return {"value": args["celsius"] > COMFORTABLE_CELSIUS}


def turn_air_on(args: Args) -> Args:
    store.hset(f"home:{args['home']}", "air", "on")
    return args


def report(args: Args) -> Args:
    store.incr(f"home:{args['home']}:checks")
    return {"celsius": args["celsius"], "air": store.hget(f"home:{args['home']}", "air")}


check = wf.sequence(read_temperature, normalize, wf.if_(is_too_hot, turn_air_on), report)
refuse = wf.literal({"error": "unknown home or token"})
main = wf.if_(wf.field("register"), register, wf.if_(login, check, refuse))
