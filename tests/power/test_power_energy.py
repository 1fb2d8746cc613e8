"""RAPL's counters and limits, in plain files."""

import json
import shutil
import threading
import time

import pytest
from support import eventually, manx
from support.power import RANGE_UJ, count, power, zone

from manx_tools.clocks import CPUS, with_clocks, write_tree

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


def await_total(agent, watts):
    def settled():
        machine = json.loads(manx("power", "--json", "--socket", agent.socket).stdout)["machine"]
        parts = [it["watts"] for it in machine["zones"] if it["is_in_total"]]
        is_near = machine["total"]["watts"] == pytest.approx(watts, rel=0.1)
        return machine if machine["tier"] == "hardware" and any(parts) and is_near else None

    return eventually(settled)


def test_a_zone_that_gives_no_figure_does_not_lose_the_total(start_agent, root, drawing):
    drawing([(":0", "package-0", 100), (":1", "package-1", 100)])
    zone(root, ":2", "package-2", "<unknown>")
    zone(root, ":0:0", "dram")
    notes = "\n".join(await_total(start_agent(sysroot=root), 300)["notes"])
    assert "package-2 gives no figure, so it is counted as the mean" in notes
    assert "dram gives no figure, so it is left out" in notes


def test_the_platform_is_counted_once_where_no_package_can_be(start_agent, root, drawing):
    drawing([(":1", "psys", 400), (":2", "psys-1", 400)])
    zone(root, ":0", "package-0", "")
    await_total(start_agent(sysroot=root), 400)


def test_dies_that_show_one_counter_of_amds_are_counted_once(start_agent, root, drawing):
    write_tree(root / CPUS, {"modalias": "cpu:type:x86,ven0002fam0019mod0011:feature:,0000"})
    drawing([(f":{it}", f"package-{it // 3}-die-{it}", 100) for it in range(6)])
    await_total(start_agent(sysroot=root), 200)


@pytest.mark.full
def test_a_socket_that_goes_offline_or_comes_online_is_followed(start_agent, root, drawing):
    drawing([(":0", "package-0", 100)])
    zone(root, ":1", "package-1")
    agent = start_agent(sysroot=root)
    await_total(agent, 200)
    shutil.rmtree(root / "sys/class/powercap/intel-rapl:1")
    await_total(agent, 100)
    drawing([(":2", "package-1", 60)])
    await_total(agent, 160)


def test_a_limit_that_is_on_is_not_enabled_again(start_agent, root):
    """The kernel would set the clamp bits too."""
    zone(root, ":0", "package-0", **(LIMIT | {"enabled": 1}))
    folder = root / "sys/class/powercap/intel-rapl:0"
    written = (folder / "enabled").stat().st_mtime_ns
    agent = start_agent("power.limit_watts = 4096", sysroot=root)
    # The register has no room for more, and would take 4096 W for none.
    assert (folder / "constraint_1_power_limit_uw").read_text() == "4095000000\n"
    agent.process.kill()
    agent.process.wait()

    # An older agent's journal lists the file.
    file = agent.state_dir / "power-journal.json"
    journal = json.loads(file.read_text())
    journal["settings"].append({"path": str(folder / "enabled"), "value": "1"})
    file.write_text(json.dumps(journal))
    manx("restore", "--state-dir", agent.state_dir)
    assert (folder / "constraint_1_power_limit_uw").read_text() == "205000000\n"
    assert (folder / "enabled").stat().st_mtime_ns == written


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
