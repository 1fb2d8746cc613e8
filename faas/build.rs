//! Builds the library that is preloaded into function processes. The server embeds it.

use std::{env, path::PathBuf};

const SOURCES: [&str; 4] =
    ["native/blocking.c", "native/python.c", "native/ring.c", "native/signals.c"];

fn main() {
    println!("cargo::rerun-if-changed=native");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = cc::Build::new()
        .opt_level(2)
        .get_compiler()
        .to_command()
        .args(["-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-fvisibility=hidden"])
        // Lazy binding lets programs other than Python load the library.
        .args(["-shared", "-fPIC", "-Wl,-z,lazy", "-o"])
        .arg(out_dir.join("libmanx_handler.so"))
        .args(SOURCES)
        .args(["-ldl", "-lpthread"])
        .status()
        .expect("cannot run the C compiler");
    assert!(status.success(), "cannot build the handler library");
}
