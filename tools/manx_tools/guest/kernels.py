"""Kernels for guests, unpacked under build/. Nothing is installed."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..node import ROOT

STORE = ROOT / "build/kernels"
# Each series is resolved through the metapackage that follows its updates.
DEBIAN = {"6.1": "linux-headers-amd64", "6.12": "linux-headers-6.12-amd64"}
DEBUG = "debug"
DEBUG_SERIES = "6.12"
DEBUG_CONFIG = Path(__file__).with_name("debug.config")
DRIVERS = (
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "kvm_amd",
    "overlay",
    "null_blk",
    *("veth", "sch_tbf", "tcp_diag"),
    "cpufreq_userspace",
    *("crc32c_generic", "deflate", "zstd", "aesni_intel", "gcm", "ctr", "ghash_generic"),
)


@dataclass(frozen=True)
class Kernel:
    name: str
    image: Path
    headers: Path
    drivers: tuple[Path, ...] = ()
    """Module files, in the order in which they load."""

    def build_modules(self) -> Path:
        """Builds every module, with warnings as errors, and returns their folder."""
        folder = ROOT / "build/kmod" / self.name
        settings = (f"KDIR={self.headers}", f"OUT={folder}", "STRICT=1", "FOR_TESTS=1")
        with _locked(self.name):
            run("make", "-s", f"-j{os.cpu_count()}", "-C", ROOT / "kmod", *settings)
        return folder


@contextlib.contextmanager
def _locked(name: str) -> Iterator[None]:
    with (STORE.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run(*command: str | Path, cwd: Path | None = None) -> str:
    # A calling make's flags and job server are not meant for the kernel's.
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    environment["PATH"] += ":/usr/sbin:/sbin"
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def obtain(name: str, more_drivers: tuple[str, ...] = ()) -> Kernel:
    with _locked(name):
        return _debug() if name == DEBUG else _debian(name, DRIVERS + more_drivers)


def _refresh_package_lists() -> None:
    """Debian drops a kernel soon after its successor comes, so stale lists name missing files."""
    if os.geteuid() == 0:
        with _locked("apt"):
            run("apt-get", "update", "-qq")


def _dependency(package: str, pattern: str) -> str:
    found = re.search(rf"Depends: ({pattern})$", run("apt-cache", "depends", package), re.M)
    if not found:
        raise RuntimeError(f"apt does not know {package}; this needs Debian 12 and apt-get update")
    return found[1]


def _unpack(packages: list[str], into: Path) -> None:
    shutil.rmtree(into, ignore_errors=True)
    into.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as downloads:
        run("apt-get", "download", *packages, cwd=Path(downloads))
        for archive in Path(downloads).iterdir():
            run("dpkg-deb", "--extract", archive, into)


def _debian(series: str, wanted: tuple[str, ...]) -> Kernel:
    root = STORE / series
    stamp = root / "release"
    if not stamp.exists():
        _refresh_package_lists()
        headers = _dependency(DEBIAN[series], r"linux-headers-\S+")
        release = headers.removeprefix("linux-headers-")
        common = _dependency(headers, r"linux-headers-\S+-common")
        kbuild = _dependency(headers, r"linux-kbuild-\S+")
        _unpack([f"linux-image-{release}", headers, common, kbuild], root)
        makefile = root / "usr/src" / headers / "Makefile"
        makefile.write_text(f"include {root}/usr/src/{common}/Makefile\n")
        if not (root / "lib").exists():
            (root / "lib").symlink_to("usr/lib")
        run("depmod", "--basedir", root, release)
        stamp.write_text(release)
    release = stamp.read_text()
    plan = run("modprobe", "-d", root, "-S", release, "--show-depends", "--all", *wanted)
    drivers = dict.fromkeys(map(Path, re.findall(r"^insmod (.+\.ko\S*)", plan, re.M)))
    image = root / f"boot/vmlinuz-{release}"
    return Kernel(series, image, root / f"usr/src/linux-headers-{release}", tuple(drivers))


def _debug() -> Kernel:
    root = STORE / DEBUG
    package = f"linux-source-{DEBUG_SERIES}"
    tree, stamp = root / package, root / "built"
    wanted = DEBUG_CONFIG.read_text()
    if not (tree / ".config").exists():
        _refresh_package_lists()
        _unpack([package], root)
        run("tar", "--extract", "--file", root / f"usr/src/{package}.tar.xz", cwd=root)
    if not stamp.exists() or stamp.read_text() != wanted:
        run("make", f"KCONFIG_ALLCONFIG={DEBUG_CONFIG}", "allnoconfig", cwd=tree)
        settings = set(re.findall(r"^CONFIG_.*", wanted, re.M))
        if dropped := settings - set((tree / ".config").read_text().splitlines()):
            raise RuntimeError(f"the debug kernel's configuration lost {sorted(dropped)}")
        run("make", f"-j{os.cpu_count()}", "bzImage", "modules", cwd=tree)
        stamp.write_text(wanted)
    return Kernel(DEBUG, tree / "arch/x86/boot/bzImage", tree)
