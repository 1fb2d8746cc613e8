"""Packages of any Debian suite, unpacked into a folder. This needs no privilege."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..node import ROOT

# Checkouts may share this through a link.
STORE = (ROOT / "build/kernels").resolve()
HOST_SUITE = "bookworm"
BACKPORTED_SUITES = ("trixie",)
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def run(*command: str | Path, cwd: Path | None = None, programs: Path | None = None) -> str:
    """`programs` is a folder to search before the usual ones."""
    # A calling make's flags and job server are not meant for the kernel's.
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    folders = (programs, environment["PATH"], "/usr/sbin", "/sbin")
    environment["PATH"] = ":".join(str(folder) for folder in folders if folder)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def mirrors() -> dict[str, str]:
    """The address from which this machine gets each of its Debian suites."""
    listing = run("apt-get", "indextargets", "--format", "$(ORIGIN) $(REPO_URI) $(RELEASE)")
    lines = map(str.split, listing.splitlines())
    return {line[2]: line[1] for line in lines if line[:1] == ["Debian"]}


class Suite:
    """apt, with fresh lists of its own. Debian drops a kernel soon after its successor comes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._state = STORE / "apt" / name
        known = mirrors()
        main = known.get(HOST_SUITE, "http://deb.debian.org/debian")
        security = known.get(f"{HOST_SUITE}-security", "http://deb.debian.org/debian-security")
        sources = {name: main, f"{name}-security": security}
        if name in BACKPORTED_SUITES:
            sources[f"{name}-backports"] = main
        lines = [f"deb [signed-by={KEYRING}] {at} {suite} main\n" for suite, at in sources.items()]
        with locked(self._state):
            (self._state / "lists/partial").mkdir(parents=True, exist_ok=True)
            (self._state / "sources.list").write_text("".join(lines))
            # The machine's settings for proxies still apply, and its hooks do not.
            (self._state / "apt.conf").write_text(
                f'Dir::State "{self._state}"; Dir::Cache "{self._state}";\n'
                f'Dir::Etc::SourceList "{self._state}/sources.list"; Dir::Etc::SourceParts "-";\n'
                'Dir::State::Status "/dev/null"; Acquire::Languages "none";\n'
                "#clear APT::Update;\n#clear Acquire::IndexTargets::deb::DEP-11;\n"
            )
        self.apt("apt-get", "update", "-qq", "--error-on=any")

    def apt(self, program: str, *arguments: str, cwd: Path | None = None) -> str:
        with locked(self._state):
            return run(program, "-c", self._state / "apt.conf", *arguments, cwd=cwd)

    def needed_by(self, *packages: str) -> list[str]:
        """These packages and all that they depend on, each as NAME=VERSION."""
        options = ["--simulate", "--no-install-recommends"]
        if self.name in BACKPORTED_SUITES:
            options.append(f"--target-release={self.name}-backports")
        plan = self.apt("apt-get", "install", *options, *packages)
        return ["=".join(each) for each in re.findall(r"^Inst (\S+) \((\S+)", plan, re.M)]

    def unpack(self, packages: list[str], into: Path) -> None:
        shutil.rmtree(into, ignore_errors=True)
        into.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as downloads:
            self.apt("apt-get", "download", *packages, cwd=Path(downloads))
            for archive in Path(downloads).iterdir():
                run("dpkg-deb", "--extract", archive, into)


def unpack(packages: list[str], into: Path) -> None:
    Suite(HOST_SUITE).unpack(packages, into)


def relocate(root: Path) -> None:
    """Makes the compiler and build tools under `root` load its libraries, without a chroot."""
    libraries = [root / "lib/x86_64-linux-gnu", root / "usr/lib/x86_64-linux-gnu"]
    loader = libraries[0] / "ld-linux-x86-64.so.2"
    for pattern in ("usr/bin/*", "usr/lib*/gcc/**/cc1", "usr/lib/linux-kbuild-*/**/*"):
        for file in root.glob(pattern):
            if file.is_file() and not file.is_symlink() and _is_dynamic_program(file):
                run("patchelf", "--set-interpreter", loader, file)
                run("patchelf", "--force-rpath", "--set-rpath", ":".join(map(str, libraries)), file)


def _is_dynamic_program(file: Path) -> bool:
    command = ["patchelf", "--print-interpreter", str(file)]
    return os.access(file, os.X_OK) and not subprocess.run(command, capture_output=True).returncode
