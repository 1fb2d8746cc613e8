//! Zipped actions: checked when they are uploaded, and unpacked when they are loaded.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use faas_types::action::{MIB, Runtime};
use zip::ZipArchive;

const MAX_UNPACKED_BYTES: u64 = 512 * MIB as u64;
const MAX_ENTRIES: usize = 65_535;
/// A folder takes this much of a usual file system, and a file takes a multiple of it.
const BLOCK_BYTES: u64 = 4096;
/// A sound zip is read about once, with some searching for its directory.
const MAX_PASSES: usize = 4;
const SEARCH_BYTES: usize = MIB;
const MAX_PATH_BYTES: usize = 1024;
const MAX_FILE_NAME_BYTES: usize = 255;

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("The code is not a valid zip: {0}.")]
    Invalid(#[from] zip::result::ZipError),
    #[error("The zip's entry {name:?} {problem}.")]
    Entry { name: String, problem: String },
    #[error("The zip expands to more than {} MB, in blocks of 4 KB.", MAX_UNPACKED_BYTES >> 20)]
    TooLarge,
    #[error("The zip has more than {MAX_ENTRIES} files and folders.")]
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

/// Fails once the zip has been read several times over. Entries that share their data, or many
/// false ends of the directory, could otherwise have a small zip read for hours.
struct LimitedReader<'a> {
    cursor: Cursor<&'a [u8]>,
    left_bytes: usize,
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left_bytes == 0 {
            return Err(io::Error::other("parts of the zip overlap"));
        }
        let count = self.cursor.read(buffer)?;
        self.left_bytes = self.left_bytes.saturating_sub(count);
        Ok(count)
    }
}

impl Seek for LimitedReader<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.cursor.seek(position)
    }
}

type Zip<'a> = ZipArchive<LimitedReader<'a>>;

fn open(code: &[u8]) -> Result<Zip<'_>, ArchiveError> {
    let left_bytes = MAX_PASSES * code.len() + SEARCH_BYTES;
    Ok(ZipArchive::new(LimitedReader { cursor: Cursor::new(code), left_bytes })?)
}

/// The names of its entries. Code that is no zip has none.
pub fn names(code: &[u8]) -> Vec<String> {
    open(code).iter().flat_map(Zip::file_names).map(str::to_owned).collect()
}

fn bad_entry(name: &Path, problem: impl ToString) -> ArchiveError {
    ArchiveError::Entry { name: name.display().to_string(), problem: problem.to_string() }
}

/// Refuses what [`unpack`] would, and what would take too much of a disk. It writes nothing.
pub fn check(code: &[u8], runtime: Runtime) -> Result<(), ArchiveError> {
    let mut zip = open(code)?;
    let entries = list(&mut zip, runtime)?;
    check_disk_use(&entries)?;
    check_layout(&entries)?;
    for entry in entries {
        if let Kind::File { size, .. } = entry.kind {
            inflate(zip.by_index(entry.index)?, size, &mut io::sink())
                .map_err(|error| bad_entry(&entry.path, format!("is damaged: {error}")))?;
        }
    }
    Ok(())
}

pub fn unpack(code: &[u8], runtime: Runtime, folder: &Path) -> Result<(), ArchiveError> {
    let mut zip = open(code)?;
    let entries = list(&mut zip, runtime)?;
    check_layout(&entries)?;
    for entry in entries {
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
            if file.size() > MAX_PATH_BYTES as u64 {
                return Err(bad_entry(&path, "is a link to an impossible name"));
            }
            let mut target = String::new();
            let read = file.by_ref().take(MAX_PATH_BYTES as u64).read_to_string(&mut target);
            read.map_err(|error| bad_entry(&path, format!("is damaged: {error}")))?;
            Kind::Link(target.into())
        } else {
            let is_executable = file.unix_mode().unwrap_or(0) & 0o100 != 0;
            Kind::File { size: file.size(), is_executable }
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
    Ok(entries)
}

fn relative_path(name: &str) -> Result<PathBuf, ArchiveError> {
    // Some Windows tools separate with backslashes.
    let written = PathBuf::from(name.replace('\\', "/"));
    if name.len() > MAX_PATH_BYTES || name.contains('\0') {
        let beginning: String = name.chars().take(80).collect();
        return Err(bad_entry(Path::new(&beginning), "has an impossible name"));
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
    let names = runtime.entry_points();
    let is_entry_point = |entry: &Entry| names.iter().any(|name| entry.path == Path::new(name));
    if entries.iter().any(is_entry_point) {
        return Ok(entries);
    }
    let missing = || ArchiveError::NoEntryPoint(runtime);
    let top = entries.first().and_then(|entry| entry.path.iter().next());
    let top = PathBuf::from(top.ok_or_else(missing)?);
    for entry in &mut entries {
        entry.path = entry.path.strip_prefix(&top).map_err(|_| missing())?.to_owned();
    }
    entries.retain(|entry| entry.path != Path::new(""));
    if entries.iter().any(is_entry_point) { Ok(entries) } else { Err(missing()) }
}

/// Each folder once, whether it has an entry or is only part of a path, with an entry that needs it.
fn folders(entries: &[Entry]) -> impl Iterator<Item = (&Path, &Entry)> {
    let mut seen = HashSet::from([Path::new("")]);
    entries.iter().flat_map(move |entry| {
        let own = usize::from(!matches!(entry.kind, Kind::Folder));
        // The folders around one that has been seen have been seen too.
        let new = entry.path.ancestors().skip(own).take_while(|folder| seen.insert(folder));
        Vec::from_iter(new.map(|folder| (folder, entry)))
    })
}

fn check_disk_use(entries: &[Entry]) -> Result<(), ArchiveError> {
    let leaves = entries.iter().filter_map(|entry| match entry.kind {
        Kind::Folder => None,
        Kind::File { size, .. } => Some(size.next_multiple_of(BLOCK_BYTES)),
        Kind::Link(_) => Some(BLOCK_BYTES),
    });
    let mut total_bytes = 0;
    for (index, bytes) in leaves.chain(folders(entries).map(|_| BLOCK_BYTES)).enumerate() {
        total_bytes += bytes;
        if index == MAX_ENTRIES {
            return Err(ArchiveError::TooMany);
        } else if total_bytes > MAX_UNPACKED_BYTES {
            return Err(ArchiveError::TooLarge);
        }
    }
    Ok(())
}

/// Nothing may be written through a link or over another entry, and no link may lead outside.
fn check_layout(entries: &[Entry]) -> Result<(), ArchiveError> {
    let mut leaves = HashSet::new();
    for entry in entries.iter().filter(|entry| !matches!(entry.kind, Kind::Folder)) {
        if !leaves.insert(entry.path.as_path()) {
            return Err(bad_entry(&entry.path, "appears twice"));
        }
    }
    if let Some((_, entry)) = folders(entries).find(|(folder, _)| leaves.contains(folder)) {
        return Err(bad_entry(&entry.path, "lies inside a file or a link"));
    }
    for entry in entries {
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
