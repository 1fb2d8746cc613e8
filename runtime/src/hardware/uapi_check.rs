//! Holds this crate's types and constants to the modules' headers.

use std::io::Write;
use std::process::{Command, Stdio};

macro_rules! layout {
    ($name:literal, $type:ty, $($field:ident),*) => {
        [format!("sizeof(struct {}) == {}", $name, size_of::<$type>()),
         $(format!("__builtin_offsetof(struct {}, {}) == {}",
                   $name, stringify!($field), std::mem::offset_of!($type, $field))),*].to_vec()
    };
}

macro_rules! constants {
    ($($name:literal = $value:expr),*) => {
        vec![$(format!("OWN({}) == {}", $name, $value)),*]
    };
}

pub(super) use {constants, layout};

/// Constants are named without the module's prefix.
pub(super) fn assert_true_of(module: &str, facts: &[Vec<String>]) {
    let header = format!("{}/../kmod/uapi/{module}.h", env!("CARGO_MANIFEST_DIR"));
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-include", &header, "-x", "c", "-"])
        .arg(format!("-DOWN(name)={}_##name", module.to_uppercase()))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    for fact in facts.concat() {
        writeln!(compiler.stdin.as_ref().unwrap(), "_Static_assert({fact}, \"\");").unwrap();
    }
    assert!(compiler.wait().unwrap().success());
}
