"""Moves money between two accounts.

manx workflow deploy bank examples/workflows/banking.py --speculate
manx action invoke bank -r -p register true -p account ann -p token secret -p cents 10000
manx action invoke bank -r -p register true -p account bob -p token hidden -p cents 0
manx action invoke bank -r -p account ann -p token secret -p to bob -p cents 250
"""

import hmac
import json
import os
from typing import Any

import redis

from manx import workflow as wf

Args = dict[str, Any]
LARGEST_TRANSFER_CENTS = 500_000

# Looking up its own version would cost the client 10 ms in each new handler.
store: Any = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True, driver_info=None)


def register(args: Args) -> Args:
    if not store.set(f"token:{args['account']}", args["token"], nx=True):
        return {"error": "that account exists already"}
    return {"balance_cents": store.incrby(f"balance:{args['account']}", args["cents"])}


def is_owner(args: Args) -> Args:
    token = store.get(f"token:{args['account']}")
    given = str(args["token"]).encode()
    return {"value": token is not None and hmac.compare_digest(token.encode(), given)}


def validate(args: Args) -> Args:
    if type(args["cents"]) is not int or not 0 < args["cents"] <= LARGEST_TRANSFER_CENTS:
        return {"error": f"a transfer is of 1 to {LARGEST_TRANSFER_CENTS} cents"}
    return args if store.exists(f"token:{args['to']}") else {"error": "no such account"}


def is_suspect(args: Args) -> Args:
    return {"value": store.sismember("watched-accounts", args["to"])}


def debit(args: Args) -> Args:
    # Checking first would let two transfers spend the same money.
    if store.decrby(f"balance:{args['account']}", args["cents"]) < 0:
        store.incrby(f"balance:{args['account']}", args["cents"])
        return {"error": "not enough money"}
    return args


def credit(args: Args) -> Args:
    store.incrby(f"balance:{args['to']}", args["cents"])
    return args


def record(args: Args) -> Args:
    store.rpush(f"ledger:{args['account']}", json.dumps([args["to"], args["cents"]]))
    return args


def receipt(args: Args) -> Args:
    return {"balance_cents": int(store.get(f"balance:{args['account']}"))}


def hold_for_review(args: Args) -> Args:
    store.rpush("reviews", json.dumps([args["account"], args["to"], args["cents"]]))
    return {"held_for_review": True}


move = wf.sequence(debit, credit, record, receipt)
transfer = wf.sequence(validate, wf.if_(is_suspect, hold_for_review, move))
refuse = wf.literal({"error": "unknown account or token"})
main = wf.if_(wf.field("register"), register, wf.if_(is_owner, transfer, refuse))
