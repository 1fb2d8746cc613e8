"""What manx_lend promises a Primary, on a clock that counts instructions and so repeats."""

import pytest

from manx_tools.bench.modules import costs, counted, waits

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def guest(booted):
    if booted.kernel.name == "debug":
        pytest.skip("the kernel's checkers take most of the instructions")
    with counted.boot(booted.kernel) as guest:
        yield guest


@pytest.mark.parametrize("kind", waits.KINDS)
def test_a_primary_hardly_waits_beside_any_kind_of_harvest_work(guest, kind):
    layout = waits.LAYOUTS["top-level"]
    with waits.harvesting(guest, layout, kind) as threads, guest.lending(threads):
        found = waits.measure(guest, layout)
    assert found.meets_targets(kind), found


def test_the_probes_are_cheap(guest):
    assert 0 < costs.switches(guest)["manx_lend adds"] <= costs.MAX_ADDED_TO_SWITCH
