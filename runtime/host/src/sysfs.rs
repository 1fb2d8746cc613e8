//! Reads and writes the small text files of sysfs.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A sysfs file, and a value to write to it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FileValue {
    pub path: PathBuf,
    pub value: String,
}

impl FileValue {
    pub fn write(&self) -> io::Result<()> {
        write_value(&self.path, &self.value)
    }

    pub fn holds(&self) -> bool {
        read_value(&self.path).is_some_and(|text| text == self.value)
    }
}

impl std::fmt::Display for FileValue {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "write {} to {}", self.value, self.path.display())
    }
}

/// Like `fs::read`, in fewer system calls: the kernel's files have no size to ask for, and nearly
/// all fit in a page.
pub(crate) fn read_bytes(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let (mut file, mut page, mut bytes) = (File::open(path)?, [0; 4096], Vec::new());
    loop {
        match file.read(&mut page) {
            Ok(0) => return Ok(bytes),
            Ok(count) => bytes.extend_from_slice(&page[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// A small file's text without its final newline, if it can be read.
pub fn read_value(path: impl AsRef<Path>) -> Option<String> {
    Some(std::str::from_utf8(&read_bytes(path).ok()?).ok()?.trim().to_owned())
}

/// Writes to a file that exists, and never creates one. The newline lets an empty value reach the
/// kernel.
pub fn write_value(path: &Path, value: &str) -> io::Result<()> {
    let mut file = File::options().write(true).truncate(true).open(path)?;
    file.write_all(format!("{value}\n").as_bytes())
}

/// The folders in `parent`, in order of name. In sysfs many of them are links.
pub fn folders_in(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let is_folder = |entry: &fs::DirEntry| {
        entry
            .file_type()
            .is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && entry.path().is_dir())
    };
    let mut folders: Vec<_> = entries.filter(is_folder).map(|entry| entry.path()).collect();
    folders.sort();
    folders
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The number that follows `key` at the start of a line, as in memory.stat or /proc/meminfo.
pub fn field(text: &str, key: &str) -> Option<u64> {
    let rests = text.lines().filter_map(|line| line.strip_prefix(key));
    rests
        .filter(|rest| rest.starts_with([' ', '\t']))
        .find_map(|rest| rest.split_whitespace().next()?.parse().ok())
}
