"""The modules' source and symbols, against each kernel."""

import re

import pytest

from manx_tools.guest.kernels import run
from manx_tools.node import ROOT

MODULES = ["lend", "tile", "flow"]
DEBIAN_ONLY = {"task_work_add"}


def test_sparse_finds_nothing(booted, tmp_path):
    settings = (f"KDIR={booted.kernel.headers}", f"OUT={tmp_path}", "SPARSE=1", "FOR_TESTS=1")
    output = run("make", "-C", ROOT / "kmod", *settings)
    assert output.count("CHECK ") >= len(
        [it for name in MODULES for it in ROOT.glob(f"kmod/{name}/*.c")]
    )


@pytest.mark.parametrize("module", [f"manx_{name}.ko" for name in MODULES])
def test_no_symbol_is_one_that_only_debian_exports(booted, module):
    listing = run("nm", "--undefined-only", booted.kernel.build_modules() / module)
    symbols = set(re.findall(r"U (\S+)", listing))
    assert "misc_register" in symbols
    assert not symbols & DEBIAN_ONLY
