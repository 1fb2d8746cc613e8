//! Whether a data folder is a member's, and making it a single node's again.

use std::fs;
use std::path::{Path, PathBuf};

use faas_config::data_dir::{CLUSTER_FILE, DataDir, DataDirError, ENTITIES_FILE, REDIS_FOLDER};
use faas_store::cluster_copy::{count, is_member, was_last_in_cluster};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use rusqlite::Connection;

const WITHOUT_CODE: &str = "SELECT count(*) FROM entities
                            WHERE code IS NOT NULL AND code NOT IN (SELECT digest FROM code)";

#[derive(Debug, thiserror::Error)]
pub enum LeaveError {
    #[error("it is not the data folder of a cluster's member; name one with --data-dir")]
    NoMember,
    #[error(
        "the folder's own actions and keys were written later than its copy of the cluster's; \
         choose with `--keep own` or `--keep cluster`"
    )]
    UsedAlone,
    #[error("it has no actions or keys of its own to keep")]
    NothingOwn,
    #[error(
        "it lacks the code of {0} actions; run it in the cluster until it has copied that, or \
         use another member's folder"
    )]
    MissingCode(u64),
    #[error("cannot read {CLUSTER_FILE}: {0}")]
    Database(#[from] rusqlite::Error),
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// Which namespaces and entities a folder goes on with.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Keep {
    Cluster,
    /// Those that it had as a single node.
    Own,
}

/// Makes the copy the newest database, even if the cluster has changed nothing. It is not opened,
/// since closing it would drop SQLite's locks.
pub(super) fn note_joining(data_dir: &DataDir) -> nix::Result<()> {
    let (copy, now) = (data_dir.file(CLUSTER_FILE), TimeSpec::UTIME_NOW);
    utimensat(AT_FDCWD, &copy, &now, &now, UtimensatFlags::FollowSymlink)
}

/// Deletes nothing, and can be run again if it is interrupted. Returns the folder that holds the
/// files that were not kept, if there were any.
pub fn leave(folder: &Path, keep: Option<Keep>) -> Result<Option<PathBuf>, LeaveError> {
    if !is_member(folder) {
        return Err(LeaveError::NoMember);
    }
    let data_dir = DataDir::open(folder)?;
    let set_aside = |names: &[&str]| data_dir.set_aside("before-leaving", names);
    match keep {
        None if !was_last_in_cluster(folder) => Err(LeaveError::UsedAlone),
        Some(Keep::Own) if !data_dir.file(ENTITIES_FILE).exists() => Err(LeaveError::NothingOwn),
        Some(Keep::Own) => Ok(set_aside(&[CLUSTER_FILE])?),
        None | Some(Keep::Cluster) => {
            if let missing @ 1.. = count(folder, WITHOUT_CODE)? {
                return Err(LeaveError::MissingCode(missing));
            }
            // This folds the write-ahead log into the one file, which a rename then moves whole.
            let copy = data_dir.file(CLUSTER_FILE);
            Connection::open(&copy)?.pragma_update(None, "journal_mode", "DELETE")?;
            // The private Redis has functions' data as it was before the node joined.
            let aside = set_aside(&[REDIS_FOLDER, ENTITIES_FILE])?;
            fs::rename(copy, data_dir.file(ENTITIES_FILE))?;
            fs::File::open(folder)?.sync_all()?;
            Ok(aside)
        }
    }
}
