"""The modules' source and symbols, against each kernel."""

import re
import shutil

import pytest

from manx_tools.guest import kernels
from manx_tools.node import ROOT

MODULES = ["lend", "tile", "flow"]
DEBIAN_ONLY = {"task_work_add"}


def built_in(folder):
    return [name for name in MODULES if (folder / f"manx_{name}.ko").exists()]


def expected_of(kernel):
    return MODULES[:2] if kernel.name == "5.10" else MODULES


def assert_portable(kernel):
    folder = kernel.build_modules()
    assert built_in(folder) == expected_of(kernel), kernel.name
    for name in built_in(folder):
        listing = kernels.run("nm", "--undefined-only", folder / f"manx_{name}.ko")
        symbols = set(re.findall(r"U (\S+)", listing))
        assert "misc_register" in symbols
        assert not symbols & DEBIAN_ONLY


def test_sparse_finds_nothing(booted, tmp_path):
    if booted.kernel.name not in ("5.10", "6.1", "6.12", kernels.DEBUG):
        pytest.skip("Debian 12's sparse is too old for this kernel's headers")
    output = booted.kernel.make(f"OUT={tmp_path}", "SPARSE=1", "FOR_TESTS=1")
    sources = [it for name in expected_of(booted.kernel) for it in ROOT.glob(f"kmod/{name}/*.c")]
    assert output.count("CHECK ") >= len(sources)


def test_no_symbol_is_one_that_only_debian_exports(booted):
    assert_portable(booted.kernel)


@pytest.mark.full
def test_the_modules_build_for_every_kernel_that_debian_serves():
    names, found = kernels.served(), set()
    assert set(kernels.BOOTED) <= set(names)
    for kernel in map(kernels.obtain, names):
        assert_portable(kernel)
        header = (kernel.build_modules() / "manx_features.h").read_text()
        found.update(re.findall(r"#define MANX_HAS_(\w+)", header))
    # A check with a mistake in it would fail on every kernel.
    assert found == set(re.findall(r"#ifdef CHECK_(\w+)", (ROOT / "kmod/features.c").read_text()))


@pytest.mark.full
def test_a_module_that_does_not_compile_leaves_the_others_and_a_new_kernel_is_examined(tmp_path):
    source = shutil.copytree(ROOT / "kmod", tmp_path / "kmod")
    out = tmp_path / "out"
    said = kernels.obtain("5.10").make(f"OUT={out}", source=source)
    assert "manx_flow is skipped: this kernel has no io_uring commands" in said
    assert built_in(out) == ["lend", "tile"]

    # As if the kernel had changed what a tracepoint passes.
    probes = source / "lend/probes.c"
    probes.write_text(probes.read_text().replace("MANX_EXIT_PROBE_ARGUMENTS", "void *task"))
    with pytest.raises(RuntimeError, match="manx_lend was not built"):
        kernels.obtain("6.1").make(f"OUT={out}", source=source)
    assert built_in(out) == ["tile", "flow"]
