"""The check of the code's structure in `make lint` finds each kind of fault."""

import pytest

from manx_tools.clocks import write_tree
from manx_tools.structure import faults

CRATE = {
    "lib.rs": "mod high;\nmod low;\npub use high::Top;",
    "high.rs": "use crate::low::inner::Part;\npub struct Top;",
    "low/mod.rs": "pub mod inner;",
    "low/inner.rs": "pub struct Part;",
}


def crate_faults(root, files):
    write_tree(root / "crate/src", files | {"../Cargo.toml": ""})
    return list(faults(root))


@pytest.mark.parametrize(
    ("code", "is_cycle"),
    [
        ("use crate::high::Top;", True),
        ("use crate::{\n    low::{self, inner},\n    high,\n};", True),
        ("use crate::Top;", True),
        ("fn make() {\n    super::super::high::Top;\n}", True),
        ("mod deep {\n    use super::super::super::high;\n}", True),
        ("#[cfg(test)]\nmod tests;\nuse crate::high;", True),
        ("use super::high;\nuse crate::low::{high, other::Top};", False),
        ('/// [`crate::high`]\nconst NAME: &str = "crate::high";', False),
        ("#[cfg(test)]\nmod tests {\n    use crate::high;\n}", False),
    ],
)
def test_a_cycle_of_modules_is_found_however_it_is_written(tmp_path, code, is_cycle):
    found = crate_faults(tmp_path, CRATE | {"low/inner.rs": code})
    assert ["low/inner.rs uses high" in fault for fault in found] == [True] * is_cycle


@pytest.mark.parametrize(("count", "is_fault"), [(4, False), (5, True)])
def test_a_type_may_have_methods_in_four_files(tmp_path, count, is_fault):
    files = {f"part{at}.rs": "impl<T: Into<u8>> crate::Wide<T> {}" for at in range(count)}
    modules = "".join(f"mod part{at};\n" for at in range(count))
    found = crate_faults(tmp_path, files | {"lib.rs": f"{modules}struct Wide<T>(T);"})
    assert [fault.split(":")[0] for fault in found] == ["Wide has methods in 5 files"] * is_fault
