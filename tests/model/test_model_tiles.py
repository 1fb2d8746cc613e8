"""The scheduling and sizing code that a node runs, in the model."""

import json
import random

import pytest
from support import manx
from support.model import variants


def functions(count):
    """Footprints from a few KiB to several times the L2, and locality from none to strong."""
    draw, lines = random.Random(7), ['preset = "mosaic/cat"']
    for number in range(count):
        kib = [round(2 ** draw.uniform(4, top)) for top in (10, 13)]
        skew = draw.randint(1, 4)
        footprint = f"{{ code_kib = {kib[0]}, data_kib = {kib[1]}, skew = {skew} }}"
        lines.append(f"service.f{number} = {{ instructions = 2e6, footprint = {footprint} }}")
    return "\n".join(lines)


@pytest.mark.parametrize("count", [10, pytest.param(100, marks=pytest.mark.full)])
def test_ten_profiles_come_within_a_step_of_trying_every_tile(tmp_path, count):
    (tmp_path / "functions.toml").write_text(functions(count))
    done = manx(
        "model", "tiles", tmp_path / "functions.toml", "--exhaustive", "--json", timeout=900
    )
    sized = json.loads(done.stdout)
    print("steps off:", sorted(each["steps_off"] for each in sized))
    print("profiles:", sorted(each["profiles"] for each in sized))
    assert len({tuple(each["exhaustive_ways"]) for each in sized}) > 3
    assert sum(each["steps_off"] <= 1 for each in sized) >= 0.9 * count
    assert all(each["profiles"] <= 10 and each["slowdown"] <= 0.1 for each in sized)


def test_tiles_and_warm_cores_shorten_the_tail_of_least_loaded_placement():
    plain, tiled = variants("mosaic", "baseline", "cat", run__requests=4000)
    assert tiled["hit_rates"]["l2"] > plain["hit_rates"]["l2"]
    for name, service in tiled["services"].items():
        assert service["mean"] < plain["services"][name]["mean"]
