//! Finds a memory allocator's library, and makes the environment variables that preload it.

use std::path::{Path, PathBuf};

use faas_types::allocator::Allocator;

/// See runtime/alloc/starting.cpp.
pub(crate) const DEFER_VARIABLE: &str = "MANX_ALLOC_DEFER";
const SYSTEM_FOLDERS: [&str; 4] =
    ["/usr/local/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib"];
/// A thread has one registration for restartable sequences. glibc 2.35 and later take it, and
/// TCMalloc's per-CPU caches need it.
const NO_RSEQ: &str = "glibc.pthread.rseq=0";

#[derive(Debug, thiserror::Error)]
#[error("{allocator} is not installed; {fix}")]
pub struct Missing {
    allocator: Allocator,
    fix: &'static str,
}

/// `build` in a checkout, or the prefix that Manx is installed in.
pub fn own_prefix() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.parent()?.parent()?.into())
}

/// `None` for glibc's allocator, which needs no preloading.
pub fn library(allocator: Allocator) -> Result<Option<PathBuf>, Missing> {
    let (names, fix): (&[&str], _) = match allocator {
        Allocator::Glibc => return Ok(None),
        Allocator::Tcmalloc => {
            (&["libmanx_tcmalloc.so"], "run `make alloc`, or install manx-tcmalloc")
        }
        Allocator::Jemalloc => (&["libjemalloc.so.2"], "install libjemalloc2"),
        Allocator::Mimalloc => {
            (&["libmimalloc.so.3", "libmimalloc.so.2"], "install libmimalloc2.0")
        }
    };
    let own = own_prefix().map(|prefix| prefix.join("lib"));
    let folders = own.as_deref().into_iter().chain(SYSTEM_FOLDERS.map(Path::new));
    let mut paths = folders.flat_map(|folder| names.iter().map(|name| folder.join(name)));
    paths.find(|path| path.is_file()).map(Some).ok_or(Missing { allocator, fix })
}

/// The variables that preload `library`. `present` gives a variable's current value, which is kept.
pub fn variables(
    allocator: Allocator,
    library: &str,
    present: impl Fn(&str) -> Option<String>,
) -> Vec<(String, String)> {
    let joined = |name: &str, first: Option<&str>, last: Option<&str>| {
        let present = present(name).filter(|it| !it.is_empty());
        let parts = Vec::from_iter(first.into_iter().chain(present.as_deref()).chain(last));
        (name.to_owned(), parts.join(":"))
    };
    // LD_PRELOAD cannot hold a space, and the search path can.
    let spaced = library.rsplit_once('/').filter(|(folder, _)| folder.contains(' '));
    let name = spaced.map_or(library, |(_, name)| name);
    let mut variables = vec![joined("LD_PRELOAD", Some(name), None)];
    variables.extend(spaced.map(|(folder, _)| joined("LD_LIBRARY_PATH", None, Some(folder))));
    if allocator == Allocator::Tcmalloc {
        variables.push(joined("GLIBC_TUNABLES", None, Some(NO_RSEQ)));
    }
    variables
}
