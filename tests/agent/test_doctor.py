"""`manx doctor`"""

import json
import shutil

import pytest
from support import manx
from support.machines import shared, two_sockets, write_tree

from manx_tools.clocks import with_clocks

MECHANISMS = ["lending", "cache", "frequency", "energy", "dsa", "iaa"]


def diagnose(*flags):
    return json.loads(manx("doctor", "--json", *flags).stdout)


def tiers(diagnosis):
    return [diagnosis[name]["tier"] for name in MECHANISMS]


def test_this_machine_gets_a_tier_and_a_reason_for_every_mechanism():
    diagnosis, text = diagnose(), manx("doctor").stdout
    assert list(diagnosis) == MECHANISMS
    for finding in diagnosis.values():
        assert finding["tier"] in ("hardware", "software", "model")
        assert finding["reason"] in text
        assert bool(finding["fix"]) == (finding["tier"] != "hardware")


def test_a_bare_machine_gets_the_lower_tiers(tmp_path):
    diagnosis = diagnose("--sysroot", tmp_path)
    assert tiers(diagnosis) == ["software", "model", "model", "model", "software", "software"]
    assert "cpu controller" in diagnosis["lending"]["warnings"][0]
    assert manx("doctor", "--sysroot", tmp_path / "absent", check=False).returncode == 2


def test_hardware_is_found_only_where_it_can_be_used(tmp_path):
    files = {
        "sys/module/manx_lend/version": 1,
        "sys/fs/resctrl/info/L3/cbm_mask": "fff",
        "sys/fs/resctrl/schemata": "L3:0=fff",
        "sys/class/powercap/intel-rapl:0/name": "package-0",
        "sys/class/powercap/intel-rapl:0/energy_uj": 5,
        "sys/bus/dsa/devices/dsa0/state": "enabled",
        "sys/bus/dsa/devices/wq0.0/state": "enabled",
        "sys/bus/dsa/devices/wq0.0/type": "user",
        "sys/bus/dsa/devices/iax1/state": "enabled",
        "sys/bus/dsa/devices/wq1.0/state": "enabled",
        "sys/bus/dsa/devices/wq1.0/type": "kernel",
    }
    diagnosis = diagnose("--sysroot", write_tree(with_clocks(tmp_path), files))
    assert tiers(diagnosis) == ["hardware"] * 5 + ["software"]
    assert "accel-config" in diagnosis["iaa"]["fix"]
    for name, tier in (("theirs", "software"), ("manx0", "hardware")):
        write_tree(tmp_path / "sys/bus/dsa/devices/wq0.0", {"mode": "dedicated", "name": name})
        assert diagnose("--sysroot", tmp_path)["dsa"]["tier"] == tier


def test_other_managers_of_the_same_settings_are_named(tmp_path):
    two_sockets(tmp_path, "system.slice")
    assert diagnose("--sysroot", tmp_path)["lending"]["warnings"] == []
    write_tree(tmp_path, {"proc/7/comm": "tuned", "proc/8/comm": "kubelet", "proc/9/comm": "sh"})
    diagnosis = diagnose("--sysroot", tmp_path)
    assert [text.split()[0] for text in diagnosis["lending"]["warnings"]] == ["tuned", "kubelet"]
    assert "tuned" in diagnosis["frequency"]["warnings"][0]
    assert "kubelet is running" in manx("doctor", "--sysroot", tmp_path).stdout
    write_tree(tmp_path, {"proc/9/comm": "irqbalance"})
    warning = diagnose("--sysroot", tmp_path)["lending"]["warnings"][-1]
    assert warning.startswith("irqbalance is running")
    assert "IRQBALANCE_BANNED_CPULIST" in warning


@pytest.mark.parametrize(
    ("capture", "resources"), [("full", "L3"), ("nomb.cdp", "L3CODE, L3DATA"), ("l2", "L2")]
)
def test_captured_resctrl_trees(tmp_path, capture, resources):
    shutil.copytree(shared(f"resctrl/resctrl.{capture}"), tmp_path / "sys/fs/resctrl")
    assert diagnose("--sysroot", tmp_path)["cache"]["reason"] == f"resctrl offers {resources}"
