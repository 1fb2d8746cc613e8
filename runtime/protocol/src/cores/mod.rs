//! The one source of cores. Whatever runs work asks an allocator, and asks again as it goes.

use std::{fmt, io};
use std::sync::{Arc, Weak};

use manx_host::thread;
use manx_host::tile_device::TileDevice;
use manx_policy::pacing::frequencies::{FrequencySetting, FrequencyTable};
use manx_types::CoreSet;
use nix::unistd::Pid;

use crate::messages::cache::{FunctionReport, Tiling};



const SHORTEST_SLICE_NS: u64 = 100_000;

/// A logical CPU, numbered as the kernel does.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct CoreId(pub usize);

impl fmt::Display for CoreId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CoreError {
    #[error("cannot read which cores this process may use: {0}")]
    Read(nix::Error),
    #[error("cannot confine process {pid} to cores {cores:?}: {source}")]
    Confine { pid: Pid, cores: Vec<CoreId>, source: nix::Error },
}

/// What a tenant asks of the allocator.
#[derive(Clone, Copy, Debug, Default)]
pub struct CoreRequest {
    /// `None` asks for every core that can be had.
    pub at_most: Option<usize>,
}

impl CoreRequest {
    pub(crate) fn take_from(self, cores: CoreSet) -> Vec<CoreId> {
        cores.iter().take(self.at_most.unwrap_or(usize::MAX).max(1)).collect()
    }
}

#[derive(Clone, Debug, Default)]
pub struct TileInfo {
    pub tiling: Tiling,
    /// It is weak so that the module can be unloaded once the agent has let it go.
    pub module: Weak<TileDevice>,
}

/// What a tenant knows of its cores' power.
#[derive(Clone, Debug, Default)]
pub struct PowerInfo {
    /// A new allocation is a new offer, under which nothing has been set yet.
    pub gears: Option<Arc<FrequencyTable>>,
    /// An estimate of what a busy thread adds at the top frequency.
    pub busy_watts: Option<f64>,
    /// The agent takes requests for boosts.
    pub has_boost: bool,
    /// Its cores may be running above the top of its gears.
    pub is_boosted: bool,
}

pub trait CoreAllocator: Send + Sync {
    /// The cores that the tenant may use from now on: at least one, in ascending order.
    ///
    /// A grant replaces the previous one, so a tenant repeats its request to learn of changes.
    /// It must answer at once, because dispatchers call it between invocations.
    fn grant(&self, request: CoreRequest) -> Result<Vec<CoreId>, CoreError>;

    /// Takes the tenant's functions, if anyone wants them, and returns their tiles as last heard.
    /// This too must answer at once.
    fn tile(&self, _functions: &dyn Fn() -> Vec<FunctionReport>) -> TileInfo {
        TileInfo::default()
    }

    /// As last heard.
    fn supply(&self) -> PowerInfo {
        PowerInfo::default()
    }

    /// Asks for frequencies, without waiting. Cores that are left out go back to their governors.
    fn pace(&self, _settings: Vec<FrequencySetting>) {}
}

/// Grants the cores in this process's affinity mask, and so follows `taskset` and cpusets.
#[derive(Debug, Default)]
pub struct AffinityAllocator;

impl CoreAllocator for AffinityAllocator {
    fn grant(&self, request: CoreRequest) -> Result<Vec<CoreId>, CoreError> {
        let allowed = thread::affinity(Pid::this().as_raw());
        Ok(request.take_from(allowed.map_err(|error| CoreError::Read(errno_of(&error)))?))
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
pub fn set_patient(pid: Pid, is_patient: bool) {
    let policy = if is_patient { libc::SCHED_BATCH } else { libc::SCHED_OTHER };
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the pointer is to a live sched_param.
    unsafe {
        if matches!(libc::sched_getscheduler(pid.as_raw()), libc::SCHED_OTHER | libc::SCHED_BATCH) {
            libc::sched_setscheduler(pid.as_raw(), policy, &parameters);
        }
    }
}

/// A hint, so a refusal is not an error.
fn set_slice(slice_ns: u64) {
    // SAFETY: sched_attr is plain integers, and both calls get a live one with its true size.
    unsafe {
        let mut settings: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&settings);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut settings, size, 0) == 0 {
            settings.sched_runtime = slice_ns;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const settings, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_is_capped_by_the_request_and_never_empty() {
        let grant = |at_most| AffinityAllocator.grant(CoreRequest { at_most }).unwrap();
        let all = grant(None);
        assert_eq!(grant(Some(1)), all[..1]);
        assert_eq!(grant(Some(0)), all[..1]);
        assert_eq!(grant(Some(all.len() + 1)), all);
    }
}
