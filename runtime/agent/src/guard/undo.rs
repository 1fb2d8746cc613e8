//! What the journal keeps of the guard's changes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use manx_host::cgroup::processes_below;
use manx_host::sysfs::read_value;
use manx_host::thread::Tid;
use serde::{Deserialize, Serialize};

use super::overrides::{self, Overrides};
use crate::harvest::change::Change;
use crate::harvest::record::IdleCgroup;
use crate::journal::Restored;

/// With this score, the kernel kills a process before any that has the usual score.
pub(super) const KILL_FIRST: i32 = 1000;
/// Processes may fork while they are moved, so a group is emptied this many times at most.
const PASSES: usize = 5;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Undo {
    /// A controller that was enabled for a cgroup v2 group's children.
    Controller { parent: PathBuf, name: String },
    /// A group that was made, and where its processes came from.
    Group(IdleCgroup),
    /// A group whose attributes may hold original settings.
    Overrides(PathBuf),
    /// The OOM scores of a group's processes. Those that are not listed had the usual one.
    OomScores { group: PathBuf, usual: i32, others: BTreeMap<Tid, i32> },
}

pub(super) fn oom_score(pid: Tid) -> Option<i32> {
    read_value(format!("/proc/{pid}/oom_score_adj"))?.parse().ok()
}

pub(super) fn set_oom_score(pid: Tid, score: i32) -> Change {
    Change::Write { path: format!("/proc/{pid}/oom_score_adj").into(), value: score.to_string() }
}

impl Undo {
    fn changes(&self) -> Vec<Change> {
        match self {
            Self::Controller { parent, name } => {
                let path = parent.join("cgroup.subtree_control");
                vec![Change::Write { path, value: format!("-{name}") }]
            }
            Self::Group(made) => made.undo(),
            Self::Overrides(_) => Vec::new(),
            Self::OomScores { group, usual, others } => {
                let raised =
                    processes_below(group).filter(|&pid| oom_score(pid) == Some(KILL_FIRST));
                let originals = raised.map(|pid| (pid, *others.get(&pid).unwrap_or(usual)));
                let changed = originals.filter(|&(_, score)| score != KILL_FIRST);
                changed.map(|(pid, score)| set_oom_score(pid, score)).collect()
            }
        }
    }

    fn run(&self, done: &mut Vec<String>) -> Result<(), String> {
        if let Self::Overrides(group) = self {
            return restore_overrides(group, done);
        }
        let mut outcome = Ok(());
        for _ in 0..PASSES {
            outcome = self.changes().iter().try_for_each(|change| match change.apply() {
                // Somebody else has enabled the controller further down, and needs it.
                Err(error)
                    if matches!(self, Self::Controller { .. })
                        && error.raw_os_error() == Some(libc::EBUSY) =>
                {
                    Ok(())
                }
                Err(error) => Err(format!("cannot {change}: {error}")),
                Ok(()) => {
                    done.push(change.to_string());
                    Ok(())
                }
            });
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

fn restore_overrides(group: &Path, done: &mut Vec<String>) -> Result<(), String> {
    for attribute in [overrides::BRAKES, overrides::MEMORY] {
        let writes = Overrides::load(group, attribute).restore_all();
        let writes =
            writes.map_err(|error| format!("cannot restore {}: {error}", group.display()))?;
        done.extend(writes.iter().map(ToString::to_string));
    }
    Ok(())
}

/// Undoes the last first, and returns those that failed.
pub(crate) fn all(mut undos: Vec<Undo>, restored: &mut Restored) -> Vec<Undo> {
    undos.reverse();
    undos.retain(|undo| {
        let failure = undo.run(&mut restored.changes).err();
        restored.failures.extend(failure.clone());
        failure.is_some()
    });
    undos.reverse();
    undos
}
