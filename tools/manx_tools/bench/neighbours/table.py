"""The table: which cells are measured, in what order, and whether Manx meets its targets."""

import argparse
import dataclasses
import math
import shutil
import signal
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from . import groups
from .cells import MODES, Cell, Episode, Rig, parent_group
from .jobs import NEIGHBOURS
from .primaries import PRIMARIES

MAX_P99_RATIO, MIN_IDLE_SHARE = 1.15, 0.90
MAX_FLOOD_P50_RATIO, MAX_FLOOD_P99_RATIO = 1.3, 5.0
MIN_FLOOD_MIB_PER_SECOND, MIN_FREE_SHARE = 20, 0.90
ALONE = "alone"
LINE = "{:<11}{:<10}{:<7}{:>9}{:>9}{:>10}{:>10}  {:<32}{}"
HEADER = ("Primary", "neighbour", "mode", "p50 ms", "p99 ms", "p50/alone", "p99/alone")


@dataclass(frozen=True)
class Row:
    """Each figure is a median over the rounds. One that does not apply is None."""

    primary: str
    neighbour: str
    mode: str
    p50_ms: float | None
    p99_ms: float | None
    p50_ratio: float | None
    p99_ratio: float | None
    idle_share: float | None
    busy_mib_per_second: float | None
    free_share: float | None
    """A flood's rate once the Primary is quiet, over its rate with no restraint."""
    primary_was_killed: bool
    job_was_killed: bool
    episodes: list[Episode]

    def is_explained(self) -> bool:
        """Whether `manx why` blames the neighbour alone, and names a resource that it takes."""
        is_blamed = all(episode.culprit == self.neighbour for episode in self.episodes)
        named = {episode.resource for episode in self.episodes}
        neighbour = NEIGHBOURS[self.neighbour]
        return is_blamed and bool(named & {neighbour.resource, neighbour.other_resource})

    def misses(self) -> Iterator[str]:
        is_flood = NEIGHBOURS[self.neighbour].resource == "disk"
        ceilings = [("p99", self.p99_ratio, MAX_FLOOD_P99_RATIO if is_flood else MAX_P99_RATIO)]
        floors = [("idle CPU", self.idle_share, MIN_IDLE_SHARE)] * (self.neighbour == "spinner")
        if is_flood:
            ceilings.append(("p50", self.p50_ratio, MAX_FLOOD_P50_RATIO))
            floors.append(("MiB/s", self.busy_mib_per_second, MIN_FLOOD_MIB_PER_SECOND))
            floors.append(("free rate", self.free_share, MIN_FREE_SHARE))
        yield from (f"{name} <= {most}x" for name, it, most in ceilings if it is None or it > most)
        yield from (f"{name} >= {least}" for name, it, least in floors if it is None or it < least)
        if self.primary_was_killed:
            yield "no Primary killed"
        if self.episodes and not self.is_explained():
            yield "the right resource and job"

    def progress(self) -> str:
        if self.job_was_killed:
            return "killed"
        if self.idle_share is not None:
            return f"{self.idle_share:.0%} of idle CPU"
        if self.busy_mib_per_second is not None:
            return f"{self.busy_mib_per_second:.0f} MiB/s, then {self.free_share or 0:.0%} of free"
        return "" if self.mode == ALONE else "still running"

    def remarks(self) -> Iterator[str]:
        if self.primary_was_killed:
            yield "PRIMARY KILLED"
        if self.mode == "manx":
            misses = ", ".join(self.misses())
            yield f"MISSED {misses}" if misses else "met"
            # Each resource and culprit once, with the last thing that the guard did.
            last = {(it.resource, it.culprit): it.action for it in self.episodes}
            told = [f"{resource}, {job}: {action}" for (resource, job), action in last.items()]
            yield f"why: {'; '.join(told)}" if told else "the guard did not act"

    def __str__(self) -> str:
        times = ("" if it is None else f"{it:.3f}" for it in (self.p50_ms, self.p99_ms))
        ratios = ("" if it is None else f"{it:.2f}x" for it in (self.p50_ratio, self.p99_ratio))
        names = (self.primary, self.neighbour, self.mode)
        return LINE.format(*names, *times, *ratios, self.progress(), ". ".join(self.remarks()))


def median(values: Iterator[float]) -> float | None:
    known = [value for value in values if not math.isnan(value)]
    return statistics.median(known) if known else None


def rows(rig: Rig, neighbour: str, modes: list[str], rounds: int) -> Iterator[Row]:
    """In each round the modes take turns, and the Primary runs alone just before the last."""
    cells: dict[str, list[Cell]] = {mode: [] for mode in (ALONE, *modes)}
    free_rates = []
    for _ in range(rounds):
        for mode in modes[:-1]:
            cells[mode].append(rig.beside(neighbour, mode))
        cells[ALONE].append(rig.alone(neighbour))
        cells[modes[-1]].append(rig.beside(neighbour, modes[-1]))
        is_flood = NEIGHBOURS[neighbour].resource == "disk"
        free_rates.append(rig.free_rate(neighbour) if is_flood else math.nan)
    for mode, measured in cells.items():
        pairs = list(zip(measured, cells[ALONE], strict=True))
        with_free_rates = zip(measured, free_rates, strict=True)
        yield Row(
            primary=rig.name,
            neighbour=neighbour,
            mode=mode,
            p50_ms=median(cell.p50_ms for cell in measured),
            p99_ms=median(cell.p99_ms for cell in measured),
            p50_ratio=median(cell.p50_ms / alone.p50_ms for cell, alone in pairs),
            p99_ratio=median(cell.p99_ms / alone.p99_ms for cell, alone in pairs),
            idle_share=median(cell.idle_share for cell in measured),
            busy_mib_per_second=median(cell.busy_mib_per_second for cell in measured),
            free_share=median(cell.quiet_mib_per_second / free for cell, free in with_free_rates),
            primary_was_killed=any(cell.primary_was_killed for cell in measured),
            job_was_killed=any(cell.job_was_killed for cell in measured),
            episodes=[episode for cell in measured for episode in cell.episodes],
        )


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("1 is the least")
    return int(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group(
        "the neighbours scenario; network takes --rounds and --seconds"
    )
    for flag, names in (("primaries", PRIMARIES), ("neighbours", NEIGHBOURS), ("modes", MODES)):
        flags.add_argument(f"--{flag}", nargs="+", choices=[*names], default=[*names])
    flags.add_argument("--rounds", type=count, default=1, help="how often each cell is measured")
    flags.add_argument("--seconds", type=count, default=4, help="how long each cell is measured")
    flags.add_argument(
        "--disk", type=Path, default=Path("/var/tmp"), help="a folder on a disk with 3 GiB free"
    )


def lack(options: argparse.Namespace) -> str | None:
    programs = {name: at for it in options.primaries for name, at in PRIMARIES[it].programs.items()}
    if any(NEIGHBOURS[name].resource == "disk" for name in options.neighbours):
        programs["fio"] = shutil.which("fio")
    if not options.disk.is_dir():
        return f"the folder {options.disk}"
    return groups.lack() or next((name for name, at in programs.items() if at is None), None)


def report(options: argparse.Namespace, out: TextIO) -> list[dict[str, object]]:
    if missing := lack(options):
        print(f"The table of neighbours is left out: it needs {missing}.", file=out)
        return []
    # However it is stopped, its groups and files must go.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    print(LINE.format(*HEADER, "the neighbour", "").rstrip(), file=out, flush=True)
    modes = [mode for mode in MODES if mode in options.modes]
    figures: list[dict[str, object]] = []
    with parent_group() as parent:
        for primary in options.primaries:
            with Rig(primary, parent, options.disk.resolve(), options.seconds) as rig:
                for neighbour in options.neighbours:
                    for row in rows(rig, neighbour, modes, options.rounds):
                        print(str(row).rstrip(), file=out, flush=True)
                        name = f"{primary} beside {neighbour}: {row.mode}"
                        figures.append({"name": name, **dataclasses.asdict(row)})
    return figures
