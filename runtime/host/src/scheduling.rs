//! Sets where and how the kernel schedules this program's own threads and children.

use std::io;

use manx_types::{CoreId, CoreSet};
use nix::unistd::Pid;

use crate::{process, thread};

const SHORTEST_SLICE_NS: u64 = 100_000;

#[derive(Debug, thiserror::Error)]
pub enum CoreError {
    #[error("cannot read which cores this process may use: {0}")]
    Read(nix::Error),
    #[error("cannot confine process {pid} to cores {cores:?}: {source}")]
    Confine { pid: Pid, cores: Vec<CoreId>, source: nix::Error },
}

/// The cores in this process's affinity mask.
pub fn allowed_cores() -> Result<CoreSet, CoreError> {
    thread::affinity(Pid::this().as_raw()).map_err(|error| CoreError::Read(errno_of(&error)))
}

/// Confines every thread of this process. That is only an optimization, so errors are ignored.
pub fn confine_own_process(cores: CoreSet) {
    for tid in process::threads_of(Pid::this().as_raw()) {
        let _ = thread::set_affinity(tid, cores);
    }
}

/// As [`confine_own_process`], and also the descendants that have inherited its present mask.
pub fn confine_own_family(cores: CoreSet) {
    let Ok(before) = allowed_cores() else { return };
    confine_own_process(cores);
    for tid in process::tree(Pid::this().as_raw()).skip(1).flat_map(|child| child.threads) {
        if thread::affinity(tid).is_ok_and(|mask| mask == before) {
            let _ = thread::set_affinity(tid, cores);
        }
    }
}

/// Confines a thread, and what it starts from then on, to `cores`.
pub fn confine(pid: Pid, cores: &[CoreId]) -> Result<(), CoreError> {
    thread::set_affinity(pid.as_raw(), cores.iter().copied().collect()).map_err(|error| {
        CoreError::Confine { pid, cores: cores.to_vec(), source: errno_of(&error) }
    })
}

fn errno_of(error: &io::Error) -> nix::Error {
    nix::Error::from_raw(error.raw_os_error().unwrap_or(0))
}

/// Lets the calling thread, and threads that it starts, take a core from a running task as soon as
/// they wake, with no larger share of it. This needs no privilege. Kernels before 6.12 ignore it.
pub fn prefer_short_slices() {
    set_slice(SHORTEST_SLICE_NS);
}

/// Undoes [`prefer_short_slices`]. It makes only system calls, so it can run between fork and exec.
pub fn restore_slices() {
    set_slice(0);
}

/// Sets whether a thread, when it wakes, waits for the running task's slice to end. Its share of
/// the core stays the same. A thread in a real-time or idle class is left alone.
pub fn set_sched_batch(pid: Pid, is_batch: bool) {
    let policy = if is_batch { libc::SCHED_BATCH } else { libc::SCHED_OTHER };
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the pointer is to a live sched_param.
    unsafe {
        if matches!(libc::sched_getscheduler(pid.as_raw()), libc::SCHED_OTHER | libc::SCHED_BATCH) {
            libc::sched_setscheduler(pid.as_raw(), policy, &parameters);
        }
    }
}

/// Sets the calling thread's time slice. It is only a hint, so errors are ignored.
fn set_slice(slice_ns: u64) {
    if let Ok(mut settings) = thread::settings(0) {
        settings.sched_runtime = slice_ns;
        // SAFETY: the settings are live, and the kernel has filled in their size.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const settings, 0) };
    }
}
