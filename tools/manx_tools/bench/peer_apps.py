"""The same functions as bare applications, with no framework, keys or records."""

import json
import runpy
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from . import functions

Message = dict[str, Any]
Function = Callable[[Message], Message]
Wsgi = Callable[[Message, Callable[..., object]], list[bytes]]
Rsgi = Callable[[Any, Any], Awaitable[None]]
CONTENT_TYPE = ("content-type", "application/json")


def _wsgi(function: Function) -> Wsgi:
    def application(environ: Message, start: Callable[..., object]) -> list[bytes]:
        body = json.dumps(function(json.loads(environ["wsgi.input"].read()))).encode()
        start("200 OK", [CONTENT_TYPE, ("content-length", str(len(body)))])
        return [body]

    return application


def _rsgi(function: Function) -> Rsgi:
    async def application(_scope: object, protocol: Any) -> None:
        body = json.dumps(function(json.loads(await protocol()))).encode()
        protocol.response_bytes(200, [CONTENT_TYPE], body)

    return application


def _three_times(args: Message) -> Message:
    return functions.noop(functions.noop(functions.noop(args)))


def _enqueue(args: Message) -> Message:
    """Puts the call in a queue that survives a crash. No worker takes it out, which is cheaper."""
    return {"place": functions.store().rpush("calls", json.dumps(args))}


wsgi, rsgi = _wsgi(functions.noop), _rsgi(functions.noop)
print_wsgi, print_rsgi = _wsgi(functions.print_line), _rsgi(functions.print_line)
sequence_wsgi, sequence_rsgi = _wsgi(_three_times), _rsgi(_three_times)
increment_wsgi, enqueue_wsgi = _wsgi(functions.increment), _wsgi(_enqueue)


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


async def async_rsgi(_scope: object, protocol: Any) -> None:
    body = json.dumps(await functions.async_noop(json.loads(await protocol()))).encode()
    protocol.response_bytes(200, [CONTENT_TYPE], body)


async def web_rsgi(scope: Any, protocol: Any) -> None:
    """The function is shown the request, and chooses the response, as a web action is and does."""
    request = {
        "__ow_method": scope.method.lower(),
        "__ow_headers": dict(scope.headers.items()),
        "__ow_path": scope.path,
    }
    result = functions.web_page(json.loads(await protocol()) | request)
    protocol.response_bytes(200, [CONTENT_TYPE], json.dumps(result["body"]).encode())
