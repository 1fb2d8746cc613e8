//! Finds cores for VMs' emulator threads: every thread but the vCPUs, so I/O and vhost threads too.
//!
//! Cores that they are pinned to belong to their VM. Those that are not pinned share a pool with the
//! other VMs of their NUMA node, since a core for each VM would mostly be idle.

use std::collections::BTreeMap;

use manx_types::CoreSet;

use super::picking::Preferences;
use super::{Allocator, Demand, PrimaryRequest};

/// If cores are free, a pool has one for this many vCPUs, ready for a burst of I/O.
const VCPUS_PER_CORE: usize = 8;
/// A pool needs this many cores for each that its threads keep busy, so a full one asks for more.
const HEADROOM: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default)]
pub struct EmulatorRequest {
    pub pinned: CoreSet,
    /// Where the threads that are not pinned may run. It is empty if they want no pool.
    pub allowed: CoreSet,
    /// How many cores those threads keep busy.
    pub busy_cores: f64,
    pub previous: CoreSet,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EmulatorCores {
    pub pinned: CoreSet,
    pub pooled: CoreSet,
    /// Whether the pool is enough, so that the threads need not use the vCPUs' cores too.
    pub has_room: bool,
}

impl EmulatorCores {
    pub fn all(&self) -> CoreSet {
        self.pinned | self.pooled
    }
}

#[derive(Default)]
struct Pool {
    /// Each VM's index, and the cores that its threads can use.
    members: Vec<(usize, CoreSet)>,
    vcpu_cores: CoreSet,
    busy_cores: f64,
    previous: CoreSet,
    cores: CoreSet,
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a small count")]
fn needed_for(busy_cores: f64) -> usize {
    ((busy_cores * HEADROOM).ceil() as usize).max(1)
}

impl Allocator<'_> {
    pub(super) fn give_emulator_pins(&mut self) {
        let usable = self.topology.online - self.requests.housekeeping;
        for (&index, emulator) in &self.requests.emulators {
            let pinned = emulator.pinned & usable;
            self.result.free -= pinned;
            self.result.emulators.insert(index, EmulatorCores { pinned, ..Default::default() });
            // vCPUs that are allowed too few other cores share these.
            let PrimaryRequest { demand, constraints, .. } = self.requests.primaries[index];
            let Demand::Count(count) = demand else { continue };
            let (suitable, has) = (constraints.suitable() & usable, self.result.primaries[index]);
            let missing = count.saturating_sub(((suitable - pinned) | has).len());
            self.give(index, ((suitable & pinned) - has).iter().take(missing).collect());
        }
    }

    pub(super) fn give_emulator_pools(&mut self) {
        let mut pools = self.pools();
        let mut spare = self.spare_cores();
        // Every node has what it needs from its own cores before any takes another's, or a reserve.
        for (is_local, is_reserve) in [(true, false), (false, false), (true, true)] {
            for (node, pool) in &mut pools {
                let local = self.topology.nodes.get(node).copied().filter(|_| is_local);
                let within = local.unwrap_or(self.topology.online);
                let reserve = pool.vcpu_cores.len().div_ceil(VCPUS_PER_CORE);
                let size = if is_reserve { reserve } else { needed_for(pool.busy_cores) };
                for member in 0..pool.members.len() {
                    let reach = pool.members[member].1;
                    if !pool.cores.intersects(reach) {
                        self.grow(pool, 1, within & reach, &mut spare);
                    }
                }
                let reach: CoreSet = pool.members.iter().map(|member| member.1).collect();
                let missing = size.saturating_sub(pool.cores.len());
                self.grow(pool, missing, within & reach, &mut spare);
            }
        }
        for pool in pools.into_values() {
            for &(index, reach) in &pool.members {
                let cores = self.result.emulators.entry(index).or_default();
                cores.pooled = pool.cores & reach;
                cores.has_room = pool.cores.len() >= needed_for(pool.busy_cores)
                    && cores.pooled.len() >= needed_for(self.requests.emulators[&index].busy_cores);
            }
        }
    }

    /// By the node of each VM's first core.
    fn pools(&self) -> BTreeMap<usize, Pool> {
        let mut pools = BTreeMap::<usize, Pool>::new();
        for (&index, emulator) in &self.requests.emulators {
            let vcpu_cores = self.result.primaries[index];
            let first = vcpu_cores.iter().next().filter(|_| !emulator.allowed.is_empty());
            let Some(first) = first else { continue };
            let local = self.requests.primaries[index].constraints.local;
            let pool = pools.entry(self.topology.node_of(first)).or_default();
            pool.members.push((index, (emulator.allowed & local).or(emulator.allowed)));
            pool.vcpu_cores |= vcpu_cores;
            pool.busy_cores += emulator.busy_cores;
            pool.previous |= emulator.previous;
        }
        pools
    }

    /// How many of the free cores the pools may take between them.
    fn spare_cores(&self) -> usize {
        let (requests, free) = (self.requests, self.result.free.len());
        if requests.primaries.iter().any(|request| request.demand == Demand::Rest) {
            return free / 2;
        }
        // Harvest work that is lent nothing must have somewhere to be.
        let has_home = !(self.result.dedicated | requests.housekeeping).is_empty();
        free.saturating_sub(usize::from(!requests.harvests.is_empty() && !has_home))
    }

    fn grow(&mut self, pool: &mut Pool, count: usize, within: CoreSet, spare: &mut usize) {
        let from = (self.result.free & within) - self.wanted.by_any;
        let count = count.min(*spare).min(from.len());
        if count == 0 {
            return;
        }
        let others = self.topology.online - self.result.free - pool.cores;
        let cores = self.picker.pick(&Preferences {
            count,
            from,
            has: pool.cores | pool.vcpu_cores,
            keep: pool.previous,
            near: pool.vcpu_cores,
            // A busy pool would slow a vCPU on the same physical core.
            avoid: self.topology.whole_cores(others),
            is_harvest: false,
        });
        pool.cores |= cores;
        self.result.free -= cores;
        *spare -= cores.len();
    }
}
