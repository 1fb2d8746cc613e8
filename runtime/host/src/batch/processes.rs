//! A job's processes, which are the keeper's descendants.

use std::path::{Path, PathBuf};

use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use crate::process::{self, Process};
use crate::sysfs::{read_value, write_value};
use crate::thread::{self, Class, Tid};

/// The highest `oom_score_adj`, with which the kernel kills a process before any other.
const JOB_SCORE: &str = "1000";

pub(super) fn descendants() -> impl Iterator<Item = Process> {
    process::tree(Pid::this().as_raw()).skip(1)
}

/// Also true of a process that has ended, and so cannot be traced.
pub(super) fn may_be_descendant(mut pid: Tid) -> bool {
    while let Some(parent) = thread::parent_of(pid) {
        if parent == 0 || parent == Pid::this().as_raw() {
            return parent != 0;
        }
        pid = parent;
    }
    true
}

pub(super) fn pid_namespace(pid: Tid) -> Option<PathBuf> {
    Path::new(&format!("/proc/{pid}/ns/pid")).read_link().ok()
}

pub(super) fn kill(pid: Tid) {
    let _ = signal::kill(Pid::from_raw(pid), Signal::SIGKILL);
}

fn score_file(pid: Tid) -> PathBuf {
    format!("/proc/{pid}/oom_score_adj").into()
}

pub(super) fn has_job_score(pid: Tid) -> bool {
    read_value(score_file(pid)).as_deref() == Some(JOB_SCORE)
}

/// Raising the score needs no privileges.
pub(super) fn set_job_score(pid: Tid) {
    let _ = write_value(&score_file(pid), JOB_SCORE);
}

/// Gives a process the idle class and the job's OOM score again, if it has dropped them.
pub(super) fn demote(process: &Process) {
    if !has_job_score(process.pid) {
        set_job_score(process.pid);
    }
    for &tid in &process.threads {
        let _ = thread::set_class(tid, Class::IDLE);
    }
}
