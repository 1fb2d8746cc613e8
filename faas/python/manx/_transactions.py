"""Transactions over part of a function."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, TypeVar

_Result = TypeVar("_Result")
MAX_ATTEMPTS = 32


class TransactionError(Exception):
    """A transaction wrote nothing, for too many conflicts or a lost connection."""


class _Watchman:
    """A client that connected again by itself would go on outside the transaction."""

    is_on = True

    def connected(self, connection: Any) -> None:
        if self.is_on:
            connection.disconnect()
            raise TransactionError("the connection to storage was lost")


def _ends(client: Any, command: str) -> bool:
    """False after a conflict."""
    try:
        client.execute_command(command)
    except Exception as error:
        if not str(error).startswith("CONFLICT"):
            raise
        return False
    return True


def transaction(store: Any, function: Callable[[Any], _Result]) -> _Result:
    """Calls `function` with a client like `store`, which is redis-py's, whose commands take effect
    together when it returns. It is called again after a conflict. If it raises, none does."""
    watchman = _Watchman()
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(store.client())
        client.execute_command("MANX.BEGIN")
        client.connection.register_connect_callback(watchman.connected)
        stack.callback(setattr, watchman, "is_on", False)
        for attempt in range(MAX_ATTEMPTS):
            if attempt:
                client.execute_command("MANX.BEGIN")
            try:
                result = function(client)
            except BaseException:
                # It may have failed only for seeing part of another's work.
                if _ends(client, "MANX.ABORT"):
                    raise
            else:
                if _ends(client, "MANX.COMMIT"):
                    return result
        client.connection.disconnect()
    raise TransactionError(f"it met a conflict {MAX_ATTEMPTS} times")
