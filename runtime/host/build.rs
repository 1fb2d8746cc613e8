//! Generates Rust definitions from the headers that the kernel modules are built with.

use std::env;
use std::path::Path;

fn main() {
    let bindings = bindgen::builder()
        .headers(["../../kmod/uapi/manx_lend.h", "../../kmod/uapi/manx_tile.h"])
        .allowlist_item("manx_.*|MANX_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_partialeq(true)
        .generate_comments(false)
        // These two would run clang and rustfmt, which a build does not otherwise need.
        .detect_include_paths(false)
        .formatter(bindgen::Formatter::None)
        .generate()
        .expect("kmod/uapi's headers compile");
    let folder = env::var_os("OUT_DIR").expect("cargo sets it");
    bindings.write_to_file(Path::new(&folder).join("uapi.rs")).expect("OUT_DIR can be written");
    println!("cargo::rerun-if-changed=../../kmod/uapi");
}
