import os
import shutil

import pytest
from support.debian_root import DebianRoot

from manx_tools.guest import kernels
from manx_tools.node import ROOT

HELLO = 'def main(args):\n    return {"hello": args["name"]}\n'


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """The main package and the modules', for each of two versions."""
    folder = tmp_path_factory.mktemp("packages")
    for version in ("1.0", "1.1"):
        kernels.run("make", "-C", ROOT, "--assume-old=build/bin/manx", "deb", f"VERSION={version}")
        for archive in list((ROOT / "build/deb").glob("*.deb")):
            shutil.move(archive, folder / f"{archive.name.partition('_')[0]}-{version}.deb")
    return folder


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    root = DebianRoot.bootstrap(tmp_path_factory.mktemp("clean") / "root")
    (root.path / "hello.py").write_text(HELLO)
    yield root
    shutil.rmtree(root.path)


@pytest.fixture
def root(clean, tmp_path):
    yield clean.copy(tmp_path / "root")
    shutil.rmtree(tmp_path / "root")


@pytest.fixture(scope="session")
def kernel():
    return kernels.obtain("6.1", ("virtio_blk", "crc32c_generic", "ext4"))


@pytest.fixture(scope="session")
def whole(clean, packages, kernel, tmp_path_factory):
    """With both packages, and the headers of the guests' kernel."""
    root = clean.copy(tmp_path_factory.mktemp("whole") / "root")
    root.install(kernel.headers.name, "redis-server", "python3-redis", "nodejs")
    root.install(packages / "manx-1.0.deb", packages / "manx-dkms-1.0.deb")
    yield root
    shutil.rmtree(root.path)
