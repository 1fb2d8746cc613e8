"""Kernels for guests, unpacked under build/. Nothing is installed."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..node import ROOT
from .debian import HOST_SUITE, STORE, Suite, locked, relocate, run, unpack

__all__ = ["Kernel", "obtain", "run", "served", "unpack"]

OLDEST, NEWEST, DEBUG = "5.10", "newest", "debug"
# The guest tests run on these unless others are named.
BOOTED = (OLDEST, "6.1", "6.12", NEWEST)
# A series that several suites have comes from the first, and the newest from the last.
SUITES = (HOST_SUITE, "bullseye", "trixie")
DEBUG_SERIES = "6.12"
DEBUG_CONFIG = Path(__file__).with_name("debug.config")
DRIVERS = (
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    *("kvm_amd", "vhost_net"),
    "overlay",
    "null_blk",
    *("veth", "sch_tbf", "tcp_diag"),
    "cpufreq_userspace",
    *("deflate", "zstd", "aesni_intel", "gcm", "ctr"),
)
# Each kernel has only some of these.
VARYING_DRIVERS = ("crc32c_generic", "crc32c-cryptoapi", "ghash-generic")
# Of the packages that a kernel and its headers depend on: the kernel's own, and its compiler's.
OWN_PACKAGE = re.compile(r"linux-(image|binary|modules|base|headers|kbuild)-\d")
COMPILER_PACKAGE = re.compile(r"gcc-|cpp-|binutils|zlib|lib(?!\w+san\d)")


@dataclass(frozen=True)
class Kernel:
    name: str
    image: Path
    headers: Path
    drivers: tuple[Path, ...] = ()
    """Module files, in the order in which they load."""
    programs: Path | None = None
    """The folder of its compiler, if that is not the machine's."""

    def make(self, *settings: str, source: Path = ROOT / "kmod") -> str:
        """Runs the modules' Makefile against this kernel."""
        command = ("make", f"-j{os.cpu_count()}", "-C", source, f"KDIR={self.headers}")
        return run(*command, *settings, programs=self.programs)

    def build_modules(self) -> Path:
        """Builds every module, with warnings as errors, and returns their folder."""
        folder = ROOT / "build/kmod" / self.name
        with locked(folder):
            self.make("-s", f"OUT={folder}", "STRICT=1", "FOR_TESTS=1")
        return folder


def obtain(name: str, more_drivers: tuple[str, ...] = ()) -> Kernel:
    """Takes a series such as 6.1, or `newest`, or `debug`."""
    with locked(STORE / name):
        return _debug() if name == DEBUG else _debian(name, DRIVERS + more_drivers)


def served() -> list[str]:
    """The name of every series that Debian serves now, oldest first."""
    found = {series for name in SUITES for series in _releases(Suite(name))}
    return [*sorted(found, key=_numbers)[:-1], NEWEST]


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _releases(suite: Suite) -> dict[str, str]:
    """The latest release of each series, oldest first."""
    names = set(suite.apt("apt-cache", "pkgnames", "linux-").split())
    pattern = re.compile(r"linux-headers-((\d+\.\d+)\.\S*(?<!-rt)(?<!-cloud)-amd64)")
    found = filter(None, map(pattern.fullmatch, sorted(names, key=_numbers)))
    return {match[2]: match[1] for match in found if f"linux-image-{match[1]}" in names}


def _find(name: str) -> tuple[Suite, str]:
    for suite in map(Suite, SUITES[-1:] if name == NEWEST else SUITES):
        releases = _releases(suite)
        if release := releases.get(max(releases, key=_numbers) if name == NEWEST else name):
            return suite, release
    raise RuntimeError(f"Debian does not serve Linux {name}; try one of {', '.join(served())}")


def _download(name: str, root: Path) -> str:
    suite, release = _find(name)
    headers = f"linux-headers-{release}"
    needed = suite.needed_by(headers, f"linux-image-{release}")
    packages = list(filter(OWN_PACKAGE.match, needed))
    # Another suite's kernel needs that suite's compiler, and its build tools a newer C library.
    if suite.name != HOST_SUITE:
        packages += filter(COMPILER_PACKAGE.match, suite.needed_by(headers))
    suite.unpack(packages, root)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    if suite.name != HOST_SUITE:
        relocate(root)
    makefile = root / "usr/src" / headers / "Makefile"
    makefile.write_text(makefile.read_text().replace("/usr/src/", f"{root}/usr/src/"))
    run("depmod", "--basedir", root, release)
    return release


def _debian(name: str, wanted: tuple[str, ...]) -> Kernel:
    root = STORE / name
    stamp = root / "release"
    if not stamp.exists():
        stamp.write_text(_download(name, root))
    release = stamp.read_text()
    present = (root / f"lib/modules/{release}/modules.dep").read_text()
    varying = [driver for driver in VARYING_DRIVERS if f"/{driver}.ko" in present]
    plan = run("modprobe", "-d", root, "-S", release, "--show-depends", "--all", *varying, *wanted)
    drivers = dict.fromkeys(map(Path, re.findall(r"^insmod (.+\.ko\S*)", plan, re.M)))
    image = next(root.glob("boot/vmlinuz-*"), root / f"lib/modules/{release}/vmlinuz")
    headers = root / f"usr/src/linux-headers-{release}"
    return Kernel(name, image, headers, tuple(drivers), root / "usr/bin")


def _debug() -> Kernel:
    root = STORE / DEBUG
    package = f"linux-source-{DEBUG_SERIES}"
    tree, stamp = root / package, root / "built"
    wanted = DEBUG_CONFIG.read_text()
    if not (tree / ".config").exists():
        unpack([package], root)
        run("tar", "--extract", "--file", root / f"usr/src/{package}.tar.xz", cwd=root)
    if not stamp.exists() or stamp.read_text() != wanted:
        run("make", f"KCONFIG_ALLCONFIG={DEBUG_CONFIG}", "allnoconfig", cwd=tree)
        settings = set(re.findall(r"^CONFIG_.*", wanted, re.M))
        if dropped := settings - set((tree / ".config").read_text().splitlines()):
            raise RuntimeError(f"the debug kernel's configuration lost {sorted(dropped)}")
        run("make", f"-j{os.cpu_count()}", "bzImage", "modules", cwd=tree)
        stamp.write_text(wanted)
    return Kernel(DEBUG, tree / "arch/x86/boot/bzImage", tree)
