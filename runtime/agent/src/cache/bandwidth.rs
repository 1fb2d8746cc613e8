//! Turns Harvest work's share of the memory bandwidth into limits in resctrl's units.

use manx_host::resctrl::{Bandwidth, BandwidthUnit, Resources, Schemata};
use manx_policy::tiles::region;
use manx_protocol::config;
use manx_types::Topology;
use manx_types::caches::CacheLevel;

/// AMD's limits are absolute, and nothing shows what the memory can deliver. So a percentage is
/// taken of these. The first is eight channels of DDR4-3200, as on the first EPYC that had limits.
const SOCKET_MBPS: u32 = 200_000;
/// What the link from one L3 to the memory controllers carries: 32 bytes a cycle at 1.6 GHz.
const L3_LINK_MBPS: u32 = 50_000;
/// What sixteen lanes of CXL carry to a socket's slow memory.
const SLOW_SOCKET_MBPS: u32 = 50_000;
const MBPS_PER_EIGHTH: u32 = 125;

#[derive(Clone, Copy)]
pub(super) struct BandwidthLimits<'a> {
    pub config: &'a config::Cache,
    pub resources: &'a Resources,
    pub topology: &'a Topology,
}

impl BandwidthLimits<'_> {
    /// One L3's part of its socket's bandwidth.
    fn estimated_mbps(self, bandwidth: &Bandwidth, domain: u32) -> u32 {
        let (topology, domains) = (self.topology, self.resources.root.domains(bandwidth.name));
        let socket_of = |domain| {
            let cores = topology.caches.cores_of(CacheLevel::L3, domain)?;
            topology.sockets.iter().copied().find(|socket| socket.intersects(cores))
        };
        // L3s whose socket is unknown count as one socket's, which errs towards a tighter limit.
        let own_socket = socket_of(domain);
        let l3s = domains.filter(|&(other, _)| socket_of(other) == own_socket).count();
        let of_socket = if bandwidth.is_for_slow_memory() { SLOW_SOCKET_MBPS } else { SOCKET_MBPS };
        (of_socket / u32::try_from(l3s.max(1)).unwrap_or(u32::MAX)).min(L3_LINK_MBPS)
    }

    /// The limit before the guard halves it. `None` leaves Harvest work with `root`, the root group's.
    fn share(self, bandwidth: &Bandwidth, domain: u32, root: u32) -> Option<u32> {
        let percent = u64::from(self.config.harvest_bandwidth_percent.0);
        let part_of = |whole: u32| u32::try_from(u64::from(whole) * percent / 100).ok();
        match (bandwidth.unit, self.config.harvest_bandwidth_mbps) {
            (BandwidthUnit::Percent, _) => part_of(root),
            (BandwidthUnit::Mbps, Some(mbps)) => Some(mbps.get()),
            (BandwidthUnit::Mbps, None) => part_of(root).filter(|_| !bandwidth.is_unlimited(root)),
            (BandwidthUnit::EighthsOfGbps, Some(mbps)) => Some(mbps.get() / MBPS_PER_EIGHTH),
            (BandwidthUnit::EighthsOfGbps, None) => {
                part_of(root.min(self.estimated_mbps(bandwidth, domain) / MBPS_PER_EIGHTH))
            }
        }
    }

    /// `step_in` says how often the guard has halved the region in an L3.
    pub fn set(self, schemata: &mut Schemata, step_in: impl Fn(u32) -> u32) {
        for bandwidth in &self.resources.bandwidths {
            for (domain, root) in self.resources.root.domains(bandwidth.name) {
                let step = step_in(domain);
                // All of an estimate would still be a limit.
                if step == 0 && self.is_whole() {
                    continue;
                }
                if let Some(share) = self.share(bandwidth, domain, root) {
                    let Bandwidth { least, granularity, .. } = *bandwidth;
                    let limit = region::bandwidth(share.min(root), step, least, granularity);
                    schemata.set(bandwidth.name, domain, limit.min(root));
                }
            }
        }
    }

    fn is_whole(self) -> bool {
        self.config.harvest_bandwidth_percent.0 == 100
            && self.config.harvest_bandwidth_mbps.is_none()
    }

    /// What the operator should know of the limits.
    pub fn notes(self) -> Vec<String> {
        let Some(bandwidth) = self.resources.bandwidths.first().filter(|_| !self.is_whole()) else {
            return Vec::new();
        };
        let mut domains = self.resources.root.domains(bandwidth.name);
        let of_unit = match (bandwidth.unit, self.config.harvest_bandwidth_mbps) {
            (BandwidthUnit::Mbps, None) if domains.any(|(_, it)| bandwidth.is_unlimited(it)) => {
                return vec![
                "Harvest work has no bandwidth limit, because resctrl is mounted with mba_MBps; \
                 set `harvest_bandwidth_mbps`"
                    .into(),
            ];
            }
            (BandwidthUnit::EighthsOfGbps, None) => domains.next().map(|(domain, _)| {
                format!(
                    "Harvest work's bandwidth limit assumes that each L3 can draw {} MB/s; \
                 `harvest_bandwidth_mbps` sets it exactly",
                    self.estimated_mbps(bandwidth, domain)
                )
            }),
            (BandwidthUnit::Percent, Some(_)) => Some(
                "`harvest_bandwidth_mbps` has no effect unless resctrl is mounted with mba_MBps"
                    .into(),
            ),
            _ => None,
        };
        let slows_siblings =
            bandwidth.throttles_siblings && self.config.harvest_bandwidth_percent.0 < 100;
        let of_siblings = slows_siblings.then(|| {
            "this CPU applies Harvest work's bandwidth limit to its SMT sibling too; \
         unless `exclusive_siblings` is in force, set `harvest_bandwidth_percent = 100`"
                .into()
        });
        of_unit.into_iter().chain(of_siblings).collect()
    }
}
