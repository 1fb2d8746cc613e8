"""What the modules' own code costs, in instructions."""

from ...guest.rig import EXCLUSIVE_SIBLINGS, KEEP
from .counted import CountedGuest

ROUND_TRIPS = 1001
MAX_ADDED_TO_SWITCH = 300
TILE_WAYS, SWITCH_MASKS = 0xFF, 1


def _switch(guest: CountedGuest, as_functions: bool = False) -> float:
    """One wake and one switch between two processes, with the pipe's write and read."""
    guest.run("cd /tmp; rm -f gate to from took; mkfifo gate to from took")
    pids = [
        guest.start("cd /tmp; exec load echo <to >from"),
        guest.start(f"cd /tmp; : <gate; exec load round-trips {ROUND_TRIPS} >to <from 2>took"),
    ]
    if as_functions:
        # Each function has half of the ways, so every switch changes the mask.
        words = (word for pid in pids for word in (pid, guest.thread(pid).start_ticks, pid, 4, 0))
        guest.require("tile-threads", len(pids), *words, answer=len(pids))
    return int(guest.run("cd /tmp; : >gate; cat took")) / 2


def switches(guest: CountedGuest) -> dict[str, float]:
    """The plain cost of a wake and a switch, and what each module adds to it."""
    plain = _switch(guest)
    with guest.lending([]):
        lend = _switch(guest)
    guest.run("insmod /manx_tile.ko record=1 record_classes=1")
    tile = []
    for flags in (0, SWITCH_MASKS):
        guest.require("tile-open")
        guest.require("tile-policies", 1, 0, 0, TILE_WAYS, flags)
        tile.append(_switch(guest, as_functions=True))
        guest.require("tile-close")
    guest.run("rmmod manx_tile")
    return {
        "no module": plain,
        "manx_lend adds": lend - plain,
        "manx_tile adds": tile[0] - plain,
        "manx_tile adds, with masks": tile[1] - plain,
    }


def _urgent_work(guest: CountedGuest) -> tuple[int, int]:
    """The time and the turns of the first CPU's high-priority workers, which run the rescue."""
    listing = guest.run(
        "for name in $(grep -ls '^kworker/0:[0-9]*H' /proc/[0-9]*/comm); do"
        " cat ${name%comm}schedstat; done"
    )
    rows = [list(map(int, line.split())) for line in listing.splitlines()]
    return sum(row[0] for row in rows), sum(row[2] for row in rows)


def rescue(guest: CountedGuest, cpus: int, held: int) -> float:
    """One pass, while threads are held on every CPU but the first and have nowhere to go."""
    guest.run("cd /tmp; rm -f gate input said; mkfifo gate input said")
    crowd = f"taskset -c 1-{cpus - 1} load crowd {held - 1}"
    pid = guest.start(f"cd /tmp; : <gate; exec {crowd} <input >said")
    feeder = guest.start("exec sleep 1000000 >/tmp/input")
    guest.require("open")
    guest.set_harvest(pid)
    guest.run("cd /tmp; : >gate; read started <said")
    guest.set_policy(*range(1, cpus), mode=KEEP, flags=EXCLUSIVE_SIBLINGS)
    guest.kill(feeder)
    guest.run("sleep 0.2")
    before = _urgent_work(guest)
    guest.run("sleep 0.2")
    after = _urgent_work(guest)
    guest.kill(pid)
    guest.require("close")
    return (after[0] - before[0]) / (after[1] - before[1])
