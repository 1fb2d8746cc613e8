"""Calls other actions of the same namespace from inside a function, without the network.

```python
import manx

def main(args):
    price = manx.invoke("price", {"item": args["item"]})
    stock, reviews = manx.invoke_all([("stock", args), ("reviews", args)])
    manx.start("audit", args)
```
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from . import _link
from ._scope import TransactionError
from ._transactions import transaction

__all__ = [
    "ActionError",
    "CallError",
    "Refused",
    "TransactionError",
    "invoke",
    "invoke_all",
    "start",
    "transaction",
]

_STATUSES = ("success", "application error", "action developer error", "whisk internal error")
_ACCEPTED = 202
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_decode: Any = json.JSONDecoder().raw_decode
# The handler's codec keeps numbers that a float only approximates. A new interpreter lacks it.
if _codec := sys.modules.get("manx_handler.codec"):
    _encode, _decode = _codec.encode, _codec.scan


class CallError(Exception):
    """A call gave no result."""


class Refused(CallError):
    """The action was not run. `code` is the HTTP status that the API would give."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message


class ActionError(CallError):
    """The action ran and failed. `status` and `result` are as in its record."""

    def __init__(self, action: str, activation_id: str, status: str, result: Any) -> None:
        super().__init__(action, activation_id, status, result)
        self.action, self.activation_id = action, activation_id
        self.status, self.result = status, result

    def __str__(self) -> str:
        return f"{self.action} failed: {self.result['error']}"


def invoke(action: str, parameters: Mapping[str, Any] | None = None) -> Any:
    """Runs an action and returns its result."""
    return _result(action, _link.exchange([_request(action, parameters)], wait=True)[0])


def invoke_all(calls: Iterable[tuple[str, Mapping[str, Any] | None]]) -> list[Any]:
    """Runs them at once. When all have ended, returns their results or raises the first error."""
    requests = [_request(action, parameters) for action, parameters in calls]
    replies = _link.exchange(requests, wait=True)
    return [_result(request[0], reply) for request, reply in zip(requests, replies)]


def start(action: str, parameters: Mapping[str, Any] | None = None) -> str:
    """Returns the activation's id as soon as the invocation is stored. In a transaction it returns
    at once, and the invocation is stored only if that commits."""
    code, activation_id, body = _link.exchange([_request(action, parameters)], wait=False)[0]
    if code != _ACCEPTED:
        raise Refused(code, body.decode())
    return activation_id.decode()


def _request(action: str, parameters: Mapping[str, Any] | None) -> _link.Request:
    # A lone surrogate becomes its escape.
    payload = _encode(dict(parameters or {})).encode(errors="backslashreplace")
    size = len(payload) + len(action.encode())
    if len(payload) > _link.MAX_PAYLOAD_BYTES or len(action.encode()) > _link.MAX_NAME_BYTES:
        raise Refused(413, f"the call is larger than allowed: {size} bytes")
    return action, payload


def _result(action: str, reply: _link.Reply) -> Any:
    code, activation_id, body = reply
    if code >= len(_STATUSES):
        raise Refused(code, body.decode())
    result = _decode(body.decode(), 0)[0]
    if code != 0:
        raise ActionError(action, activation_id.decode(), _STATUSES[code], result)
    return result
