//! Zipped actions: checked when they are uploaded, and unpacked when they are loaded.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Cursor, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use zip::ZipArchive;

use crate::entity::action::{MIB, Runtime};

const MAX_UNPACKED_BYTES: u64 = 512 * MIB as u64;
const MAX_ENTRIES: usize = 65_535;
const MAX_PATH_BYTES: usize = 1024;
const MAX_FILE_NAME_BYTES: usize = 255;

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("The code is not a valid zip: {0}.")]
    Invalid(#[from] zip::result::ZipError),
    #[error("The zip's entry {name:?} {problem}.")]
    Entry { name: String, problem: String },
    #[error("The zip expands to more than {} MB.", MAX_UNPACKED_BYTES >> 20)]
    TooLarge,
    #[error("The zip has more than {MAX_ENTRIES} entries.")]
    TooMany,
    #[error("The zip has no {} at its top level.", .0.entry_points().join(" or "))]
    NoEntryPoint(Runtime),
}

#[derive(Debug)]
enum Kind {
    Folder,
    File { size: u64, is_executable: bool },
    Link(PathBuf),
}

#[derive(Debug)]
struct Entry {
    index: usize,
    path: PathBuf,
    kind: Kind,
}

type Zip<'a> = ZipArchive<Cursor<&'a [u8]>>;

fn bad_entry(name: &Path, problem: impl ToString) -> ArchiveError {
    ArchiveError::Entry { name: name.display().to_string(), problem: problem.to_string() }
}

/// Refuses what [`unpack`] would, without writing anything.
pub fn check(code: &[u8], runtime: Runtime) -> Result<(), ArchiveError> {
    let mut zip = ZipArchive::new(Cursor::new(code))?;
    for entry in list(&mut zip, runtime)? {
        if let Kind::File { size, .. } = entry.kind {
            inflate(zip.by_index(entry.index)?, size, &mut io::sink())
                .map_err(|error| bad_entry(&entry.path, format!("is damaged: {error}")))?;
        }
    }
    Ok(())
}

pub fn unpack(code: &[u8], runtime: Runtime, folder: &Path) -> Result<(), ArchiveError> {
    let mut zip = ZipArchive::new(Cursor::new(code))?;
    for entry in list(&mut zip, runtime)? {
        write(&mut zip, &entry, &folder.join(&entry.path))
            .map_err(|error| bad_entry(&entry.path, format!("cannot be written: {error}")))?;
    }
    Ok(())
}

fn write(zip: &mut Zip<'_>, entry: &Entry, path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    match &entry.kind {
        Kind::Folder => fs::create_dir_all(path),
        Kind::Link(target) => std::os::unix::fs::symlink(target, path),
        &Kind::File { size, is_executable } => {
            let mode = if is_executable { 0o755 } else { 0o644 };
            let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
            inflate(zip.by_index(entry.index)?, size, &mut file)
        }
    }
}

/// The declared size has been counted against the limit, so more than that is refused.
fn inflate(content: impl Read, size: u64, into: &mut impl io::Write) -> io::Result<()> {
    match io::copy(&mut content.take(size + 1), into)? {
        copied if copied > size => Err(io::Error::other("it expands past its declared size")),
        _ => Ok(()),
    }
}

/// The entries to write, each with a path that stays inside the action's folder.
fn list(zip: &mut Zip<'_>, runtime: Runtime) -> Result<Vec<Entry>, ArchiveError> {
    if zip.len() > MAX_ENTRIES {
        return Err(ArchiveError::TooMany);
    }
    let mut entries = Vec::new();
    let mut total_bytes = 0_u64;
    for index in 0..zip.len() {
        let mut file = zip.by_index(index)?;
        total_bytes = total_bytes.saturating_add(file.size());
        if total_bytes > MAX_UNPACKED_BYTES {
            return Err(ArchiveError::TooLarge);
        }
        let path = relative_path(file.name())?;
        let kind = if file.is_dir() {
            Kind::Folder
        } else if file.is_symlink() {
            let mut target = String::new();
            let read = file.by_ref().take(MAX_PATH_BYTES as u64).read_to_string(&mut target);
            read.map_err(|error| bad_entry(&path, format!("is damaged: {error}")))?;
            Kind::Link(target.into())
        } else {
            Kind::File {
                size: file.size(),
                is_executable: file.unix_mode().unwrap_or(0) & 0o100 != 0,
            }
        };
        if !path.starts_with("__MACOSX") && path != Path::new("") {
            entries.push(Entry { index, path, kind });
        }
    }
    let mut entries = rooted_at_entry_point(entries, runtime)?;
    // A virtualenv links to the interpreter that made it, which the node does not use.
    entries.retain(|entry| {
        !(matches!(entry.kind, Kind::Link(_)) && entry.path.starts_with("virtualenv/bin"))
    });
    check_layout(&entries)?;
    Ok(entries)
}

fn relative_path(name: &str) -> Result<PathBuf, ArchiveError> {
    // Some Windows tools separate with backslashes.
    let written = PathBuf::from(name.replace('\\', "/"));
    if name.len() > MAX_PATH_BYTES || name.contains('\0') {
        return Err(bad_entry(
            Path::new(&name.chars().take(80).collect::<String>()),
            "has an impossible name",
        ));
    }
    let parts = written.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| match part {
            Component::Normal(part) if part.len() <= MAX_FILE_NAME_BYTES => Ok(part),
            Component::Normal(_) => Err(bad_entry(&written, "has an impossible name")),
            _ => Err(bad_entry(&written, "escapes the action's folder")),
        })
        .collect()
}

/// Zipping a folder instead of its contents puts everything one level down.
fn rooted_at_entry_point(
    mut entries: Vec<Entry>,
    runtime: Runtime,
) -> Result<Vec<Entry>, ArchiveError> {
    let has_entry_point = |entries: &[Entry]| {
        entries
            .iter()
            .any(|entry| runtime.entry_points().iter().any(|name| entry.path == Path::new(name)))
    };
    if has_entry_point(&entries) {
        return Ok(entries);
    }
    let top = entries.first().and_then(|entry| entry.path.iter().next()).map(PathBuf::from);
    let top = top.ok_or(ArchiveError::NoEntryPoint(runtime))?;
    for entry in &mut entries {
        entry.path = entry
            .path
            .strip_prefix(&top)
            .map_err(|_| ArchiveError::NoEntryPoint(runtime))?
            .to_owned();
    }
    entries.retain(|entry| entry.path != Path::new(""));
    if has_entry_point(&entries) { Ok(entries) } else { Err(ArchiveError::NoEntryPoint(runtime)) }
}

/// Nothing may be written through a link or over another entry, and no link may lead outside.
fn check_layout(entries: &[Entry]) -> Result<(), ArchiveError> {
    let mut leaves = HashSet::new();
    for entry in entries.iter().filter(|entry| !matches!(entry.kind, Kind::Folder)) {
        if !leaves.insert(entry.path.as_path()) {
            return Err(bad_entry(&entry.path, "appears twice"));
        }
    }
    for entry in entries {
        let own = usize::from(!matches!(entry.kind, Kind::Folder));
        if entry.path.ancestors().skip(own).any(|folder| leaves.contains(folder)) {
            return Err(bad_entry(&entry.path, "lies inside a file or a link"));
        }
        if matches!(&entry.kind, Kind::Link(target) if !stays_inside(&entry.path, target)) {
            return Err(bad_entry(&entry.path, "is a link that escapes the action's folder"));
        }
    }
    Ok(())
}

/// `..` is allowed only at the start, where it climbs real folders and never another link.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let climbs = target.components().take_while(|part| *part == Component::ParentDir).count();
    let mut rest = target.components().skip(climbs);
    climbs < link.components().count()
        && target != Path::new("")
        && rest.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
