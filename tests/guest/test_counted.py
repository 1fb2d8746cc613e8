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
    layout = waits.LAYOUTS["siblings"]
    with waits.harvesting(guest, layout, kind) as threads, guest.lending(threads):
        found = waits.measure(guest, layout)
    assert found.meets_targets(kind), found


def test_a_vcpu_that_polls_through_its_halts_does_not_keep_its_core_for_good(guest):
    software, module = (waits.harvested_beside_polling(guest, it) for it in (False, True))
    assert module >= 0.8 * software > 0


def test_the_probes_are_cheap(guest):
    assert 0 < costs.switches(guest)["manx_lend adds"] <= costs.MAX_ADDED_TO_SWITCH
