"""A function that times its own calls to another. Manx deploys this file."""

import base64
import http.client
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

PATH = "/api/v1/namespaces/_/actions/noop?blocking=true&result=true"


def local() -> Callable[[dict[str, int]], Any]:
    import manx

    return lambda parameters: manx.invoke("noop", parameters)


def over_http() -> Callable[[dict[str, int]], Any]:
    """The standard library's client, which is lighter than the usual ones."""
    connection = http.client.HTTPConnection(urlsplit(os.environ["__OW_API_HOST"]).netloc)
    key = base64.b64encode(os.environ["__OW_API_KEY"].encode()).decode()
    headers = {"Authorization": f"Basic {key}", "Content-Type": "application/json"}

    def call(parameters: dict[str, int]) -> Any:
        connection.request("POST", PATH, json.dumps(parameters).encode(), headers)
        return json.loads(connection.getresponse().read())

    return call


def main(args: dict[str, Any]) -> dict[str, float]:
    call, seconds = local() if args["road"] == "local" else over_http(), []
    for number in range(args["calls"]):
        start = time.perf_counter()
        result = call({"n": number})
        seconds.append(time.perf_counter() - start)
        if result != {"n": number}:
            raise RuntimeError(f"call {number} gave {result}")
    return {"median_us": statistics.median(seconds) * 1e6}
