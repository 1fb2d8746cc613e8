"""Network namespaces joined by a bridge, none of which touches the machine's own network."""

import contextlib
import ctypes
import subprocess

from support import eventually, read_proc

CLONE_NEWNET = 0x40000000
REDIS_HOST, ETCD_HOST = "10.77.0.1", "10.77.0.2"
libc = ctypes.CDLL(None, use_errno=True)


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def _switched(switch):
    """It is this thread's alone, and that of the threads and processes that it then starts."""
    with open("/proc/thread-self/ns/net") as earlier:
        assert switch() == 0
        try:
            yield
        finally:
            assert libc.setns(earlier.fileno(), CLONE_NEWNET) == 0


@contextlib.contextmanager
def hub():
    with _switched(lambda: libc.unshare(CLONE_NEWNET)):
        addresses = (f"address add {host}/24 dev hub" for host in (REDIS_HOST, ETCD_HOST))
        # A bridge with no address takes its lowest port's, and hosts' ARP entries then go stale.
        bridge = "link add hub address 02:00:00:00:00:01 type bridge"
        ip("link set lo up", bridge, *addresses, "link set hub up")
        yield


class Host(contextlib.ExitStack):
    """Make it inside the hub."""

    def __init__(self, number):
        super().__init__()
        self.port, self.address = f"port{number}", f"10.77.0.{10 + number}"
        keeper = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.enter_context(keeper)
        eventually(lambda: read_proc(keeper.pid, "comm") == "cat")
        self._namespace = self.enter_context(open(f"/proc/{keeper.pid}/ns/net"))  # noqa: SIM115
        ip(f"link add {self.port} type veth peer name uplink netns {keeper.pid}")
        ip(f"link set {self.port} master hub up")
        with self.inside():
            ip("link set lo up", f"address add {self.address}/24 dev uplink", "link set uplink up")

    def inside(self):
        return _switched(lambda: libc.setns(self._namespace.fileno(), CLONE_NEWNET))

    @contextlib.contextmanager
    def cut_from(self, *addresses):
        with self.inside():
            ip(*(f"route add blackhole {address}" for address in addresses))
        yield
        with self.inside():
            ip(*(f"route delete blackhole {address}" for address in addresses))
