"""RAPL's counters and limits, in plain files."""

import json
import threading
import time

import pytest
from support import eventually, manx
from support.power import RANGE_UJ, count, power, zone

from manx_tools.clocks import with_clocks

pytestmark = pytest.mark.usefixtures("strict_cpufreq")

TOTAL = "manx_energy_joules_total"
LIMIT = {"enabled": 0, "constraint_1_name": "long_term", "constraint_1_power_limit_uw": 205_000_000}


@pytest.fixture
def root(tmp_path):
    return with_clocks(tmp_path / "sysroot")


def zones(node):
    return {each["name"]: each for each in power(node)["machine"]["zones"]}


def test_a_wrap_counts_and_a_reset_or_a_misreading_does_not(start_node, root):
    zone(root, ":0", "package-0", RANGE_UJ - 3_000_000)
    node = start_node(flags=("--sysroot", root))
    for uj, joules in [
        (2, 5),
        (100_000, 100_003),
        (0, 100_003),
        (100_001, 100_004),
        (1, 100_004),
        (3, 100_006),
    ]:
        count(root, ":0", uj * 1_000_000)
        time.sleep(0.15)
        assert node.metric(TOTAL, zone="package-0") == joules


def test_counters_are_read_twice_a_second_with_nobody_asking(start_node, root):
    zone(root, ":0", "package-0", max_energy_range_uj=100_000_000)
    node = start_node(flags=("--sysroot", root))
    for step in range(1, 5):
        count(root, ":0", step * 70_000_000 % 100_000_000)
        time.sleep(1)
    assert node.metric(TOTAL, zone="package-0") == 280


def test_an_unreadable_counter_is_unavailable_and_the_model_stands_in(start_node, root):
    zone(root, ":0", "package-0", 5_000_000)
    node = start_node(flags=("--sysroot", root))
    count(root, ":0", "")
    eventually(lambda: zones(node)["package-0"]["joules"] is None)
    assert TOTAL not in node.request("GET", "/metrics").body.decode()
    text = node.cli("power").stdout
    assert "unavailable" in text
    assert "holds no number" in text
    assert "W, modelled" in text
    assert node.metric("manx_power_watts", tier="model") > 0
    count(root, ":0", 7_000_000)
    eventually(lambda: node.metric(TOTAL) == 2)


@pytest.fixture
def drawing(root):
    """Adds zones whose counters run at these watts."""
    stop, began, threads = threading.Event(), time.monotonic(), []

    def draw(table):
        def run():
            while not stop.wait(0.005):
                for number, _, watts in table:
                    count(root, number, round((time.monotonic() - began) * watts * 1e6))

        for number, name, _ in table:
            zone(root, number, name)
        threads.append(threading.Thread(target=run))
        threads[-1].start()

    yield draw
    stop.set()
    for thread in threads:
        thread.join()


def test_nothing_is_counted_twice_and_work_gets_its_share(start_agent, start, root, drawing):
    sockets = [(":0", "package-0-die-0", 50), (":a", "package-1-die-0", 70)]
    parts = [(":0:0", "core", 40), (":0:1", "dram", 10), (":a:0", "dram", 20)]
    drawing([*sockets, *parts, (":1", "psys", 400), ("-mmio:0", "package-0", 50)])
    busy, quiet = start("while True: pass"), start("input()")
    rules = f'harvest = [{{ name = "busy", pid = {busy.pid} }}]\n'
    rules += f'primary = [{{ name = "quiet", pid = {quiet.pid} }}]'
    agent = start_agent(rules, sysroot=root)

    def settled():
        machine = json.loads(manx("power", "--json", "--socket", agent.socket).stdout)["machine"]
        return (
            machine
            if machine["total"]["joules"] > 400 and 140 < machine["total"]["watts"] < 160
            else None
        )

    machine = eventually(settled)
    assert machine["tier"] == "hardware"
    assert {each["name"]: each["is_in_total"] for each in machine["zones"]} == {
        "package-0-die-0": True,
        "package-1-die-0": True,
        "package-0-die-0/dram": True,
        "package-1-die-0/dram": True,
        "core": False,
        "psys": False,
    }
    shares = {each["name"]: each["joules"] for each in machine["workloads"]}
    assert shares["busy"] > 0.1 * machine["total"]["joules"] > 100 * shares["quiet"]
    whole = sum(shares.values()) + machine["idle"]["joules"] + machine["other"]["joules"]
    assert whole == pytest.approx(machine["total"]["joules"])


def test_a_power_limit_is_rehearsed_set_and_put_back(start_agent, root, tmp_path):
    zone(root, ":0", "package-0", **LIMIT, constraint_0_name="short_term")
    zone(root, ":0:0", "dram", **LIMIT)
    folders = sorted(root.glob("sys/class/powercap/*"))

    def settings():
        return [
            (it / name).read_text().strip()
            for it in folders
            for name in ("enabled", "constraint_1_power_limit_uw")
        ]

    before, config = settings(), tmp_path / "manx.toml"
    config.write_text("power.limit_watts = 90")
    rehearsal = manx("agent", "--dry-run", "--config", config, "--sysroot", root).stdout
    assert "write 90000000 to" in rehearsal
    assert settings() == before

    agent = start_agent("power.limit_watts = 90", sysroot=root)
    assert settings() == ["1", "90000000", *before[2:]]
    assert "90 W" in manx("power", "--socket", agent.socket).stdout
    agent.config.write_text(agent.config.read_text().replace("90", "80"))
    manx("reload", "--socket", agent.socket)
    assert settings()[1] == "80000000"
    agent.process.kill()
    agent.process.wait()
    manx("restore", "--state-dir", agent.state_dir)
    assert settings() == before


def test_settings_that_can_do_nothing_say_so(start_agent, tmp_path):
    root = with_clocks(tmp_path / "sysroot", scaling_max_freq="<unknown>")
    agent = start_agent("power = { frequency = true, limit_watts = 90 }", sysroot=root)
    notes = "\n".join(agent.status()["notes"])
    assert "there is no cpufreq driver" in notes
    assert "no RAPL package has a limit" in notes
