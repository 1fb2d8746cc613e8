"""An order service in two actions, `price` and `place`, which a sequence joins.

An order has an `id` and `items`, a map from product to quantity. Placing an id again changes
nothing, so a client can retry. `database` is a default parameter of `place`.
"""

import fcntl
import functools
import json
import sqlite3
from typing import Any

PRICES_CENTS = {"kettle": 3499, "mug": 899, "tea": 549}
OPENING_STOCK = 1_000_000
FREE_SHIPPING_CENTS, SHIPPING_CENTS = 5000, 495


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


@functools.cache
def connect(path: str) -> sqlite3.Connection:
    """Each handler connects on its first call and stays connected."""
    database = sqlite3.connect(path, timeout=30, isolation_level="IMMEDIATE")
    database.executescript("""
        PRAGMA journal_mode = WAL;
        CREATE TABLE IF NOT EXISTS stock (product TEXT PRIMARY KEY, units CHECK (units >= 0));
        CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, items TEXT, total_cents INTEGER);
    """)
    with database:
        opening = [(product, OPENING_STOCK) for product in PRICES_CENTS]
        database.executemany("INSERT OR IGNORE INTO stock VALUES (?, ?)", opening)
    return database


def place(args: dict[str, Any]) -> dict[str, Any]:
    # SQLite's writers poll for their turn, with growing sleeps. On a lock they simply queue.
    with open(f"{args['database']}.lock", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        return store(connect(args["database"]), args)


def store(database: sqlite3.Connection, args: dict[str, Any]) -> dict[str, Any]:
    order = (args["id"], json.dumps(args["items"]), args["total_cents"])
    try:
        with database:
            is_new = database.execute(
                "INSERT OR IGNORE INTO orders VALUES (?, ?, ?)", order
            ).rowcount
            if is_new:
                taken = [(quantity, product) for product, quantity in args["items"].items()]
                database.executemany("UPDATE stock SET units = units - ? WHERE product = ?", taken)
    except sqlite3.IntegrityError:
        return {"error": "not enough stock"}
    query = "SELECT total_cents FROM orders WHERE id = ?"
    (total_cents,) = database.execute(query, [args["id"]]).fetchone()
    return {"id": args["id"], "total_cents": total_cents, "repeated": not is_new}
