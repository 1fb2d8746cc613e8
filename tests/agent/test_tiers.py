"""`manx doctor` and `manx agent` agree on each tier, on every captured tree and on odd ones."""

import json
import shutil

import pytest
from support import eventually, manx
from support.cache import CPUS, epyc, xeon
from support.fake_resctrl import Bandwidth, Resctrl
from support.machines import CAPTURES, captured, shared, write_tree
from support.power import count, zone

from manx_tools.clocks import with_clocks

CONFIG = "cache.regions = true\npower.frequency = true\n"
LOWEST = {"lending": "software", "cache": "model", "frequency": "model", "energy": "model"}
BARE = {"sys/devices/system/cpu/online": "0-1"}
POLICY = "sys/devices/system/cpu/cpufreq/policy0"


def of_doctor(root):
    diagnosis = json.loads(manx("doctor", "--json", "--sysroot", root).stdout)
    return {name: diagnosis[name]["tier"] for name in LOWEST}


def of_agent(status):
    has_driver = not any("no cpufreq driver" in note for note in status["notes"])
    return {
        "lending": status["tier"],
        "cache": status["cache"]["tier"],
        "frequency": "hardware" if has_driver else "model",
        "energy": status["power"]["tier"],
    }


def assert_agreed(root, *in_hardware):
    flags = ("--config", write_tree(root, {"manx.toml": CONFIG}) / "manx.toml", "--sysroot", root)
    plan = json.loads(manx("agent", "--dry-run", "--json", *flags).stdout)
    assert of_doctor(root) == of_agent(plan) == LOWEST | dict.fromkeys(in_hardware, "hardware")
    return plan


@pytest.mark.parametrize(("archive", "name"), CAPTURES)
def test_captured_machines(tmp_path, archive, name):
    assert_agreed(captured(tmp_path, archive, name), "frequency")


@pytest.mark.parametrize("name", ["full", "l2", "l2l3mb", "nomb.cdp", "nol3"])
def test_captured_resctrl_trees(tmp_path, name):
    shutil.copytree(shared(f"resctrl/resctrl.{name}"), tmp_path / "sys/fs/resctrl")
    assert_agreed(write_tree(tmp_path, BARE), *["cache"] * (name != "nol3"))


def rapl(number, name, counter):
    folder = f"sys/class/powercap/intel-rapl:{number}"
    return {f"{folder}/name": name, f"{folder}/energy_uj": counter}


def resctrl(**files):
    return {f"sys/fs/resctrl/{name}": text for name, text in files.items()}


L3 = {"sys/fs/resctrl/info/L3/cbm_mask": "fff", "sys/fs/resctrl/info/L3/num_closids": 4}
ODD = {
    "nothing": ({}, ()),
    "resctrl that only monitors": ({"sys/fs/resctrl/info/L3_MON/num_rmids": 64}, ()),
    "schemata with a NUL": (L3 | resctrl(schemata="L3:0=fff\n\0"), ("cache",)),
    "schemata that make no sense": (L3 | resctrl(schemata="L3:uninitialized"), ()),
    "an empty mask file": (resctrl(schemata="L3:0=fff") | dict.fromkeys(L3, ""), ()),
    "a policy with no online core": (
        {f"{POLICY}/{name}": "" for name in ("affected_cpus", "scaling_max_freq")},
        (),
    ),
    "a package": (rapl(0, "package-0", 5), ("energy",)),
    "only the platform": (rapl(1, "psys", 5), ("energy",)),
    "only a part of a package": (rapl("0:0", "core", 5), ()),
    "an empty counter": (rapl(0, "package-0", ""), ()),
    "one empty counter of two": (rapl(0, "package-0", "") | rapl(1, "package-1", 5), ("energy",)),
    "a module with no device": ({"sys/module/manx_lend/version": 1, "dev/null": ""}, ()),
    "a device that is not the module's": (
        {"sys/module/manx_lend/version": 1, "dev/manx_lend": ""},
        (),
    ),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_trees(tmp_path, name):
    files, in_hardware = ODD[name]
    plan = assert_agreed(write_tree(tmp_path, BARE | files), *in_hardware)
    assert any("cannot use the manx_lend" in it for it in plan["notes"]) == ("module" in name)


@pytest.mark.parametrize(
    ("make", "tier"),
    [
        (xeon, "hardware"),
        (lambda: xeon(cdp=True), "hardware"),
        (epyc, "hardware"),
        (lambda: Resctrl(CPUS, MB=Bandwidth([0])), "model"),
    ],
    ids=["xeon", "cdp", "epyc", "only bandwidth"],
)
def test_a_running_agent_on_fakes(server, start_agent, make, tier):
    root = with_clocks(server(make()).root)
    zone(root, ":0", "package-0")
    agent = start_agent(CONFIG, sysroot=root)
    count(root, ":0", 1_000_000)
    expected = LOWEST | {"cache": tier, "frequency": "hardware", "energy": "hardware"}
    assert of_doctor(root) == expected
    eventually(lambda: of_agent(agent.status()) == expected)
