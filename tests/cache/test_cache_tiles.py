"""Tiles for functions, and every kind of resctrl."""

import json
import random
import shutil

import pytest
from support import ECHO, eventually, manx, pairs
from support.cache import (
    CPUS,
    PARENT,
    assert_left_as_found,
    deploy_tiled,
    group_of,
    notes_with,
    tiles,
    xeon,
)
from support.fake_resctrl import Bandwidth, Cache, Resctrl, cpus_in, parse
from support.machines import captured, shared, write_tree


def test_each_function_gets_its_ways_and_a_deleted_one_gives_them_back(server, tiled_node):
    machine = server(xeon())
    before = machine.resctrl.snapshot()
    agent, node = tiled_node(machine)
    wanted = {"small": {"l2": 2, "l3": 1}, "large": {"l2": 8, "l3": 4}, "plain": None}
    handlers = {name: deploy_tiled(node, name, tile) for name, tile in wanted.items()}
    groups = [eventually(lambda n=n: group_of(machine, handlers[n])) for n in ("small", "large")]
    for resource, domain in (("L2", CPUS[0]), ("L2", CPUS[-1]), ("L3", 0)):
        small, large = (group.schemata[resource][domain] for group in groups)
        ways = [wanted[name][resource.lower()] for name in ("small", "large")]
        assert ([small.bit_count(), large.bit_count()], small & large) == (ways, 0)
    assert group_of(machine, handlers["plain"]) is group_of(machine, node.process.pid) is None
    rows = manx("tiles", "--socket", agent.socket).stdout
    assert "L2 8, L3 4  annotation" in rows

    node.delete("actions/large").expect(200)
    eventually(lambda: len(machine.resctrl.groups) == 2)
    assert_left_as_found(machine, agent, before)


@pytest.mark.parametrize("cdp", [True, False])
def test_code_and_data_are_apart_under_cdp_and_otherwise_it_says_how(server, tiled_node, cdp):
    machine = server(xeon(cdp=cdp))
    agent, node = tiled_node(machine)
    handler = deploy_tiled(node, "split", {"l2": 8, "l2-code": 3, "l3": 4})
    schemata = eventually(lambda: group_of(machine, handler)).schemata
    masks = {name: next(iter(domains.values())) for name, domains in schemata.items()}
    if cdp:
        assert masks == {"L2CODE": 0x7, "L2DATA": 0xF8, "L3CODE": 0x1, "L3DATA": 0xE, "MB": 100}
    else:
        assert masks == {"L2": 0xFF, "L3": 0xF, "MB": 100}
    assert bool(notes_with(agent, "mount -t resctrl -o cdpl2")) != cdp


def test_the_least_recently_used_functions_share_a_class(server, tiled_node):
    machine = server(xeon(classes=3))
    agent, node = tiled_node(machine)
    handlers = {name: deploy_tiled(node, name, {"l2": 2}) for name in ("one", "two", "three")}

    def is_alone_in_use(name):
        node.result(name, {"name": name})
        own = group_of(machine, handlers[name])
        rest = {group_of(machine, pid) for other, pid in handlers.items() if other != name}
        return own and len(rest) == 1 and not rest & {own, None}

    for name in ("three", "one"):
        eventually(lambda name=name: is_alone_in_use(name))
    assert len({each["group"] for each in tiles(agent).values()}) == 2


@pytest.mark.parametrize("tile", [4, {"l4": 1}, {"l2": 33}, {"l2": 2, "l2-code": 2}, {"l2": "2"}])
def test_a_bad_annotation_is_refused(node, tile):
    body = {"exec": {"kind": "python:3", "code": ECHO}, "annotations": pairs(cache_tile=tile)}
    assert "cache-tile" in node.put("bad", body).expect(400).json["error"]


def some_resctrl(draw):
    """Any mix of resources, with gaps in its ids and perhaps another program's exclusive ways."""
    ids = {
        "L2": draw.sample(range(300), len(CPUS)),
        "L3": draw.sample(range(9), draw.randint(1, 3)),
    }
    spare = list(range(300, 300 + draw.choice([0, 3, 600])))
    resources = {}
    for name in draw.choice([["L2"], ["L3"], ["L2", "L3"], ["L2", "L3"]]):
        ways = draw.choice([4, 8, 11, 15, 16, 20])
        domains = sorted(ids[name] + spare * (name == "L2"))
        io = draw.choice([0, 1, 3 << ways - 2, 1 | 3 << ways - 2])
        cache = Cache(domains, ways, draw.choice([4, 8, 16]), draw.choice([0, 1, 1, 2]), io)
        resources |= {name + part: cache for part in draw.choice([[""], ["DATA", "CODE"]])}
    caches = dict(resources)
    if draw.random() < 0.7:
        resources["MB"] = Bandwidth(sorted(ids["L3"]), 8, *draw.choice([(10, 10), (20, 5), (1, 1)]))
    resctrl = Resctrl(CPUS, **resources)
    if draw.random() < 0.4:
        theirs, is_low = resctrl.create("theirs"), draw.random() < 0.5
        theirs.is_exclusive = True
        for name, cache in caches.items():
            mask = 3 if is_low else 3 << cache.ways - 2
            theirs.schemata[name] = dict.fromkeys(cache.domains, mask)
            resctrl.root.schemata[name] = dict.fromkeys(cache.domains, cache.whole ^ mask)
    return resctrl, {"l2_ids": ids["L2"], "l3_id": ids["L3"][0]}


def some_tile(draw):
    ways = {level: draw.choice([0, 1, 1, 2, 3, 5, 8, 32]) for level in ("l2", "l3")}
    return ways | {f"{level}-code": draw.randrange(count or 8) for level, count in ways.items()}


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 100))]
)
def test_no_mask_is_ever_refused(server, tiled_node, start, seed):
    draw = random.Random(seed)
    resctrl, shape = some_resctrl(draw)
    machine, harvest = server(resctrl, **shape), start(PARENT)
    before = resctrl.snapshot()
    shares = [
        f"cache.harvest_{it}_percent = {draw.randint(1, 100)}" for it in ("l2", "l3", "bandwidth")
    ]
    rules = ["cache.regions = true", f"harvest = [{{ pid = {harvest.pid} }}]"]
    agent, node = tiled_node(machine, "\n".join(shares + rules))
    for batch in range(2):
        names = [f"f{batch}-{number}" for number in range(draw.randint(1, 7))]
        handlers = [deploy_tiled(node, name, some_tile(draw)) for name in names]
        eventually(
            lambda new=handlers: all(group_of(machine, pid) for pid in [*new, harvest.pid]),
            seconds=90,
        )
        node.delete(f"actions/{draw.choice(names)}")
    assert not notes_with(agent, "until a retry")
    assert_left_as_found(machine, agent, before)
    assert machine.served.refusals == []


def rehearse(root, pid, cpus):
    """The masks that a dry run would give Harvest work."""
    tree = {"cgroup.subtree_control": "cpuset cpu", "web/cpuset.cpus": ""}
    write_tree(root / "sys/fs/cgroup", tree)
    (root / "manx.toml").write_text(f"""
        cache.regions = true
        primary = [{{ cgroup = "web", cpus = "{cpus}" }}]
        harvest = [{{ pid = {pid} }}]
    """)
    flags = ("--config", root / "manx.toml", "--sysroot", root)
    plan = json.loads(manx("agent", "--dry-run", "--json", *flags).stdout)
    (change,) = [change for change in plan["changes"] if "resctrl group" in change]
    return parse(change.split(", with ")[1].split())


MACHINES = {
    "sample2": "nri-sample2.tar.xz",
    "sysfs/server": "nri-server-4socket-desktop.tar.bz2",
    "sysfs/desktop": "nri-server-4socket-desktop.tar.bz2",
    "sysfs/4-socket-server-nosnc": "nri-server-4socket-desktop.tar.bz2",
}


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        ("full", {"L3": 0x1F, "MB": 50}),
        ("l2", {"L2": 0xF}),
        ("l2l3mb", {"L2": 0xFF, "L3": 0x3E, "MB": 50}),
        ("nol3", {"MB": 50}),
        ("nomb.cdp", {"L3CODE": 0x3, "L3DATA": 0x3}),
    ],
)
def test_captured_resctrl_trees_get_masks_that_fit_them(tmp_path, start, capture, expected):
    tree = shutil.copytree(shared(f"resctrl/resctrl.{capture}"), tmp_path / "sys/fs/resctrl")
    write_tree(tmp_path, {"sys/devices/system/cpu/online": "0-1"})
    found = parse((tree / "schemata").read_text().splitlines())
    planned = rehearse(tmp_path, start(PARENT).pid, cpus="1")
    assert planned == {name: dict.fromkeys(found[name], expected[name]) for name in found}


@pytest.mark.parametrize("machine", MACHINES)
def test_captured_machines_have_the_region_in_just_the_primarys_l2(tmp_path, start, machine):
    root = captured(tmp_path, MACHINES[machine], machine)
    system = root / "sys/devices/system/cpu"
    online = cpus_in((system / "online").read_text())
    l2 = {cpu: int((system / f"cpu{cpu}/cache/index2/id").read_text()) for cpu in online}
    schemata = "L2:" + ";".join(f"{number}=ff" for number in sorted(set(l2.values())))
    files = {"schemata": schemata, "info/L2/cbm_mask": "ff", "info/L2/num_closids": 4}
    write_tree(root / "sys/fs/resctrl", files)
    planned = rehearse(root, start(PARENT).pid, cpus=max(online))["L2"]
    assert planned == dict.fromkeys(l2.values(), 0xFF) | {l2[max(online)]: 0xF}
