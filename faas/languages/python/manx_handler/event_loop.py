"""Serves an `async def` function. Each call is a task of its own, in a loop that never stops."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import select
import time
import warnings
from typing import TYPE_CHECKING, Any, NoReturn

from . import codec, native, replies, streams

if TYPE_CHECKING:
    from collections.abc import Callable

    Main = Callable[[object], Any]

# Kinds of frame, as in ring.h. Standard error's follows standard output's.
FRAME_STDOUT, FRAME_DECLINED = 5, 7
# The server's answer to the last.
HEARD = b"\x01"
# Calls that never wait still let the loop attend to its timers and sockets this often.
MAX_UNATTENDED_SECONDS = 0.001

# The variables of the detached call that a task works for.
_variables: contextvars.ContextVar[dict[bytes, bytes]] = contextvars.ContextVar("variables")
# The SDK runs this before it waits for a nested call.
before_waiting: Callable[[], None] | None = None


def current() -> Any:
    """The thread's loop, which the import may have bound its clients to."""
    import asyncio

    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _run_for_good(loop: Any) -> NoReturn:
    while True:
        # A task that raises these keeps the exception as its result too.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


async def _raise(error: BaseException) -> NoReturn:
    raise error


def serve_in_turn(main: Main) -> NoReturn:
    """The loop stands still between calls."""
    loop = current()
    # A turn of the loop costs several times a short call. So the first step of a call's task is
    # taken from the standard loop's queue, and run at once. Other loops have no such queue.
    ready = getattr(loop, "_ready", None)
    unchanged = contextvars.copy_context()

    def take_calls(ended: Any = None) -> None:
        attended = time.monotonic()
        while True:
            if ended is not None:
                is_success = not ended.cancelled() and ended.exception() is None
                if not (is_success and native.try_reply(ended.result())):
                    replies.send(ended.result)
            try:
                coroutine = native.run_calls(main)
            except BaseException as error:
                coroutine = _raise(error)
            is_quiet = ready is not None and not ready
            ended = loop.create_task(coroutine)
            if is_quiet and ready and time.monotonic() < attended + MAX_UNATTENDED_SECONDS:
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    ready.popleft()._run()
            if ready or not ended.done():
                ended.add_done_callback(take_calls, context=unchanged)
                return

    loop.call_soon(take_calls, context=unchanged)
    _run_for_good(loop)


class _Environment(dict):  # type: ignore[type-arg]  # Python 3.8 cannot subscript it.
    """Takes the place of `os.environ`'s table, and shows each call its own variables."""

    def __getitem__(self, name: bytes) -> Any:
        return _variables.get({}).get(name) or super().__getitem__(name)


def _log_by_call(lines: streams.LineBuffer, socket: int) -> None:
    kind, write_to_pipe = FRAME_STDOUT + lines.fileno() - 1, lines.write

    def write(data: bytes) -> int | None:
        activation_id = _variables.get({}).get(b"__OW_ACTIVATION_ID")
        is_sent = activation_id and native.send_frame(socket, activation_id, kind, data)
        return len(data) if is_sent else write_to_pipe(data)

    vars(lines)["write"] = write


def _pass_calls_to_threads() -> None:
    """A thread, or work for a pool of them, belongs to the call that started it."""
    import threading
    from concurrent.futures import ThreadPoolExecutor

    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def for_this_call(work: Any) -> Any:
        context = contextvars.Context()
        context.run(_variables.set, _variables.get({}))
        return functools.partial(context.run, work)

    def start_for_call(thread: threading.Thread) -> None:
        vars(thread)["run"] = for_this_call(thread.run)
        start(thread)

    def submit_for_call(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **named: Any) -> Any:
        def run(variables: dict[bytes, bytes]) -> Any:
            _variables.set(variables)
            return work(*args, **named)

        return submit(pool, run, _variables.get({}))

    threading.Thread.start = start_for_call  # type: ignore[assignment,method-assign]
    ThreadPoolExecutor.submit = submit_for_call  # type: ignore[assignment,method-assign]


def _decline_before_blocking(socket: int, take_calls: Callable[[], None]) -> None:
    """A wait on the loop's thread stops every call here, and the nested call could be one."""
    import asyncio

    global before_waiting

    def decline() -> None:
        global before_waiting
        if (loop := asyncio._get_running_loop()) is not serving or os.getpid() != pid:
            return
        before_waiting = None
        decline_concurrency(socket)
        while select.select([socket], [], []) and HEARD not in (os.read(socket, 4096) or HEARD):
            pass
        # That reading may have taken a wake too.
        loop.call_soon(take_calls, context=unchanged)

    serving, pid, unchanged = current(), os.getpid(), contextvars.copy_context()
    before_waiting = decline


def serve_concurrently(main: Main, socket: int) -> NoReturn:
    loop, running = current(), set()
    variables = _Environment(os.environ._data)  # type: ignore[attr-defined]
    variables.update(dict.fromkeys((b"__OW_ACTIVATION_ID", b"__OW_DEADLINE"), b""))
    for view in (os.environ, os.environb):
        vars(view)["_data"] = variables
    for lines in streams.LINE_BUFFERS:
        _log_by_call(lines, socket)
    _pass_calls_to_threads()

    def start(activation_id: bytes, deadline_ms: int, payload: bytes) -> None:
        _variables.set(
            {b"__OW_ACTIVATION_ID": activation_id, b"__OW_DEADLINE": b"%d" % deadline_ms}
        )
        try:
            coroutine = main(codec.decode(payload.decode()))
        except BaseException as error:
            coroutine = _raise(error)
        task = loop.create_task(coroutine)
        running.add(task)
        task.add_done_callback(functools.partial(finish, activation_id, codec.forget_payload()))

    def finish(activation_id: bytes, spellings: dict[int, tuple[float, str]], task: Any) -> None:
        running.remove(task)
        codec.recall_payload(spellings)
        status, text = replies.outcome_of(task.result)
        codec.forget_payload()
        streams.flush()
        native.send_frame(socket, activation_id, status, text.encode(errors="backslashreplace"))
        # Threads and tasks that outlive the call no longer work for it.
        _variables.get().clear()

    def take_calls() -> None:
        with contextlib.suppress(BlockingIOError):
            if not os.read(socket, 4096):
                os._exit(0)
        while (call := native.detach_call()) is not None:
            contextvars.copy_context().run(start, *call)

    _decline_before_blocking(socket, take_calls)
    os.set_blocking(socket, False)
    loop.add_reader(socket, take_calls)
    loop.call_soon(take_calls)
    _run_for_good(loop)


def decline_concurrency(socket: int) -> None:
    """Tells the server that the function can take only one call at a time."""
    native.send_frame(socket, b"0" * 32, FRAME_DECLINED, b"")
