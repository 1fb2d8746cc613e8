"""The module's source and symbols, against each kernel."""

import re

from manx_tools.guest.kernels import run
from manx_tools.node import ROOT

DEBIAN_ONLY = {"task_work_add"}


def test_sparse_finds_nothing(booted, tmp_path):
    settings = (f"KDIR={booted.kernel.headers}", f"OUT={tmp_path}", "SPARSE=1")
    output = run("make", "-C", ROOT / "kmod", *settings)
    assert output.count("CHECK ") >= len(list(ROOT.glob("kmod/lend/*.c")))


def test_no_symbol_is_one_that_only_debian_exports(booted):
    listing = run("nm", "--undefined-only", booted.kernel.build_modules() / "manx_lend.ko")
    symbols = set(re.findall(r"U (\S+)", listing))
    assert "wake_up_process" in symbols
    assert not symbols & DEBIAN_ONLY
