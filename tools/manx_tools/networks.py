"""Network namespaces joined by a bridge, none of which touches the machine's own network."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Callable, Iterator

CLONE_NEWNET = 0x40000000
NAMESPACE = "/proc/thread-self/ns/net"
libc = ctypes.CDLL(None, use_errno=True)


def ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def _switched(switch: Callable[[], int]) -> Iterator[None]:
    """It is this thread's alone, and that of the threads and processes that it then starts."""
    with open(NAMESPACE) as earlier:
        if switch() != 0:
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")
        try:
            yield
        finally:
            if libc.setns(earlier.fileno(), CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), "cannot leave a network namespace")


def _new_namespace() -> contextlib.AbstractContextManager[None]:
    return _switched(lambda: libc.unshare(CLONE_NEWNET))


@contextlib.contextmanager
def hub(*own_addresses: str) -> Iterator[None]:
    with _new_namespace():
        addresses = (f"address add {address}/24 dev hub" for address in own_addresses)
        # A bridge with no address takes its lowest port's, and hosts' ARP entries then go stale.
        bridge = "link add hub address 02:00:00:00:00:01 type bridge"
        ip("link set lo up", bridge, *addresses, "link set hub up")
        yield


class Host(contextlib.ExitStack):
    """Make it inside the hub. Its device is `uplink`, and the other end is the hub's `port`."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.port, self.address = f"port{number}", f"10.77.0.{10 + number}"
        with _new_namespace():
            self._namespace = os.open(NAMESPACE, os.O_RDONLY)
        self.callback(os.close, self._namespace)
        path = f"/proc/{os.getpid()}/fd/{self._namespace}"
        ip(f"link add {self.port} type veth peer name uplink netns {path}")
        ip(f"link set {self.port} master hub up")
        with self.inside():
            ip("link set lo up", f"address add {self.address}/24 dev uplink", "link set uplink up")

    def inside(self) -> contextlib.AbstractContextManager[None]:
        return _switched(lambda: libc.setns(self._namespace, CLONE_NEWNET))

    @contextlib.contextmanager
    def cut_from(self, *addresses: str) -> Iterator[None]:
        with self.inside():
            ip(*(f"route add blackhole {address}" for address in addresses))
        yield
        with self.inside():
            ip(*(f"route delete blackhole {address}" for address in addresses))
