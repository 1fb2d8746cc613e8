"""Measures Manx beside its peers. A missed target is reported, and is not a failure."""

import argparse
import dataclasses
import functools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from ..node import Node
from . import (
    agent,
    allocators,
    cluster,
    density,
    dispatching,
    flow,
    isolation,
    lending,
    model,
    network,
    poisson,
    power,
    scale,
    scenarios,
    serving,
    storage,
    tuning,
    warming,
    warmth,
    workflows,
)
from .neighbours import table as neighbours
from .scenarios import Figure

ALL = {
    "warm": serving.warm,
    "interfaces": serving.interfaces,
    "density": density.figures,
    "dispatching": dispatching.figures,
    "burst": scenarios.bursts,
    "cold": scenarios.cold_start,
    "many": scenarios.many_actions,
    "poisson": poisson.examples_under_load,
    "overload": poisson.overload,
    "scale": scale.figures,
    "warmth": warmth.figures,
    "power": power.figures,
    "storage": storage.figures,
    "calls": isolation.local_calls,
    "fresh": isolation.fresh_calls,
    "imports": isolation.shared_import,
    "flow": flow.figures,
    "cluster": cluster.figures,
    "workflows": workflows.figures,
    "warming": warming.figures,
}
# These need no node, and print tables of their own.
APART: dict[str, Callable[[TextIO], list[dict[str, object]]]] = {
    "lending": lending.report,
    "model": model.report,
    "agent": agent.report,
    "allocators": allocators.report,
    "tuning": tuning.report,
}
NAMES = [*ALL, *APART, "neighbours", "network"]


def verdict(figure: Figure) -> str:
    if figure.at_least is not None:
        target, is_met = f">= {figure.at_least:.2f}", figure.ratio >= figure.at_least
    elif figure.at_most is not None:
        target, is_met = f"<= {figure.at_most:.2f}", figure.ratio <= figure.at_most
    else:
        return ""
    return f"{target} {'met' if is_met else 'MISSED'}"


def row(name: str, manx: str, peer: str, ratio: str, target: str, peer_name: str) -> str:
    return f"{name:<46}{manx:>12}{peer:>12}{ratio:>8}  {target:<16}{peer_name}"


def describe(figure: Figure) -> str:
    digits = 0 if figure.unit == "/s" else 1
    manx, peer = (f"{value:,.{digits}f} {figure.unit}" for value in (figure.manx, figure.peer))
    return row(figure.name, manx, peer, f"{figure.ratio:.2f}x", verdict(figure), figure.peer_name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--only", action="append", choices=NAMES, help="run just this scenario")
    parser.add_argument(
        "--json", action="store_true", help="also print JSON; the table then goes to standard error"
    )
    neighbours.add_flags(parser)
    options = parser.parse_args()
    apart = APART.copy()
    apart["neighbours"] = functools.partial(neighbours.report, options)
    apart["network"] = functools.partial(network.report, options)
    table = sys.stderr if options.json else sys.stdout
    chosen = options.only or NAMES
    on_a_node = [name for name in chosen if name in ALL]
    if on_a_node:
        title = "software tier, keys and records on"
        print(row(title, "Manx", "peer", "ratio", "target", ""), file=table)
    figures: list[dict[str, object]] = []
    for name in on_a_node:
        with tempfile.TemporaryDirectory() as folder, Node(Path(folder)) as node:
            for figure in ALL[name](node):
                print(describe(figure), file=table, flush=True)
                figures.append({**dataclasses.asdict(figure), "ratio": figure.ratio})
    for name in (name for name in chosen if name in apart):
        print(file=table)
        figures += apart[name](table)
    if options.json:
        print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
