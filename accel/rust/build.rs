//! Builds libmanxflow into the crate, so that a program does not depend on where it is installed.

use std::path::PathBuf;

const FOLDERS: [&str; 4] = ["../include", "../src", "../traces", "../../kmod/uapi"];
const LIBRARIES: [&str; 6] = ["crypto", "isal", "zstd", "uring", "accel-config", "simdjson"];

fn sources(extension: &str) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new("../src").sort_by_file_name().into_iter();
    let paths = entries.map(|entry| entry.expect("cannot list the library's sources").into_path());
    paths.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
}

fn main() {
    let mut common = cc::Build::new();
    common.includes(FOLDERS).opt_level(2).flag("-fvisibility=hidden");
    common.clone().std("gnu11").define("_GNU_SOURCE", None).files(sources("c")).compile("manxflow");
    // As in build.mk, which gives the reason.
    common.flag("-fno-exceptions").flag("-fno-tree-slp-vectorize");
    common.cpp(true).std("c++17").files(sources("cpp")).compile("manxjson");
    FOLDERS.iter().for_each(|folder| println!("cargo::rerun-if-changed={folder}"));
    LIBRARIES.iter().for_each(|library| println!("cargo::rustc-link-lib={library}"));
}
