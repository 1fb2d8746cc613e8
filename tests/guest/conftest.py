import re

import pytest
from rig import Rig

from manx_tools.guest import kernels
from manx_tools.guest.machine import Guest

# What the tests cause on purpose, and what a kernel says of an emulator's uneven time.
EXPECTED = re.compile(
    "taints kernel|tainting kernel|no longer affine|subsys name 'cpuset'"
    "|hrtimer: interrupt took|clocksource: |increased min_delta_ns|RT throttling"
    "|DL replenish lagged|TSC rate below hardware speed"
)
TROUBLE = re.compile(r"WARNING:|BUG:|Oops|Call Trace|KASAN")


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("--kernel") or kernels.DEBIAN
    each = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    metafunc.parametrize("booted", each, indirect=True, scope="session")


@pytest.fixture(scope="session")
def booted(request, tmp_path_factory):
    with Guest(kernels.obtain(request.param), tmp_path_factory.mktemp("guest")) as guest:
        assert not TROUBLE.search(guest.run("dmesg -c"))
        yield guest


@pytest.fixture
def guest(booted):
    """Afterwards the module must unload, and the kernel must have had nothing to warn of."""
    yield booted
    booted.run("[ ! -e /dev/manx_lend ] || rmmod manx_lend")
    log = booted.run("dmesg -r -c")
    warnings = re.findall(r"^<[0-4]>.*", log, re.M)
    assert not [line for line in warnings if not EXPECTED.search(line)], log


@pytest.fixture
def rig(guest):
    rig = Rig(guest)
    yield rig
    rig.clean_up()


@pytest.fixture
def lender(rig):
    """A rig that controls the module."""
    rig.guest.run("insmod /manx_lend.ko")
    assert rig.ask("open") == 0
    return rig
