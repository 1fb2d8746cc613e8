//! What is known of a job, kept as JSON in extended attributes of its cgroup.
//!
//! The attributes go when the group does, so they cannot be stale, and they need no daemon. Only
//! a process with CAP_SYS_ADMIN can read or write them.

use std::io;
use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, setxattr};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cgroup::{CgroupError, refused};

pub(super) const NAME: &str = "trusted.manx.name";
/// The job's own groups, one in each tree.
pub(super) const GROUPS: &str = "trusted.manx.groups";
pub(super) const ADOPTED: &str = "trusted.manx.adopted";
const PAUSED: &str = "trusted.manx.paused";
const LOSSES: &str = "trusted.manx.losses";

/// The kernel's limit on one value.
const MAX_BYTES: usize = 64 * 1024;

/// What the guard has cost a job so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Losses {
    pub slowed_seconds: f64,
    pub frozen_seconds: f64,
    /// Completes the sentence "It was killed because …".
    pub killed_because: Option<String>,
}

/// Replaces the totals that the job reports when it ends. `cpu_group` is the job's top-level group
/// or one that it has adopted. Record a kill before making it: the job's keeper then kills the
/// rest.
pub fn record_losses(cpu_group: &Path, losses: &Losses) -> io::Result<()> {
    set(cpu_group, LOSSES, losses)
}

pub(super) fn losses(group: &Path) -> Losses {
    get(group, LOSSES).unwrap_or_default()
}

/// Whether the user has paused this group: a job's v2 group, or a v2 group that it has adopted.
pub fn is_paused(group: &Path) -> bool {
    get(group, PAUSED).unwrap_or(false)
}

pub(super) fn set_paused(group: &Path, is_paused: bool) -> Result<(), CgroupError> {
    set(group, PAUSED, &is_paused).map_err(refused("set an attribute of", group))
}

pub fn get<T: DeserializeOwned>(group: &Path, attribute: &str) -> Option<T> {
    // The kernel allocates as much as it is offered, and nearly every value is short.
    [1024, MAX_BYTES].into_iter().find_map(|size| {
        let mut value = vec![0; size];
        match getxattr(group, attribute, &mut value[..]) {
            Ok(length) => Some(serde_json::from_slice(&value[..length]).ok()),
            Err(rustix::io::Errno::RANGE) => None,
            Err(_) => Some(None),
        }
    })?
}

pub fn set(group: &Path, attribute: &str, value: &impl Serialize) -> io::Result<()> {
    Ok(setxattr(group, attribute, &serde_json::to_vec(value)?, XattrFlags::empty())?)
}
