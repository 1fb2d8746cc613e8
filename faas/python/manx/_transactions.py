"""Transactions over part of a function."""

from __future__ import annotations

from typing import Any, Callable, NoReturn, TypeVar

from . import _scope
from ._scope import TransactionError

_Result = TypeVar("_Result")
MAX_ATTEMPTS = 32


def _begins(client: Any, scope: _scope.Scope) -> bool:
    """False if the whole function is in a transaction already."""
    return client.execute_command("MANX.BEGIN", scope.id) not in ("NESTED", b"NESTED")


def _ends(client: Any, command: str) -> bool:
    """False after a conflict."""
    try:
        client.execute_command(command)
    except Exception as error:
        if str(error).startswith("CONFLICT"):
            return False
        # A client connects again by itself, and may then repeat a commit that had arrived.
        if "not the connection that began" in str(error):
            raise TransactionError("the connection to storage was lost") from None
        raise
    return True


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TransactionError("this client's transaction has been undone")


def _run_attempts(client: Any, function: Callable[[Any], _Result]) -> _Result:
    for _ in range(MAX_ATTEMPTS):
        with _scope.entered() as scope:
            if not _begins(client, scope):
                break
            scope.open()
            try:
                result = function(client)
                if scope.has_failed_inside:
                    raise TransactionError("a transaction inside it failed")
            except BaseException:
                # It may have failed only for seeing part of another's work.
                if _ends(client, "MANX.ABORT"):
                    raise
            else:
                scope.is_committed = _ends(client, "MANX.COMMIT")
                if scope.is_committed:
                    return result
    else:
        client.connection.disconnect()
        raise TransactionError(f"it met a conflict {MAX_ATTEMPTS} times")
    try:
        return function(client)
    except BaseException:
        client.execute_command("MANX.ABORT")
        raise


def transaction(store: Any, function: Callable[[Any], _Result]) -> _Result:
    """Calls `function` with a client like `store`, which is redis-py's. All that it does to storage
    takes effect together when it returns. It is called again after a conflict. If it raises,
    nothing takes effect."""
    if outer := _scope.current():
        try:
            return function(store)
        except BaseException:
            outer.has_failed_inside = True
            raise
    with store.client() as client:
        try:
            return _run_attempts(client, function)
        except BaseException:
            # A thread that still has the client would go on outside the transaction.
            client.execute_command = client.pipeline = _refuse
            raise
