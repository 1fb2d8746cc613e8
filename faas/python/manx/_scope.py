"""Keeps what runs inside `manx.transaction` from reaching storage outside it.

A connection may come from any client and be shared by any threads. So before each send to storage,
a `MANX.JOIN`, which has no reply, tells the service whose commands follow. What cannot be followed
in that way is refused. The hooks are installed at a handler's first transaction.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Callable
from urllib.parse import urlsplit

# How long a thread that is in no transaction waits for those of other threads.
PATIENCE_SECONDS = 5
_PROCESS_EVENTS = frozenset(
    ["os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"]
)


class TransactionError(Exception):
    """A transaction met too many conflicts, lost its connection, or refused something."""


class Scope:
    """One attempt at a transaction."""

    def __init__(self) -> None:
        self.id = os.urandom(16).hex().encode()
        # The connection that began it. Whichever thread sends on that is part of it.
        self.socket: socket.socket | None = None
        self.ended = threading.Event()
        self.is_open = self.is_committed = self.has_failed_inside = False

    def open(self) -> None:
        """Call it once the service has accepted MANX.BEGIN."""
        _services.add(self.socket and _peer(self.socket))
        self.is_open = True
        _open.add(self)


_thread = threading.local()
_open: set[Scope] = set()
_services: set[object] = set()
_joined: weakref.WeakKeyDictionary[socket.socket, Scope] = weakref.WeakKeyDictionary()
_installing = threading.Lock()
_sendall = socket.socket.sendall
os.register_at_fork(after_in_child=_open.clear)


def current() -> Scope | None:
    """The thread's transaction. One that failed still counts, so its late writes are refused."""
    scope: Scope | None = getattr(_thread, "scope", None)
    return None if scope is None or scope.is_committed else scope


@contextlib.contextmanager
def entered() -> Iterator[Scope]:
    _install()
    _thread.scope = scope = Scope()
    try:
        yield scope
    finally:
        _thread.scope = None
        _open.discard(scope)
        scope.ended.set()
        # The function may have imported more.
        _install()


def _peer(connection: socket.socket) -> object:
    try:
        return connection.getpeername()[:2]
    except OSError:
        return None


def _join(connection: socket.socket, scope: Scope | None) -> None:
    if _joined.get(connection) is scope:
        return
    if scope is None:
        _sendall(connection, b"*1\r\n$9\r\nMANX.JOIN\r\n")
        del _joined[connection]
    else:
        _sendall(connection, b"*2\r\n$9\r\nMANX.JOIN\r\n$32\r\n%s\r\n" % scope.id)
        _joined[connection] = scope


def _before_send(connection: socket.socket) -> None:
    scope = current()
    if scope is None and not _open:
        if _joined:
            _join(connection, None)
    elif scope is not None and not (scope.is_open or scope.ended.is_set()):
        scope.socket = connection
        _join(connection, None)
    elif (peer := _peer(connection)) in _services:
        if scope is not None and scope.ended.is_set():
            raise TransactionError("this thread's transaction has been undone")
        if not any(it.socket is connection for it in _open.copy()):
            if scope is None:
                _await_others()
            _join(connection, scope)
    elif scope is not None and peer == _api_address():
        raise TransactionError("inside manx.transaction, call actions with manx.invoke, not HTTP")


def _api_address() -> object:
    api = urlsplit(os.environ.get("__OW_API_HOST", ""))
    return api.hostname, api.port


def _await_others() -> None:
    """Waits for other threads' transactions. One that waits for this thread would never end."""
    if not all(scope.ended.wait(PATIENCE_SECONDS) for scope in _open.copy()):
        raise TransactionError(
            "this thread is outside a transaction that may be waiting for it; give it the "
            "transaction's client, start it inside, or use a ThreadPoolExecutor"
        )


def _refuse_process(_: object = None) -> None:
    if current() is not None:
        raise TransactionError(
            "another process cannot be part of manx.transaction; use it before or after, or "
            "annotate the action `transaction`"
        )


def _refuse_pool(pool: object) -> None:
    if not isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool):
        _refuse_process()


def _audit(event: str, _: object) -> None:
    if event in _PROCESS_EVENTS:
        _refuse_process()


def _in_current_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function so that another thread runs it in this thread's transaction, if any."""
    scope = current()

    def run(*args: Any, **kwargs: Any) -> Any:
        _thread.scope = scope
        try:
            return function(*args, **kwargs)
        finally:
            _thread.scope = None

    return run


def _before_start(thread: Any) -> None:
    if current() is not None:
        thread.run = _in_current_scope(thread.run)


def _preceded_by(check: Callable[[Any], None]) -> Callable[[Any], Any]:
    """A decorator that first gives `check` the first argument."""

    def decorate(original: Any) -> Any:
        def checked(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            check(first)
            return original(first, *args, **kwargs)

        return checked

    return decorate


def _propagate_scope(submit: Any) -> Any:
    def submit_in_scope(executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(executor, _in_current_scope(function), *args, **kwargs)

    return submit_in_scope


# By module, then class if there is one, and name. Each is removed from here as it is installed.
_hooks = {
    ("socket", "socket", "send"): _preceded_by(_before_send),
    ("socket", "socket", "sendall"): _preceded_by(_before_send),
    ("socket", "socket", "sendmsg"): _preceded_by(_before_send),
    ("threading", "Thread", "start"): _preceded_by(_before_start),
    ("concurrent.futures.thread", "ThreadPoolExecutor", "submit"): _propagate_scope,
    ("concurrent.futures.process", "ProcessPoolExecutor", "submit"): _preceded_by(_refuse_process),
    ("multiprocessing.process", "BaseProcess", "start"): _preceded_by(_refuse_process),
    ("multiprocessing.pool", "Pool", "_check_running"): _preceded_by(_refuse_pool),
    ("multiprocessing.queues", "Queue", "put"): _preceded_by(_refuse_process),
    ("multiprocessing.queues", "JoinableQueue", "put"): _preceded_by(_refuse_process),
    ("multiprocessing.connection", "Connection", "_send_bytes"): _preceded_by(_refuse_process),
    # It starts multiprocessing's new interpreters, and raises no audit event.
    ("_posixsubprocess", "", "fork_exec"): _preceded_by(_refuse_process),
}


@functools.lru_cache(maxsize=None)
def _install_once() -> None:
    __import__("_posixsubprocess")
    sys.addaudithook(_audit)


def _install() -> None:
    """Hooks the modules that have been imported, as importing the rest would take milliseconds."""
    with _installing:
        _install_once()
        for module, class_name, name in list(_hooks):
            found = sys.modules.get(module)
            owner = getattr(found, class_name, None) if class_name else found
            if original := getattr(owner, name, None):
                hook = _hooks.pop((module, class_name, name))(original)
                setattr(owner, name, functools.wraps(original)(hook))
