//! What a mounted resctrl can allocate.

use std::io;
use std::path::Path;

use manx_types::caches::CacheLevel;
use manx_types::masks;

use super::Schemata;
use crate::sysfs::{folders_in, name_of, read_number, read_value};

const BANDWIDTH: &str = "MB";
/// AMD's separate limit on CXL memory.
const SLOW_BANDWIDTH: &str = "SMBA";
/// AMD's value for no limit is the next power of two above its highest limit, and at least this.
const LEAST_UNLIMITED_EIGHTHS: u32 = 2048;

#[derive(Clone, Debug)]
pub struct Cache {
    pub level: CacheLevel,
    /// The resources for code and for data, which are the same without CDP.
    pub names: [&'static str; 2],
    pub all_ways: u32,
    pub least_ways: u32,
    pub shared_with_io: u32,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum BandwidthUnit {
    /// Intel's.
    Percent,
    /// Intel's, when resctrl is mounted with mba_MBps.
    Mbps,
    /// AMD's.
    EighthsOfGbps,
}

/// A limit on memory bandwidth, which has a domain for each L3.
#[derive(Clone, Copy, Debug)]
pub struct Bandwidth {
    pub name: &'static str,
    pub unit: BandwidthUnit,
    pub least: u32,
    pub granularity: u32,
    /// Whether a limit on one thread of a core slows its sibling too.
    pub throttles_siblings: bool,
}

#[derive(Clone, Debug)]
pub struct Resources {
    pub caches: Vec<Cache>,
    pub bandwidths: Vec<Bandwidth>,
    /// The number of classes of service, including the root group's.
    pub classes: usize,
    /// The root group's masks, which leave out the ways that any other group has exclusively.
    pub root: Schemata,
}

impl Cache {
    pub fn has_cdp(&self) -> bool {
        self.names[0] != self.names[1]
    }
}

impl Bandwidth {
    /// No file names the unit. AMD's limits are not delays, and go down to 0. The root group's
    /// limits tell less, since an operator may have lowered them.
    fn read(info: &Path, name: &'static str, root: &Schemata) -> Option<Self> {
        let number = |file| read_number::<u32>(info.join(name).join(file));
        let least = number("min_bandwidth")?;
        let unit = match root.domains(name).map(|(_, limit)| limit).max()? {
            u32::MAX => BandwidthUnit::Mbps,
            _ if number("delay_linear") == Some(0) => BandwidthUnit::EighthsOfGbps,
            ..=100 => BandwidthUnit::Percent,
            _ if least == 0 => BandwidthUnit::EighthsOfGbps,
            _ => BandwidthUnit::Mbps,
        };
        let throttling = read_value(info.join(name).join("thread_throttle_mode"));
        Some(Self {
            name,
            unit,
            least,
            granularity: number("bandwidth_gran").unwrap_or(1),
            throttles_siblings: throttling.is_some_and(|mode| mode == "max"),
        })
    }

    pub fn is_for_slow_memory(&self) -> bool {
        self.name == SLOW_BANDWIDTH
    }

    pub fn is_unlimited(&self, limit: u32) -> bool {
        match self.unit {
            BandwidthUnit::Percent => limit == 100,
            BandwidthUnit::Mbps => limit == u32::MAX,
            BandwidthUnit::EighthsOfGbps => {
                limit >= LEAST_UNLIMITED_EIGHTHS && limit.is_power_of_two()
            }
        }
    }
}

impl Resources {
    /// This needs no lock, unless the root's masks are to be relied on.
    pub fn read(top: &Path) -> io::Result<Self> {
        let (info, root) = (top.join("info"), Schemata::read(top)?);
        let number = |resource: &str, file: &str, radix| {
            u32::from_str_radix(&read_value(info.join(resource).join(file))?, radix).ok()
        };
        let cache = |(level, names): (CacheLevel, [&'static str; 2])| {
            Some(Cache {
                level,
                names,
                all_ways: number(names[0], "cbm_mask", 16)?,
                least_ways: number(names[0], "min_cbm_bits", 10).unwrap_or(1).max(1),
                shared_with_io: number(names[0], "shareable_bits", 16).unwrap_or(0),
            })
        };
        let kinds = [
            (CacheLevel::L2, ["L2"; 2]),
            (CacheLevel::L2, ["L2CODE", "L2DATA"]),
            (CacheLevel::L3, ["L3"; 2]),
            (CacheLevel::L3, ["L3CODE", "L3DATA"]),
        ];
        let limits = [BANDWIDTH, SLOW_BANDWIDTH].into_iter();
        let bandwidths = limits.filter_map(|name| Bandwidth::read(&info, name, &root)).collect();
        let resources = folders_in(&info);
        let classes =
            resources.iter().filter_map(|it| number(name_of(it), "num_closids", 10)).min();
        let caches = kinds.into_iter().filter_map(cache).collect();
        Ok(Self { caches, bandwidths, classes: classes.unwrap_or(0) as usize, root })
    }

    pub fn cache(&self, level: CacheLevel) -> Option<&Cache> {
        self.caches.iter().find(|cache| cache.level == level)
    }

    /// Each domain of a cache, with the longest run that the root has for both code and data.
    /// One with too few ways for a mask is left out.
    pub fn runs(&self, cache: &Cache) -> impl Iterator<Item = (u32, u32)> {
        self.root.domains(cache.names[0]).filter_map(move |(domain, code)| {
            let run = masks::longest_run(code & self.root.get(cache.names[1], domain)?);
            (run.count_ones() >= cache.least_ways).then_some((domain, run))
        })
    }

    /// Whether a group has what the kernel gives a new one, or what the root has.
    pub fn is_untouched(&self, schemata: &Schemata) -> bool {
        schemata.values().all(|(resource, domain, value)| {
            let cache = self.caches.iter().find(|cache| cache.names.contains(&resource));
            let bandwidth = self.bandwidths.iter().find(|it| it.name == resource);
            cache.is_some_and(|cache| value == cache.all_ways)
                || bandwidth.is_some_and(|it| it.is_unlimited(value))
                || self.root.get(resource, domain) == Some(value)
        })
    }
}
