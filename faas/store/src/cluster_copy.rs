//! Reads a member's local copy of its cluster's entities, without joining the cluster.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use faas_config::data_dir::{CLUSTER_FILE, ENTITIES_FILE};
use rusqlite::{Connection, OpenFlags};

/// Runs a counting query read-only, since the time of the last write shows which database is newer.
pub fn count(folder: &Path, query: &str) -> rusqlite::Result<u64> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY;
    Connection::open_with_flags(folder.join(CLUSTER_FILE), flags)?
        .query_row(query, [], |row| row.get(0))
}

/// A node that failed to join has an empty copy. One that cannot be read may have been a member's.
pub fn is_member(folder: &Path) -> bool {
    last_written(folder, CLUSTER_FILE).is_some()
        && count(folder, "SELECT count(*) FROM entities") != Ok(0)
}

fn last_written(folder: &Path, database: &str) -> Option<SystemTime> {
    let files = [database.to_owned(), format!("{database}-wal")];
    let files = files.into_iter().flat_map(|name| fs::metadata(folder.join(name)));
    files.filter(|file| file.len() > 0).flat_map(|file| file.modified()).max()
}

/// Whether the copy of the cluster's entities is the newest that the folder has.
pub fn was_last_in_cluster(folder: &Path) -> bool {
    is_member(folder) && last_written(folder, CLUSTER_FILE) >= last_written(folder, ENTITIES_FILE)
}
