//! Finds the programs that the loader would not preload anything into.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use faas_types::action::ELF_MAGIC;
use nix::libc::{ELFCLASS64, PT_INTERP, S_ISGID, S_ISUID};
use nix::unistd::{AccessFlags, access};

/// An ELF file's program headers come at its start.
const HEAD_BYTES: u64 = 16 << 10;
/// The kernel's limit on scripts that interpret scripts.
const MAX_SCRIPTS: usize = 4;

fn locate(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let folders = std::env::var_os("PATH")?;
    let mut paths = std::env::split_paths(&folders).map(|folder| folder.join(name));
    paths.find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())
}

fn head(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    // Opening a pipe would wait.
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut bytes));
    }
    bytes
}

fn has_loader(elf: &[u8]) -> Option<bool> {
    let number = |at: usize, bytes: usize| {
        let field = elf.get(at..at.checked_add(bytes)?)?;
        Some(field.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    };
    // e_phoff, e_phentsize and e_phnum.
    let (first, size, count) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
    let kinds: Option<Vec<_>> =
        (0..count).map(|it| number(first.checked_add(it * size)?, 4)).collect();
    Some(kinds?.contains(&(PT_INTERP as usize)))
}

/// Why a file that is not a script takes no preload.
pub(super) fn obstacle(path: &Path) -> Option<&'static str> {
    let (elf, mode) = (head(path), path.metadata().ok()?.mode());
    if mode & (S_ISUID | S_ISGID) != 0 && path.is_file() {
        Some("is setuid or setgid")
    } else if !elf.starts_with(ELF_MAGIC) {
        None
    } else if elf.get(ELF_MAGIC.len()) != Some(&ELFCLASS64) {
        Some("is a 32-bit program")
    } else {
        (!has_loader(&elf)?).then_some("is statically linked")
    }
}

/// One that cannot be found passes, and fails when it is run.
pub(super) fn check(name: &OsStr) -> Result<()> {
    let Some(mut path) = locate(name) else { return Ok(()) };
    for _ in 0..MAX_SCRIPTS {
        let head = head(&path);
        let words = head.strip_prefix(b"#!").map(|line| line.split(u8::is_ascii_whitespace));
        let Some(interpreter) = words.and_then(|mut it| it.find(|word| !word.is_empty())) else {
            break;
        };
        path = OsStr::from_bytes(interpreter).into();
    }
    match obstacle(&path) {
        Some(why) => bail!("{} {why}, so no allocator can be preloaded into it", path.display()),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_headers_are_read_within_their_bounds() {
        manx_mutate::bytes(&[&head(Path::new("/bin/sh"))[..1024]], |elf| {
            has_loader(elf) == Some(true)
        });
    }
}
