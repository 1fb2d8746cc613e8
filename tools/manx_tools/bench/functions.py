"""The functions under test. Manx deploys this file, and peer_apps.py imports it."""

import functools
import os
import time
from typing import Any

WAIT_SECONDS = 0.010
COMPUTE_SECONDS = 0.002


def noop(args: dict[str, Any]) -> dict[str, Any]:
    return args


async def async_noop(args: dict[str, Any]) -> dict[str, Any]:
    return args


def print_line(args: dict[str, Any]) -> dict[str, Any]:
    print("called with", len(args), "parameters", flush=True)
    return args


def web_page(args: dict[str, Any]) -> dict[str, Any]:
    return {"body": {"n": args["n"], "method": args["__ow_method"]}}


@functools.cache
def store() -> Any:
    import redis

    return redis.Redis.from_url(os.environ["REDIS_URL"])


def increment(_args: dict[str, Any]) -> dict[str, Any]:
    return {"count": store().incr("count")}


def compute(args: dict[str, Any]) -> dict[str, Any]:
    end = time.thread_time() + COMPUTE_SECONDS
    while time.thread_time() < end:
        pass
    return args


def wait_compute_wait(args: dict[str, Any]) -> dict[str, Any]:
    """Stands for a function that fetches, works and stores. Its server imports numpy first."""
    import numpy as np

    time.sleep(WAIT_SECONDS)
    values = np.arange(2048.0)
    # CPU time, so that a call does the same work however often it is preempted.
    end = time.thread_time() + COMPUTE_SECONDS
    while time.thread_time() < end:
        values = np.sqrt(values + 1)
    time.sleep(WAIT_SECONDS)
    return {"n": args["n"], "sum": float(values.sum())}
