"""The life of every function process: follow the server's orders until told to serve calls.

In faas/sandbox/src, lib.rs shows who forks whom, and protocol.rs defines the orders.
"""

from __future__ import annotations

import gc
import os
import sys
from typing import Any

from . import (
    cell,
    children,
    confinement,
    enclosure,
    generators,
    landlock,
    loader,
    preloading,
    serving,
)
from .control import Channel, Report


class Process:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.children = children.Children()
        self.cell: cell.Cell | None = None
        self.action: loader.Action | None = None
        # The random generators of the shared import that this process holds.
        self.generators: generators.Generators | None = None

    def follow_orders(self) -> None:
        self.channel.send(Report(report="hello"))
        while True:
            self.children.reap_until_readable(self.channel)
            received = self.channel.receive()
            if received is None:
                self.children.kill_all()
                return
            order, fds = received
            try:
                report: Report | None = getattr(self, f"on_{order['order']}")(order, fds)
            except OSError as error:
                report = Report(report="failed", error=error.strerror or str(error))
            if report is not None:
                self.channel.send(report)
                if report["report"] == "failed":
                    return

    def on_fork(self, order: Any, fds: list[int]) -> Report | None:
        if self.cell is not None:
            self.cell.claim_files()
        channel = self.children.fork(fds, order["in_new_namespace"])
        if channel is None:
            return None
        self.channel.close()
        self.channel = channel
        if self.cell is not None:
            self.cell.close()
            self.cell = None
        if self.action is not None:
            self.action.is_forked = True
        return Report(report="hello")

    def on_enclose(self, order: Any, _: list[int]) -> Report:
        enclosure.enclose(order, self.channel)
        return Report(report="hello")

    def on_probe(self, _order: Any, _: list[int]) -> Report:
        return Report(report="probed", landlock_version=landlock.version())

    def on_preload(self, order: Any, _: list[int]) -> Report:
        self._renew_generators()
        self.generators, report = preloading.preload(order)
        return report

    def on_prepare(self, order: Any, fds: list[int]) -> Report:
        cell.join_cgroups(fds)
        if order["has_namespaces"]:
            self.cell = cell.Cell()
        return Report(report="done")

    def on_mount(self, order: Any, _: list[int]) -> Report:
        assert self.cell is not None
        self.cell.mount_files(order)
        return Report(report="done")

    def on_release(self, _order: Any, _: list[int]) -> None:
        if self.cell is not None:
            self.cell.release_files()

    def on_view(self, _: Any, fds: list[int]) -> None:
        handler = Channel(fds[0])
        if self.cell is not None:
            self.cell.send_view(handler)
        handler.close()

    def on_confine(self, order: Any, _: list[int]) -> Report:
        confinement.confine(order)
        return Report(report="done")

    def on_exec(self, order: Any, _: list[int]) -> None:
        os.dup2(self.channel.fileno(), 0)
        os.chdir(order["folder"])
        confinement.keep_chroot_through_exec()
        os.execve(order["argv"][0], order["argv"], order["env"])

    def on_load(self, _: Any, fds: list[int]) -> Report:
        with open(fds[0], "rb") as file:
            request = file.read()
        self._renew_generators()
        self.action, report = loader.load(request)
        return report

    def on_enter(self, order: Any, fds: list[int]) -> Report:
        confinement.enter_view(Channel(fds[0]))
        if order["is_fresh"]:
            confinement.shut_out_other_handlers()
        return Report(report="done")

    def on_serve(self, order: Any, fds: list[int]) -> None:
        assert self.action is not None
        self.channel.close()
        self.action.serve(fds, order["number"], order["is_single_use"])

    def _renew_generators(self) -> None:
        """Whatever is forked from a shared import would otherwise draw the same numbers."""
        if self.generators is not None:
            self.generators.renew()


def main() -> None:
    # The library is loaded by now, and programs that functions start must not load it.
    del os.environ["LD_PRELOAD"]
    del sys.path[0]
    channel = Channel(os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    serving.prepare_interpreter()
    generators.note_seeds()
    children.adopt_orphans()
    gc.collect()
    gc.freeze()
    Process(channel).follow_orders()
    # Threads that an action started must not keep the process alive.
    os._exit(0)


main()
