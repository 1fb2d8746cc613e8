"""The functions of the storage scenario. `direct` names a Redis to use instead of the service."""

import functools
import os
import statistics
import time
from typing import Any

import redis


@functools.cache
def connection(direct: str | None) -> Any:
    return redis.Redis.from_url(direct or os.environ["REDIS_URL"])


def read_and_write(args: dict[str, Any]) -> dict[str, Any]:
    store = connection(args["direct"])
    size = sum(len(store.get(key)) for key in args["keys"])
    store.set(args["output"], size)
    return {"size": size}


def read_absent(args: dict[str, Any]) -> dict[str, Any]:
    return {"found": [connection(None).get(args["key"]) for _ in range(args["count"])]}


def time_gets(args: dict[str, Any]) -> dict[str, Any]:
    store = connection(args["direct"])
    times_us = []
    for _ in range(args["count"]):
        if args["pause_seconds"]:
            time.sleep(args["pause_seconds"])
        start = time.perf_counter()
        store.get(args["key"])
        times_us.append((time.perf_counter() - start) * 1e6)
    return {"median_us": statistics.median(times_us)}
