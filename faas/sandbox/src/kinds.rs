//! Guesses an action's runtime from its code, when the user names no kind.

use faas_types::action::{ELF_MAGIC, Runtime};

use super::archive;

/// The first of [`likely_runtimes`], as a kind.
pub fn guess_kind(name: &str, bytes: &[u8]) -> &'static str {
    match likely_runtimes(name, bytes).first() {
        Some(Runtime::Node) => "nodejs:default",
        Some(Runtime::Native) => "native:default",
        _ => "python:default",
    }
}

/// From a file's extension or, for a zip, from the entry point that is nearest its top. There are
/// several where the code does not show which.
pub fn likely_runtimes(name: &str, bytes: &[u8]) -> Vec<Runtime> {
    let names = archive::names(bytes);
    let depth = |runtime: Runtime| {
        let files = names.iter().map(|file| file.split('/'));
        let is_entry = |parts: &std::str::Split<'_, char>| {
            parts.clone().next_back().is_some_and(|last| runtime.entry_points().contains(&last))
        };
        files.filter(is_entry).map(Iterator::count).min().unwrap_or(usize::MAX)
    };
    let is_script = [".js", ".mjs", ".cjs"].iter().any(|extension| name.ends_with(extension));
    let rank = |runtime| match runtime {
        Runtime::Python if names.is_empty() && name.ends_with(".py") => 0,
        Runtime::Node if is_script => 0,
        Runtime::Native if bytes.starts_with(ELF_MAGIC) => 0,
        _ => depth(runtime),
    };
    let all = [Runtime::Python, Runtime::Node, Runtime::Native];
    let best = all.map(rank).into_iter().min();
    all.into_iter().filter(|&runtime| Some(rank(runtime)) == best).collect()
}
