"""An order service in two actions, `price` and `place`, which a sequence joins.

An order has an `id` and `items`, a map from product to quantity. Placing an id again changes
nothing, so a client can retry. Stock and orders are in the node's storage.
"""

import json
import os
from typing import Any

import redis

PRICES_CENTS = {"kettle": 3499, "mug": 899, "tea": 549}
OPENING_STOCK = 1_000_000
FREE_SHIPPING_CENTS, SHIPPING_CENTS = 5000, 495

# Redis runs a script as one step, so two orders cannot both take the last unit.
PLACE = """
local stock, order = KEYS[1], KEYS[2]
local items, total_cents, opening_stock = cjson.decode(ARGV[1]), ARGV[2], ARGV[3]
local earlier_total = redis.call('HGET', order, 'total_cents')
if earlier_total then return {earlier_total, 1} end
for product, quantity in pairs(items) do
    redis.call('HSETNX', stock, product, opening_stock)
    if tonumber(redis.call('HGET', stock, product)) < quantity then return nil end
end
for product, quantity in pairs(items) do redis.call('HINCRBY', stock, product, -quantity) end
redis.call('HSET', order, 'items', ARGV[1], 'total_cents', total_cents)
return {total_cents, 0}
"""

# The client connects on its first command, so each handler gets a connection of its own.
store = redis.Redis.from_url(os.environ["REDIS_URL"])
run_place = store.register_script(PLACE)


def price(args: dict[str, Any]) -> dict[str, Any]:
    items = args.get("items")
    if not isinstance(args.get("id"), str) or not isinstance(items, dict) or not items:
        return {"error": "an order needs an id and some items"}
    for product, quantity in items.items():
        if product not in PRICES_CENTS:
            return {"error": f"we sell {', '.join(PRICES_CENTS)}, and no {product}"}
        if type(quantity) is not int or quantity < 1:
            return {"error": f"the quantity of {product} must be a whole number above 0"}
    goods = sum(PRICES_CENTS[product] * quantity for product, quantity in items.items())
    shipping = 0 if goods >= FREE_SHIPPING_CENTS else SHIPPING_CENTS
    return {"id": args["id"], "items": items, "total_cents": goods + shipping}


def place(args: dict[str, Any]) -> dict[str, Any]:
    outcome = run_place(
        keys=["stock", f"order:{args['id']}"],
        args=[json.dumps(args["items"]), args["total_cents"], OPENING_STOCK],
    )
    if outcome is None:
        return {"error": "not enough stock"}
    total_cents, is_repeated = outcome
    return {"id": args["id"], "total_cents": int(total_cents), "repeated": bool(is_repeated)}
