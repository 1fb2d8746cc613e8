"""The life of every function process: obey the server's orders until told to serve calls.

The first interpreter only forks. A child that loads an action is that action's template, and a
child of the template becomes a handler. sandbox/protocol.rs defines the orders.
"""

from __future__ import annotations

import gc
import os
import sys

from . import family, loader, serving
from .control import Channel, Report


def obey(channel: Channel) -> None:
    action: loader.Action | None = None
    is_forked = False
    children = family.Children()
    channel.send(Report(report="hello"))
    while True:
        children.tend_until_readable(channel)
        received = channel.receive()
        if received is None:
            children.kill_all()
            return
        order, fds = received
        if order["order"] == "fork":
            child_channel = children.fork(fds)
            if child_channel is not None:
                channel.close()
                channel = child_channel
                is_forked = action is not None
                channel.send(Report(report="hello"))
        elif order["order"] == "exec":
            os.dup2(channel.fileno(), 0)
            os.chdir(order["folder"])
            os.execve(order["argv"][0], order["argv"], order["env"])
        elif order["order"] == "load":
            with open(fds[0], "rb") as request:
                action = loader.load(request.read(), channel)
            if action is None:
                return
        elif order["order"] == "serve" and action is not None:
            channel.close()
            if is_forked:
                action.after_fork()
            serving.serve(action.main, fds)
        else:
            raise ValueError(f"unexpected order {order}")


def main() -> None:
    # The library is loaded by now, and programs that functions start must not load it.
    del os.environ["LD_PRELOAD"]
    del sys.path[0]
    channel = Channel(os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    serving.prepare_interpreter()
    family.adopt_orphans()
    gc.collect()
    gc.freeze()
    obey(channel)
    # Threads that an action started must not keep the process alive.
    os._exit(0)


main()
