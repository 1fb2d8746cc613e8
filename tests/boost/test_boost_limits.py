"""RAPL's limits hold a fake two-socket server to its share, whatever its BMC's meter does."""

import os
import signal
import time

import pytest
from support import eventually, manx
from support.boost import IDLE, METER, Booster, draw, primary, with_meter
from support.fake_server import BUSY_WATTS, IDLE_WATTS, TDP_WATTS, UNKNOWN_WATTS, ZONES, FakeServer

from manx_tools.clocks import write_tree

pytestmark = pytest.mark.usefixtures("strict_cpufreq")

SHARE = 650
SETTLING_SECONDS = 10


@pytest.fixture
def start_server(tmp_path, start, start_agent):
    servers = []

    def start_server(config="", share=SHARE, prepare=lambda root: None, **meter):
        server = FakeServer(tmp_path / "sysroot", **meter)
        servers.append(server)
        prepare(server.root)
        config = f"boost.sustained_mhz = 2000\nboost.share_watts = {share}\n{config}"
        agent = start_agent(config + primary("db", start(IDLE)), sysroot=server.root)
        return server, Booster(agent, server.root)

    yield start_server
    for server in servers:
        server.stop()


def is_settled(watts):
    return 0.9 * SHARE <= watts <= SHARE


def watch(server, seconds):
    """From now, the draw must settle within 10% under the share. `-s` shows the figures."""
    began = time.monotonic()
    time.sleep(seconds)
    draws = server.since(began)
    settled = max((then for then, watts in draws if not is_settled(watts)), default=0)
    late = [watts for then, watts in draws if then >= SETTLING_SECONDS]
    print(f"\nsettled in {settled:.1f} s; later, {min(late):.0f} to {max(late):.0f} W")
    assert settled < SETTLING_SECONDS


def test_a_late_meter_does_not_swing_the_limits_and_a_crash_is_undone(start_server):
    server, booster = start_server(delay=2)
    booster.run("capping")
    eventually(lambda: all(is_settled(it) for _, it in server.since(time.monotonic() - 3)), 13)
    assert server.setting(0, "time_window_us") == 1_000_000
    booster.agent.process.send_signal(signal.SIGKILL)
    booster.agent.process.wait()
    manx("restore", "--state-dir", booster.agent.state_dir)
    assert (server.limits(), server.setting(0, "time_window_us")) == ([TDP_WATTS] * 2, 9_994_240)


@pytest.mark.full
@pytest.mark.parametrize(
    ("meter", "config"),
    [
        pytest.param({"delay": 2}, "", id="late"),
        pytest.param({"interval": 300}, "", id="slow"),
        pytest.param({"is_unknown": True}, "boost.margin_watts = 220", id="unknown"),
    ],
)
def test_the_draw_settles_just_under_the_share(start_server, meter, config):
    server, booster = start_server(config, **meter)
    booster.run("capping")
    watch(server, 30)


@pytest.mark.full
def test_a_meter_that_stops_leaves_its_offset_and_a_note(start_server):
    server, booster = start_server(delay=2)
    time.sleep(2)
    server.is_unknown = True
    booster.run("capping")
    watch(server, 20)
    assert "power meter has stopped giving figures" in booster.run().stdout


@pytest.mark.full
def test_load_that_moves_between_sockets_is_followed(start_server):
    server, booster = start_server(delay=2)
    server.wanted = [IDLE_WATTS, IDLE_WATTS]
    booster.run("capping")
    time.sleep(5)
    for wanted in ([TDP_WATTS, 140], [140, TDP_WATTS], [BUSY_WATTS, BUSY_WATTS]):
        server.wanted = wanted
        watch(server, 13)
    assert server.packages[0] == pytest.approx(server.packages[1], abs=5)


@pytest.mark.parametrize("is_rated", [True, pytest.param(False, marks=pytest.mark.full)])
def test_no_limit_goes_below_a_third_of_tdp(start_server, is_rated):
    def prepare(root):
        for rating in root.glob(f"{ZONES}*/*_max_power_uw"):
            rating.write_text("300000000\n") if is_rated else rating.unlink()

    server, booster = start_server(share=300, prepare=prepare)
    booster.run("capping")
    eventually(lambda: "RAPL's limits are at their floor" in booster.run().stdout)
    assert server.limits() == [100 if is_rated else TDP_WATTS / 3] * 2


@pytest.mark.full
def test_one_package_makes_up_for_another_that_has_no_limit(start_server):
    server, booster = start_server(
        prepare=lambda root: (root / f"{ZONES}:1/constraint_0_name").unlink()
    )
    booster.run("capping")
    watch(server, 12)
    assert server.limits()[1] == TDP_WATTS


@pytest.mark.parametrize("watts", [UNKNOWN_WATTS, (2**64 - 1000) / 1e6, 65535])
def test_an_unknown_figure_is_no_reading(tmp_path, start_booster, watts):
    booster = start_booster(root=with_meter(tmp_path / "sysroot", watts))
    booster.run("ask", "db")
    status = booster.status()
    assert (status.draw, status.forecast, booster.refused()) == (None, None, {"db": "no_reading"})


def test_the_meter_of_a_part_is_not_taken_for_the_servers(tmp_path, start_booster):
    part = {"name": "power_meter", "power1_average": 90_000_000}
    root = with_meter(tmp_path / "sysroot", 300)
    write_tree(root / "sys/class/hwmon/hwmon1/device", part)
    booster = start_booster(root=root)
    assert booster.status().draw == [300, "bmc"]
    draw(root, UNKNOWN_WATTS)
    time.sleep(1.5)
    assert booster.status().draw == [300, "bmc"]


def test_a_bmc_that_does_not_answer_holds_up_nothing(tmp_path, start_booster):
    root = with_meter(tmp_path / "sysroot")
    (root / METER / "power1_average").unlink()
    os.mkfifo(root / METER / "power1_average")
    booster = start_booster(root=root)
    booster.run("power", 320)
    booster.run("ask", "db")
    assert booster.granted() == {"db": 3000}
