"""Interrupts and unbound kernel work, on files in the shape of /proc/irq."""

import json
from pathlib import Path

import pytest
from support import STORED, eventually, manx
from support.machines import two_sockets, write_tree

DEFAULT, WORKQUEUES = "proc/irq/default_smp_affinity", "sys/devices/virtual/workqueue/cpumask"
NODES = ("0-3,8-11", "4-7,12-15")


def rules(cpus, setting="agent.steer_interrupts = true"):
    return f'{setting}\nprimary = [{{ cgroup = "web", cpus = "{cpus}" }}]'


def add_interrupts(root, masks, hints=()):
    files = {f"proc/irq/{number}/smp_affinity_list": mask for number, mask in masks.items()}
    files |= {f"proc/irq/{number}/affinity_hint": dict(hints).get(number, 0) for number in masks}
    write_tree(root, files)


def masks_of(root):
    files = root.glob("proc/irq/*/smp_affinity_list")
    found = {int(file.parent.name): file.read_text().strip() for file in files}
    bitmaps = {name: (root / name).read_text().replace(",", "") for name in (DEFAULT, WORKQUEUES)}
    return found | {name: int(f"0{bitmap}", 16) for name, bitmap in bitmaps.items()}


def reload(agent, config):
    agent.config.write_text(f"{config}\nlending = {{ module = false, adopt_batch_jobs = false }}")
    manx("reload", "--socket", agent.socket)


@pytest.fixture
def root(tmp_path):
    return write_tree(two_sockets(tmp_path / "root", "web"), {DEFAULT: "ffff", WORKQUEUES: "ffff"})


def test_masks_follow_the_allocation_around_the_operators_pins_and_are_put_back(root, start_agent):
    anywhere, on_node, spread, pinned, wide_pin, elsewhere = range(6)
    masks = ("0-15", NODES[1], "5", "5", "3,5", "2")
    add_interrupts(root, dict(enumerate(masks)), {spread: "0020", pinned: "0001"})
    found = masks_of(root)
    agent = start_agent(rules("4-5"), sysroot=root)
    assert masks_of(root) == found | {
        **dict.fromkeys((DEFAULT, WORKQUEUES), 0xCFCF),
        **dict.fromkeys((on_node, spread), "6-7,14-15"),
        anywhere: "0-3,6-11,14-15",
        wide_pin: "3",
    }
    reload(agent, rules(NODES[1]))
    assert [masks_of(root)[it] for it in (on_node, spread, pinned)] == [NODES[0], NODES[0], "5"]
    reload(agent, rules("2"))
    assert [masks_of(root)[it] for it in (on_node, spread, elsewhere)] == [NODES[1], "5", "2"]
    reload(agent, rules("4-5"))
    add_interrupts(root, {spread: "5", anywhere: "4"}, {spread: "0020"})
    reload(agent, rules("4-5"))
    assert [masks_of(root)[it] for it in (spread, anywhere)] == ["5", "4"]
    assert (agent.status()["notes"], agent.stop()) == ([], 0)
    assert masks_of(root) == found | {anywhere: "4"}
    assert not list(agent.state_dir.glob("*journal*"))


def test_a_primary_that_starts_and_ends_is_followed(root, start_agent):
    start_agent(rules("0-3").replace("web", "late"), sysroot=root)
    group = root / "sys/fs/cgroup/late"
    group.mkdir()
    eventually(lambda: masks_of(root)[DEFAULT] == 0xF0F0)
    group.rmdir()
    eventually(lambda: masks_of(root)[DEFAULT] == 0xFFFF)


def test_a_crash_is_undone_even_for_interrupts_that_came_after_it(root, start_agent):
    add_interrupts(root, {1: "0-15", 2: "0,4,8,12"})
    found = masks_of(root)
    agent = start_agent(rules("1-3,5-7"), sysroot=root)
    agent.process.kill()
    agent.process.wait()
    add_interrupts(root, {3: "0,4,8,12", 4: "4,12", 5: "7"})
    manx("restore", "--state-dir", agent.state_dir)
    assert masks_of(root) == found | {3: "0-15", 4: NODES[1], 5: "7"}


def test_only_the_systems_agent_steers_by_default(root, start_agent):
    found = masks_of(root)
    agent = start_agent(rules("4-5", 'agent.housekeeping_cpus = "0"'), sysroot=root)
    assert masks_of(root) == found
    flags = ("agent", "--dry-run", "--sysroot", root, "--config", agent.config)
    assert f"set {root / DEFAULT} to cores 0-3,6-11,14-15" in manx(*flags).stdout
    assert "interrupts" not in manx(*flags, "--state-dir", root).stdout.replace(str(root), "")
    agent.config.write_text(rules("4-5", "agent.steer_interrupts = false"))
    assert DEFAULT not in manx(*flags).stdout
    assert masks_of(root) == found


def test_a_large_machines_interrupts_are_not_piled_on_a_few_cores(root, start_agent):
    every, system = ",".join(["ffffffff"] * 7), "sys/devices/system"
    nodes = {f"{system}/node/node{at}/cpulist": f"{at * 112}-{at * 112 + 111}" for at in (0, 1)}
    siblings = {f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list": cpu for cpu in range(224)}
    write_tree(root, {f"{system}/cpu/online": "0-223", DEFAULT: every, WORKQUEUES: every})
    write_tree(root, nodes | siblings)
    add_interrupts(root, {1: "0-223", 2: "112-223"})
    found = masks_of(root)
    agent = start_agent(rules("2-223"), sysroot=root)
    assert masks_of(root) == found
    assert "at least 7 cores from 0-223" in agent.status()["notes"][0]
    reload(agent, rules("6-222"))
    assert masks_of(root) == {
        **dict.fromkeys((1, 2), "0-5,223"),
        **dict.fromkeys((DEFAULT, WORKQUEUES), 1 << 223 | 0x3F),
    }
    reload(agent, rules("0-223"))
    assert (masks_of(root), agent.status()["notes"]) == (found, [])


def test_interrupts_are_left_to_irqbalance_while_it_runs(root, start_agent):
    add_interrupts(root, {1: "0-15", 2: "0-15"})
    found = masks_of(root)
    agent = start_agent(rules("4-5"), sysroot=root)
    steered = masks_of(root)
    write_tree(root, {"proc/9/comm": "irqbalance", "proc/irq/2/smp_affinity_list": NODES[1]})
    reload(agent, rules("4-5"))
    assert masks_of(root) == found | {2: NODES[1], WORKQUEUES: 0xCFCF}
    assert "IRQBALANCE_BANNED_CPULIST=4-5" in agent.status()["notes"][0]
    (root / "proc/9/environ").write_text("LANG=C\0IRQBALANCE_BANNED_CPULIST=4-7\0")
    reload(agent, rules("4-5"))
    assert agent.status()["notes"] == []
    (root / "proc/9/comm").unlink()
    reload(agent, rules("4-5"))
    assert masks_of(root) == steered | {2: "6-7,14-15"}


def test_refused_masks_are_reported_once_and_the_others_are_still_set(root, start_agent):
    add_interrupts(root, dict.fromkeys((1, 2, 3), "0-15"))
    for number in (1, 2):
        (root / f"proc/irq/{number}/smp_affinity_list").unlink()
        # This reads as 0, and not even root can write it.
        (root / f"proc/irq/{number}/smp_affinity_list").symlink_to("/proc/thread-self/wchan")
        write_tree(root, {f"proc/irq/{number}/affinity_hint": 1})
    agent = start_agent(rules("0"), sysroot=root)
    reload(agent, rules("0"))
    assert (masks_of(root)[3], len(agent.status()["notes"])) == ("1-7,9-15", 1)
    assert (agent.log.read_text().count("cannot set"), agent.stop()) == (1, 0)


def test_a_journal_of_the_first_format_is_restored(root):
    write_tree(root, {DEFAULT: "0101", WORKQUEUES: "0101"})
    add_interrupts(root, {1: "0,8", 2: "0,8", 3: "0-1,8-9"})
    stored = json.loads((STORED / "interrupts-1/interrupts-journal.json").read_text())
    stored["boot_id"] = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    stored["machines"][0]["sysroot"] = str(root)
    (root / "interrupts-journal.json").write_text(json.dumps(stored))
    manx("restore", "--state-dir", root)
    assert masks_of(root) == {1: "0-15", 2: "0,8", 3: "0-15", DEFAULT: 0xFFFF, WORKQUEUES: 0xFFFF}
