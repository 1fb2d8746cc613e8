//! Builds libmanxflow into the crate, so that a program does not depend on where it is installed.

use std::env;
use std::path::{Path, PathBuf};

const FOLDERS: [&str; 4] = ["../include", "../src", "../traces", "../../kmod/uapi"];
const LIBRARIES: [&str; 6] = ["crypto", "isal", "zstd", "uring", "accel-config", "simdjson"];

fn sources(extension: &str) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new("../src").sort_by_file_name().into_iter();
    let paths = entries.map(|entry| entry.expect("cannot list the library's sources").into_path());
    paths.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

fn generate_bindings(compiler: &cc::Tool) {
    // libclang is installed without stdbool.h and stddef.h, so it reads the C compiler's.
    let headers = compiler.to_command().arg("-print-file-name=include").output();
    let headers = headers.expect("the C compiler runs").stdout;
    let bindings = bindgen::builder()
        .header("../include/manxflow.h")
        .clang_args(["-isystem", String::from_utf8_lossy(&headers).trim()])
        .allowlist_item("manxflow.*|MANXFLOW_.*")
        .prepend_enum_name(false)
        .anon_fields_prefix("union")
        .derive_default(true)
        .derive_eq(true)
        .no_partialeq("manxflow_request")
        .generate_comments(false)
        // These two would run clang and rustfmt, which a build does not otherwise need.
        .detect_include_paths(false)
        .formatter(bindgen::Formatter::None)
        .generate()
        .expect("manxflow.h compiles");
    let folder = env::var_os("OUT_DIR").expect("cargo sets it");
    bindings.write_to_file(Path::new(&folder).join("manxflow.rs")).expect("OUT_DIR can be written");
}

fn main() {
    let mut common = cc::Build::new();
    generate_bindings(&common.get_compiler());
    common.includes(FOLDERS).opt_level(2).flag("-fvisibility=hidden");
    common.clone().std("gnu11").define("_GNU_SOURCE", None).files(sources("c")).compile("manxflow");
    // As in build.mk, which gives the reason.
    common.flag("-fno-exceptions").flag("-fno-tree-slp-vectorize");
    common.cpp(true).std("c++17").files(sources("cpp")).compile("manxjson");
    FOLDERS.iter().for_each(|folder| println!("cargo::rerun-if-changed={folder}"));
    LIBRARIES.iter().for_each(|library| println!("cargo::rustc-link-lib={library}"));
}
