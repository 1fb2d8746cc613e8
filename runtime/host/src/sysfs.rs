//! Reads and writes the small text files of sysfs.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use manx_types::CoreSet;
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

/// A small file's text, without the padding around it. Some kernels end a list of cores with a NUL.
/// Bytes that are not UTF-8 are replaced, since one odd name must not cost the rest of the file.
pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    let bytes = read_bytes(path)?;
    let is_padding = |it: char| it.is_whitespace() || it == '\0';
    Ok(String::from_utf8_lossy(&bytes).trim_matches(is_padding).to_owned())
}

/// [`read_text`], for a caller that does not need to know why a file cannot be read.
pub fn read_value(path: impl AsRef<Path>) -> Option<String> {
    read_text(path).ok()
}

pub fn read_number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    read_value(path)?.parse().ok()
}

/// A list such as `0-3,8`, without any cores that a set cannot hold.
pub fn read_cores(path: impl AsRef<Path>) -> Option<CoreSet> {
    CoreSet::parse_clipped(&read_value(path)?).ok()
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
