//! Builds the library that is preloaded into function processes. The server embeds it.

use std::{env, path::PathBuf};

const SOURCES: [&str; 12] = [
    "blocking",
    "detached",
    "effect_filter",
    "environment",
    "library",
    "lookups",
    "node",
    "python",
    "python_json",
    "python_streams",
    "ring",
    "signals",
];

fn main() {
    println!("cargo::rerun-if-changed=../languages/native");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = cc::Build::new()
        .opt_level(2)
        .get_compiler()
        .to_command()
        .args(["-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-fvisibility=hidden"])
        // Lazy binding lets Python and Node.js each load it without the other's functions.
        .args(["-shared", "-fPIC", "-Wl,-z,lazy", "-o"])
        .arg(out_dir.join("libmanx_handler.so"))
        .args(SOURCES.map(|name| format!("../languages/native/{name}.c")))
        .args(["-ldl", "-lpthread"])
        .status()
        .expect("cannot run the C compiler");
    assert!(status.success(), "cannot build the handler library");
}
