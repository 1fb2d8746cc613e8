//! Tells manx_tile which cores to follow, and which function each thread belongs to.

use std::io::ErrorKind;
use std::path::Path;

use manx_host::tile_device::{self, Policy, TileDevice, TileThread};
use manx_types::caches::Caches;
use manx_types::{CoreId, CoreSet};
use nix::errno::Errno;

use super::backoff::{Backoff, Feature};

#[derive(Debug, Default)]
pub(super) struct TileModule {
    pub device: Option<TileDevice>,
    policies: Vec<Policy>,
    threads: Vec<TileThread>,
}

fn reason(errno: Errno) -> &'static str {
    match errno {
        Errno::EOPNOTSUPP => "this CPU has no L2 CAT",
        Errno::ENXIO => "a core is offline, or is not in its reserved class",
        Errno::EBUSY => "two cores of one L2 are in the same class",
        Errno::ERANGE => "a reserved class has fewer ways than the root group",
        other => other.desc(),
    }
}

/// `ways` gives the run that an L2's tiles are cut from, by the L2's id.
pub(super) fn policies(
    caches: &Caches,
    [followed, switching]: [CoreSet; 2],
    ways: impl Fn(Option<u32>) -> u32,
) -> Vec<Policy> {
    let policy = |core: CoreId| {
        let (id, sharers) = caches.l2_of(core);
        Some(Policy {
            cpu: core.0.try_into().ok()?,
            leader: (sharers & followed).iter().next()?.0.try_into().ok()?,
            ways: ways(id),
            flags: if switching.contains(core) { tile_device::SWITCH_MASKS } else { 0 },
        })
    };
    followed.iter().filter_map(policy).collect()
}

impl TileModule {
    /// Opens the module once it is loaded, and closes it when it is not wanted.
    pub fn update_device(
        &mut self,
        sysroot: &Path,
        is_wanted: bool,
        as_controller: bool,
    ) -> Option<String> {
        if !is_wanted {
            *self = Self::default();
        } else if self.device.is_none() {
            match TileDevice::open(sysroot, as_controller).and_then(TileDevice::map) {
                Ok(device) => self.device = Some(device),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Some(format!("cannot use the manx_tile module: {error}")),
            }
        }
        None
    }

    pub fn switching_cores(&self) -> CoreSet {
        let switching = self.policies.iter().filter(|policy| policy.flags != 0);
        switching.map(|policy| CoreId(policy.cpu as usize)).collect()
    }

    /// Stops the module switching masks. This must come before its resctrl groups change.
    pub fn stop_switching(&mut self) {
        if let Some(device) = self.device.as_ref().filter(|_| !self.switching_cores().is_empty()) {
            self.policies.iter_mut().for_each(|policy| policy.flags = 0);
            let _ = device.set_policies(&self.policies);
        }
    }

    pub fn inspect(&mut self, online: CoreSet, backoff: &mut Backoff) {
        let Some(device) = &self.device else { return };
        let cores = self.switching_cores() & online;
        if let Some(core) = cores.iter().find(|&core| !device.is_switching(core)) {
            backoff.add(Feature::Switching, &format!("core {core} has left its reserved class"));
            self.stop_switching();
        }
    }

    pub fn instruct(
        &mut self,
        policies: Vec<Policy>,
        (mut threads, listed_ns): (Vec<TileThread>, u64),
        backoff: &mut Backoff,
    ) -> Result<(), String> {
        let Some(device) = &self.device else { return Ok(()) };
        let refused = |errno| format!("the manx_tile module refused its instructions: {errno}");
        threads.truncate(tile_device::MAX_THREADS);
        if threads != self.threads {
            device.set_threads(&threads, listed_ns).map_err(refused)?;
            self.threads = threads;
        }
        // Setting policies empties the module's tables, so it is done only on a change.
        if policies != self.policies {
            let done = device.set_policies(&policies);
            self.policies = policies;
            match done {
                Err(errno) if self.switching_cores().is_empty() => {
                    self.policies.clear();
                    return Err(refused(errno));
                }
                Err(errno) => {
                    let problem = format!("manx_tile cannot switch masks: {}", reason(errno));
                    backoff.add(Feature::Switching, &problem);
                    self.stop_switching();
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }
}
