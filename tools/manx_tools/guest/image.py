"""The guest's root file system: busybox, drivers, Manx and the test programs, in an initramfs."""

import lzma
import re
import shutil
import subprocess
from pathlib import Path

from ..node import MANX, ROOT
from .kernels import Kernel, run

TEST_PROGRAMS = {
    "rig": ("rig.c", "rig_tile.c", "vm.c"),
    "fuzz": ("fuzz.c", "fuzz_lend.c", "fuzz_tile.c"),
    "load": ("load.c",),
}
C_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread")


def _copy_libraries(program: Path, tree: Path) -> None:
    listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    for library in re.findall(r"(/\S+) \(0x", listing):
        target = tree / library.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, target)


def build(kernel: Kernel, folder: Path) -> Path:
    tree = folder / "root"
    for name in ("bin", "drivers"):
        (tree / name).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("init.sh"), tree / "init")
    (tree / "init").chmod(0o755)
    for tool in ("/bin/busybox", "/usr/bin/chrt", "/usr/bin/setpriv", MANX):
        shutil.copy(tool, tree / "bin")
    (tree / "bin/sh").symlink_to("busybox")
    for name, sources in TEST_PROGRAMS.items():
        run("cc", *C_FLAGS, "-o", tree / "bin" / name, *sources, cwd=ROOT / "kmod/tests")
    for program in list((tree / "bin").iterdir()):
        _copy_libraries(program, tree)

    for position, driver in enumerate(kernel.drivers):
        content = driver.read_bytes()
        plain = lzma.decompress(content) if driver.suffix == ".xz" else content
        (tree / f"drivers/{position:02}.ko").write_bytes(plain)
    for module in kernel.build_modules().glob("*.ko"):
        run("strip", "--strip-debug", "-o", tree / module.name, module)

    archive = folder / "initramfs"
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    with archive.open("wb") as output:
        command = ["cpio", "--create", "--format=newc", "--owner=0:0", "--quiet"]
        subprocess.run(command, input=names.encode(), stdout=output, cwd=tree, check=True)
    return archive
