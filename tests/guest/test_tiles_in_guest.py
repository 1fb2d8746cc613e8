"""manx_tile, with its recording back end in place of the registers that an emulator lacks."""

import errno
import json
import random
import re
from types import SimpleNamespace

import pytest
from support import eventually
from support.guest_tiles import ALL_WAYS, SYSROOT, writes_in

from manx_tools.node import MANX

CORE, SIBLING = 2, 3
SWITCH_MASKS, BLOCK, WAKE = 1, 1, 2
CLASSES = "/sys/module/manx_tile/parameters/record_classes"


class Tiler:
    """Controls the module. Its functions are processes that run once whenever they are poked."""

    def __init__(self, rig, parameters):
        self.rig, self.run, self.tids, self._words = rig, rig.guest.run, {}, []
        self.run(f"insmod /manx_tile.ko {parameters}")
        assert rig.ask("tile-open") == 0

    def follow(self, *cpus, flags=0, ways=ALL_WAYS):
        words = [word for cpu in cpus for word in (cpu, cpu & ~1, ways, flags)]
        return self.rig.ask("tile-policies", len(cpus), *words)

    def start(self, name, cpu=CORE, program="cat"):
        pipe = f"/tmp/pipe{name}"
        self.run(f"rm -f {pipe}; mkfifo {pipe}")
        tid = self.tids[name] = self.rig.background(f"exec taskset -c {cpu} {program} <>{pipe}")
        # On Linux 5.10, wchan is always 0.
        eventually(lambda: "pipe" in self.run(f"cat /proc/{tid}/wchan /proc/{tid}/stack"))
        return tid

    def add(self, function, ways, code_ways=0, **options):
        tid = self.start(function, **options)
        self._words += [tid, self.rig.thread(tid).start_ticks, function, ways, code_ways]
        count = len(self._words) // 5
        assert self.rig.ask("tile-threads", count, *self._words) == count
        return tid

    def poke(self, *names):
        """The shell that does it keeps off the cores that are followed."""
        wait = "until grep -q pipe /proc/{0}/wchan /proc/{0}/stack; do :; done"
        steps = [f"echo >/tmp/pipe{name}; {wait.format(self.tids[name])}" for name in names]
        self.run("cat >/tmp/poke <<'END'\n" + "\n".join(steps) + "\nEND\ntaskset -c 1 sh /tmp/poke")

    def core(self, cpu=CORE):
        return SimpleNamespace(**self.rig.ask("tile-core", cpu))


@pytest.fixture
def recorder(rig):
    return Tiler(rig, "record=1 record_classes=0,0,3,4")


def test_without_cat_it_refuses_to_switch_and_still_keeps_the_table(rig):
    tiler = Tiler(rig, "")
    assert (tiler.core().registers, tiler.follow(CORE, flags=SWITCH_MASKS)) == (
        0,
        -errno.EOPNOTSUPP,
    )
    for function, ways in ((1, 8), (2, 4), (3, 4), (4, 2)):
        tiler.add(function, ways)
    tiler.start("stranger")
    assert tiler.follow(CORE) == 0
    tiler.poke(1, 2, "stranger", 3, 1, 4)
    # The fourth takes its ways from the one that ran longest ago.
    held = [[4, 0x300, 0x300], [1, 0xFF, 0xFF], [3, 0xF000, 0xF000], [2, 0xF00, 0xC00]]
    assert (tiler.core().states, tiler.core().mask_writes) == (held, 0)
    assert tiler.core(0).states == []


def test_blocks_and_wakes_are_published_in_order(recorder):
    tid = recorder.add(7, 4)
    assert recorder.follow(CORE) == 0
    recorder.poke(7, 7, 7)
    events = recorder.core().events
    assert [event[:3] for event in events] == [[tid, 7, WAKE], [tid, 7, BLOCK]] * 3
    assert [event[3] for event in events] == sorted(event[3] for event in events)


def test_every_thread_runs_in_its_own_mask_with_more_tiles_than_classes(recorder):
    draw = random.Random(7)
    widths = {function: draw.choice([1, 1, 2, 4, 8]) for function in range(1, 21)}
    tids = {recorder.add(function, ways): function for function, ways in widths.items()}
    stranger = recorder.start("stranger")
    stop = recorder.rig.trace("sched:sched_switch", "manx_tile:*")
    assert recorder.follow(CORE, flags=SWITCH_MASKS) == 0
    order = draw.choices([*widths, *["stranger"] * 5], k=80)
    recorder.poke(*order, 1)
    states, trace = recorder.core().states, stop()

    # The module's probe is the older, so its events come just before the switch's own.
    mask, ran = ALL_WAYS, []
    for line in trace.splitlines():
        for cpu, register, value in writes_in(line):
            assert (cpu, register, value != mask) == (CORE, 3, True)
            mask = value
        switch = re.search(rf"\[00{CORE}\].*next_pid=(\d+)", line)
        if switch and int(switch[1]) in tids:
            ran.append((tids[int(switch[1])], mask))
            assert mask.bit_count() == widths[ran[-1][0]]
        elif switch and int(switch[1]) == stranger:
            assert mask == ALL_WAYS
    assert {function for function, _ in ran} == set(order) - {"stranger"} | {1}

    # What the table says is held is what no later mask has covered.
    held, covered = {}, 0
    for function, tile in reversed(ran):
        held.setdefault(function, [function, tile, tile & ~covered])
        covered |= tile
    assert states == [state for state in held.values() if state[2]]


def test_siblings_share_a_table_and_need_a_class_each(recorder):
    recorder.add(1, 4)
    recorder.add(2, 2, cpu=SIBLING)
    recorder.run(f"echo 0,0,3,3 >{CLASSES}")
    assert recorder.follow(CORE, SIBLING, flags=SWITCH_MASKS) == -errno.EBUSY
    assert recorder.follow(0, flags=SWITCH_MASKS) == -errno.ENXIO
    assert recorder.core().class_id == 0
    recorder.run(f"echo 0,0,3,4 >{CLASSES}")
    assert recorder.follow(CORE, SIBLING, flags=SWITCH_MASKS, ways=0xFF0) == 0
    stop = recorder.rig.trace("manx_tile:manx_tile_record")
    recorder.poke(1, 2)
    assert recorder.core().states == [[2, 0x300, 0x300], [1, 0xF0, 0xF0]]
    tiles = [write for write in writes_in(stop()) if write[2] != ALL_WAYS]
    assert set(tiles) == {(CORE, 3, 0xF0), (SIBLING, 4, 0x300)}


def test_code_and_data_get_a_mask_each_under_cdp(rig):
    tiler = Tiler(rig, "record=1 record_cdp=1 record_classes=0,0,3,4")
    tiler.add(1, 8, code_ways=2)
    assert tiler.follow(CORE, flags=SWITCH_MASKS) == 0
    stop = rig.trace("manx_tile:manx_tile_record")
    tiler.poke(1)
    assert writes_in(stop())[:2] == [(CORE, 6, 0xFC), (CORE, 7, 0x3)]


@pytest.mark.parametrize("ending", ["close", "offline", "lost class"])
def test_the_mask_is_put_back(recorder, ending):
    recorder.add(1, 4, program="sh")
    stop = recorder.rig.trace("manx_tile:manx_tile_record")
    assert recorder.follow(CORE, flags=SWITCH_MASKS) == 0
    recorder.run("echo 'while :; do :; done' >/tmp/pipe1")
    eventually(lambda: recorder.core().mask_writes)
    if ending == "close":
        recorder.rig.ask("tile-close")
    elif ending == "offline":
        recorder.run(f"echo 0 >/sys/devices/system/cpu/cpu{CORE}/online")
    else:
        recorder.run(f"echo 0,0,0,4 >{CLASSES}; taskset -c {CORE} true")
    eventually(lambda: recorder.core().class_id == 0)
    writes = writes_in(stop())
    assert (writes[0], writes[-1]) == ((CORE, 3, 0xF), (CORE, 3, ALL_WAYS))
    assert recorder.core().lost_classes == (ending == "lost class")


def test_what_a_function_starts_is_its_own_from_birth(recorder):
    parent = recorder.add(5, 4, program="sh")
    assert recorder.follow(CORE, SIBLING) == 0
    recorder.run(f"echo 'taskset -c {SIBLING} sleep 0.01' >/tmp/pipe5")
    events = eventually(lambda: recorder.core(SIBLING).events)
    assert {(tid != parent, function) for tid, function, *_ in events} == {(True, 5)}


def test_only_root_opens_the_device_and_only_one_controls_it(recorder):
    attempt = recorder.rig.guest.attempt
    assert "busy" in attempt("exec 5<>/dev/manx_tile")[1]
    recorder.run("chmod 666 /dev/manx_tile")
    refusal = attempt("/bin/setpriv --reuid 65534 sh -c 'exec 5</dev/manx_tile'")[1]
    assert "manx_tile: Operation not permitted" in refusal
    assert attempt("rmmod manx_tile")[0] != 0


@pytest.mark.parametrize("requests", [1000, pytest.param(40000, marks=pytest.mark.full)])
def test_every_bad_request_gets_its_error_while_threads_come_and_go(rig, requests):
    rig.guest.run("insmod /manx_tile.ko record=1 record_cdp=1 record_classes=1,2,1,2")
    victims = [rig.background("while :; do /bin/usleep 5000; done") for _ in range(4)]
    counts = json.loads(rig.guest.run(f"fuzz tile 7 {requests} {' '.join(map(str, victims))}"))
    assert min(counts.values()) > requests / 10
    assert sum(rig.ask("tile-core", cpu)["mask_writes"] for cpu in range(4)) > 0


def test_a_node_reserves_classes_and_its_calls_switch_the_masks(host, on_host_root):
    client = f"{on_host_root} MANX_DATA_DIR=/tmp/node/data {MANX}"
    host.run(f"insmod /manx_tile.ko record=1 record_classes=7,6,7,6\n{SYSROOT}")
    server = host.start_daemon(
        f"exec {client} serve --python /usr/bin/python3 --config /tmp/node/manx.toml "
        "--sysroot /tmp/root --data-dir /tmp/node/data"
    )
    try:
        tile = json.dumps({"l2": 3})
        host.run(f"{client} action create echo /tmp/node/echo.py -t 300000 -a cache-tile '{tile}'")
        call = lambda: host.run(f"{client} action invoke echo --result")  # noqa: E731
        report = lambda: json.loads(host.run(f"{client} tiles --json"))  # noqa: E731
        stop = host.rig.trace("manx_tile:manx_tile_record")
        eventually(lambda: call() and any(it["warm_cores"] for it in report()["functions"]), 120)
        cache = report()
        assert [(it["group"], it["cores"]) for it in cache["classes"][1:]] == [
            ("COS7", "0,2"),
            ("COS6", "1,3"),
        ]
        assert (cache["module"]["switching_cores"], cache["module"]["is_recording"]) == (
            "0-3",
            True,
        )
        host.run(f"kill {server}; while [ -e /proc/{server} ]; do sleep 0.1; done")
        writes = writes_in(stop())
        assert {mask.bit_count() for *_, mask in writes} == {3, 16}
        assert set({(cpu, register): mask for cpu, register, mask in writes}.values()) == {ALL_WAYS}
        assert host.run("ls /tmp/root/sys/fs/resctrl").split() == ["info", "schemata"]
    finally:
        print(host.run("cat /tmp/server.log"))
        host.rig.guest.attempt(
            f"kill -9 {server}; sleep 1; rm -r /tmp/root /tmp/node /tmp/server.log"
        )
