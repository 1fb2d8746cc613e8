//! A data folder's lasting contents in one zip, taken while the server runs or while it does not.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use faas_config::data_dir::{
    AUTH_FILE, CLUSTER_FILE, DataDir, DataDirError, ENTITIES_FILE, RECORDS_FILE, REDIS_FOLDER,
};
use faas_types::clock;
use manx_host::atomic_file::AtomicFile;
use rusqlite::{Connection, OpenFlags};
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempDir};
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use crate::cluster_copy::was_last_in_cluster;
use crate::record_query::RecordReader;
use crate::sqlite::SqliteStore;

const FORMAT: u32 = 1;
const MANIFEST: &str = "manx-backup.json";
const MAX_MANIFEST_BYTES: u64 = 1 << 16;
const REDIS_FILES: &str = "redis/appendonlydir";
const REDIS_MANIFEST: &str = "appendonly.aof.manifest";
/// What a restore moves aside.
const STATE: [&str; 6] =
    [ENTITIES_FILE, CLUSTER_FILE, RECORDS_FILE, REDIS_FOLDER, "started", AUTH_FILE];

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("{0} is not a server's data folder; name one with --data-dir")]
    NoData(PathBuf),
    #[error("{0} already holds a node's data; pass --force to move that aside")]
    Occupied(PathBuf),
    #[error("it exists; pass --force to replace it, or --restore to restore from it")]
    Exists,
    #[error("it is not a whole backup: {0}")]
    Damaged(String),
    #[error("it has format {0} and this release reads up to {FORMAT}; use a newer release")]
    TooNew(u32),
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    #[error(transparent)]
    Store(#[from] crate::StoreError),
    #[error(transparent)]
    Database(#[from] rusqlite::Error),
    #[error(transparent)]
    Zip(#[from] zip::result::ZipError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Manifest {
    pub version: u32,
    pub release: String,
    pub created_epoch_ms: u64,
    pub files: Vec<String>,
}

/// Only its owner can read the archive, and it replaces `archive` only once it is whole.
pub fn create(
    data_dir: &Path,
    archive: &Path,
    with_records: bool,
    force: bool,
    progress: impl Fn(&str),
) -> Result<Manifest, BackupError> {
    // A member's copy of its cluster's entities is restored as a single node's.
    let is_member = was_last_in_cluster(data_dir);
    let entities = if is_member { CLUSTER_FILE } else { ENTITIES_FILE };
    if !data_dir.join(entities).try_exists()? {
        return Err(BackupError::NoData(data_dir.to_owned()));
    }
    if !force && archive.try_exists()? {
        return Err(BackupError::Exists);
    }
    let archive = std::path::absolute(archive)?;
    let beside = archive.parent().unwrap_or(&archive);
    let staging = TempDir::with_prefix_in(".manx-backup-", beside)?;
    let mut files = Vec::new();
    for name in [ENTITIES_FILE].into_iter().chain(with_records.then_some(RECORDS_FILE)) {
        progress(name);
        let database = data_dir.join(if name == ENTITIES_FILE { entities } else { name });
        files.push((name.to_owned(), snapshot(&database, staging.path())?));
    }
    // A member's private Redis has functions' data as it was before the node joined.
    if !is_member {
        files.extend(open_redis_files(data_dir)?);
    }
    let manifest = Manifest {
        version: FORMAT,
        release: env!("CARGO_PKG_VERSION").into(),
        created_epoch_ms: clock::epoch_ms(),
        files: files.iter().map(|(name, _)| name.clone()).collect(),
    };
    let mut whole = AtomicFile::create_in(staging.path(), &archive, 0o600)?;
    let mut zip = ZipWriter::new(&mut whole.file);
    let options = SimpleFileOptions::default().unix_permissions(0o600).compression_level(Some(1));
    zip.start_file(MANIFEST, options)?;
    zip.write_all(&serde_json::to_vec(&manifest).expect("a manifest is JSON"))?;
    for (name, file) in files {
        progress(&name);
        // Redis goes on appending, and copes with a last command that is cut short.
        let length = file.metadata()?.len();
        zip.start_file(name, options.large_file(length > i32::MAX.unsigned_abs().into()))?;
        io::copy(&mut file.take(length), &mut zip)?;
    }
    zip.finish()?;
    whole.commit(&[])?;
    File::open(beside)?.sync_all()?;
    Ok(manifest)
}

/// The database as of one moment, with no free pages.
fn snapshot(database: &Path, staging: &Path) -> Result<File, BackupError> {
    let copy = NamedTempFile::new_in(staging)?;
    let connection = Connection::open_with_flags(database, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.execute("VACUUM INTO ?", [copy.path().to_string_lossy()])?;
    Ok(copy.reopen()?)
}

/// Redis replaces these files when it compacts them, and then changes its manifest. Files that were
/// all opened under one manifest belong together, and stay readable.
fn open_redis_files(data_dir: &Path) -> io::Result<Vec<(String, File)>> {
    let folder = data_dir.join(REDIS_FILES);
    let listing = || fs::read_to_string(folder.join(REDIS_MANIFEST));
    if !folder.join(REDIS_MANIFEST).try_exists()? {
        return Ok(Vec::new());
    }
    loop {
        let before = listing()?;
        // A line is `file NAME seq NUMBER type LETTER`, and `h` marks one that is no longer used.
        let used = before.lines().filter(|line| !line.ends_with(" type h"));
        let names = used.filter_map(|line| line.strip_prefix("file ")?.split(' ').next());
        let open = |name| Ok((format!("{REDIS_FILES}/{name}"), File::open(folder.join(name))?));
        let files = names.chain([REDIS_MANIFEST]).map(open).collect();
        if listing()? == before {
            return files;
        }
    }
}

/// Nothing in the folder changes until the whole archive has been read and opened. Also returns
/// where the folder's earlier contents went, if it had any.
pub fn restore(
    archive: &Path,
    folder: &Path,
    force: bool,
    progress: impl Fn(&str),
) -> Result<(Manifest, Option<PathBuf>), BackupError> {
    let mut zip = ZipArchive::new(File::open(archive)?).map_err(damaged)?;
    let manifest = read_manifest(&mut zip)?;
    let data_dir = DataDir::open(folder)?;
    if !data_dir.present(&STATE).is_empty() && !force {
        return Err(BackupError::Occupied(folder.to_owned()));
    }
    let staging = data_dir.scratch();
    for name in &manifest.files {
        progress(name);
        unpack(&mut zip, name, &staging)?;
    }
    drop(SqliteStore::open(&staging.join(ENTITIES_FILE))?);
    drop(RecordReader::open(&staging.join(RECORDS_FILE))?);
    let aside = data_dir.set_aside("before-restore", &STATE)?;
    give_to_owner(&staging, folder)?;
    for entry in fs::read_dir(&staging)?.collect::<io::Result<Vec<_>>>()? {
        fs::rename(entry.path(), data_dir.file(&entry.file_name().to_string_lossy()))?;
    }
    File::open(folder)?.sync_all()?;
    Ok((manifest, aside))
}

fn damaged(cause: impl ToString) -> BackupError {
    BackupError::Damaged(cause.to_string())
}

fn read_manifest(zip: &mut ZipArchive<File>) -> Result<Manifest, BackupError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let entry = zip.by_name(MANIFEST).map_err(|_| damaged(format!("it has no {MANIFEST}")))?;
    let text = io::read_to_string(entry.take(MAX_MANIFEST_BYTES)).map_err(damaged)?;
    let Versioned { version } = serde_json::from_str(&text).map_err(damaged)?;
    if version > FORMAT {
        return Err(BackupError::TooNew(version));
    }
    let manifest: Manifest = serde_json::from_str(&text).map_err(damaged)?;
    let is_known = |name: &&String| {
        let of_redis = name.strip_prefix(REDIS_FILES).and_then(|rest| rest.strip_prefix('/'));
        [ENTITIES_FILE, RECORDS_FILE].contains(&name.as_str())
            || of_redis.is_some_and(|file| file.starts_with("appendonly.") && !file.contains('/'))
    };
    match manifest.files.iter().find(|name| !is_known(name)) {
        Some(stray) => Err(damaged(format!("it names {stray:?}, which is no part of a node"))),
        None if manifest.files.iter().any(|name| name == ENTITIES_FILE) => Ok(manifest),
        None => Err(damaged(format!("it has no {ENTITIES_FILE}"))),
    }
}

fn unpack(zip: &mut ZipArchive<File>, name: &str, staging: &Path) -> Result<(), BackupError> {
    let mut entry = zip.by_name(name).map_err(|error| damaged(format!("{name}: {error}")))?;
    let path = staging.join(name);
    fs::create_dir_all(path.parent().unwrap_or(staging))?;
    let mut copy = AtomicFile::create(&path, 0o600)?;
    io::copy(&mut entry, &mut copy.file).map_err(|error| match error.raw_os_error() {
        Some(_) => error.into(),
        None => damaged(format!("{name}: {error}")),
    })?;
    Ok(copy.commit(&[])?)
}

/// Root may be restoring for a server that runs as another user.
fn give_to_owner(staging: &Path, data_dir: &Path) -> io::Result<()> {
    let owner = data_dir.metadata()?;
    let entries = walkdir::WalkDir::new(staging).into_iter();
    for entry in entries.filter(|_| nix::unistd::geteuid().is_root()) {
        lchown(entry?.path(), Some(owner.uid()), Some(owner.gid()))?;
    }
    Ok(())
}
