import re
import shlex

import pytest
from support import eventually
from support.guest_host import Host
from support.guest_rig import Rig

from manx_tools.guest import kernels
from manx_tools.guest.machine import Guest
from manx_tools.node import ROOT

# What the tests cause on purpose, and what a kernel says of an emulator's uneven time.
EXPECTED = re.compile(
    "taints kernel|tainting kernel|no longer affine|subsys name 'cpuset'"
    "|hrtimer: interrupt took|clocksource: |increased min_delta_ns|RT throttling"
    "|DL replenish lagged|TSC rate below hardware speed|TSC found unstable"
)
TROUBLE = re.compile(r"WARNING:|BUG:|Oops|Call Trace|KASAN")


def pytest_generate_tests(metafunc):
    names = metafunc.config.getoption("--kernel") or kernels.BOOTED
    each = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    if "booted" in metafunc.fixturenames:
        metafunc.parametrize("booted", each, indirect=True, scope="session")


@pytest.fixture(scope="session")
def booted(request, tmp_path_factory):
    with Guest(kernels.obtain(request.param), tmp_path_factory.mktemp("guest")) as guest:
        assert not TROUBLE.search(guest.run("dmesg -c"))
        yield guest


@pytest.fixture
def guest(booted):
    """Afterwards the modules must unload, and the kernel must have had nothing to warn of."""
    yield booted
    booted.run("for name in manx_lend manx_tile; do [ ! -e /dev/$name ] || rmmod $name; done")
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


@pytest.fixture
def with_flow(guest):
    if guest.attempt("grep -q io_uring_cmd_done /proc/kallsyms")[0] != 0:
        pytest.skip("this kernel has no io_uring commands, so manx_flow is not built")


@pytest.fixture
def host(rig):
    host = Host(rig)
    host.mount("v2")
    yield host
    rig.clean_up()
    eventually(lambda: rig.guest.attempt("pidof manx")[0] != 0)
    host.run("manx restore")
    eventually(host.unmount)


@pytest.fixture
def on_host_root(host):
    """A prefix that runs one of the host's programs in the guest."""
    checkout = shlex.quote(str(ROOT))
    # The guest's own /tmp and /dev cover the host's. A checkout under either stays visible only
    # because it is first mounted at the same path in the guest.
    host.run(
        "mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 host /host\n"
        f"mkdir -p {checkout}; mount --bind /host{checkout} {checkout}\n"
        "for shared in proc sys dev tmp; do mount --rbind /$shared /host/$shared; done"
    )
    yield "chroot /host /usr/bin/env PATH=/usr/sbin:/usr/bin:/sbin:/bin"
    host.run(f"mount --make-rslave /host; umount -l /host {checkout}")
