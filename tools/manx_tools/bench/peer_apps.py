"""The same functions as bare applications, with no framework, keys or records."""

import json
import runpy
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from . import functions

Message = dict[str, Any]
Wsgi = Callable[[Message, Callable[..., object]], list[bytes]]
CONTENT_TYPE = ("content-type", "application/json")


def _wsgi(function: Callable[[Message], Message]) -> Wsgi:
    def application(environ: Message, start: Callable[..., object]) -> list[bytes]:
        body = json.dumps(function(json.loads(environ["wsgi.input"].read()))).encode()
        start("200 OK", [CONTENT_TYPE, ("content-length", str(len(body)))])
        return [body]

    return application


wsgi = _wsgi(functions.noop)


def burst_wsgi() -> Wsgi:
    import numpy  # noqa: F401  Before the workers fork, as Manx's template does.

    return _wsgi(functions.wait_compute_wait)


def example_wsgi(name: str) -> Wsgi:
    """Each worker calls this for itself. An order's two steps are plain calls."""
    examples = Path(__file__).parents[3] / "examples"
    if name != "order":
        return _wsgi(runpy.run_path(str(examples / f"{name}.py"))["main"])
    steps = runpy.run_path(str(examples / "orders.py"))
    return _wsgi(lambda args: steps["place"](steps["price"](args)))


async def asgi(
    _scope: Message,
    receive: Callable[[], Awaitable[Message]],
    send: Callable[[Message], Awaitable[None]],
) -> None:
    message = await receive()
    if message["type"] != "http.request":
        return
    body = json.dumps(functions.noop(json.loads(message["body"]))).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def rsgi(_scope: object, protocol: Any) -> None:
    body = json.dumps(functions.noop(json.loads(await protocol()))).encode()
    protocol.response_bytes(200, [CONTENT_TYPE], body)
