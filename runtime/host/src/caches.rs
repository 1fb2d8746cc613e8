//! Which cores share each L2 and L3, and how large those are.

use std::collections::BTreeMap;
use std::path::Path;

use manx_types::caches::{CacheLevel, CacheShape};
use manx_types::{CoreId, CoreSet};

use crate::sysfs::{folders_in, read_value};
use crate::topology;

/// The ways to assume where sysfs does not show them.
const USUAL_WAYS: u32 = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Caches {
    /// For each level, the online cores of each instance, by the id that resctrl uses too.
    instances: [BTreeMap<u32, CoreSet>; 2],
    /// For each level, the size of the first core's cache.
    shapes: [Option<CacheShape>; 2],
}

impl Caches {
    /// Whatever sysfs does not show is left out.
    pub fn read(sysroot: &Path) -> Self {
        let (mut caches, online) = (Self::default(), topology::read_online(sysroot));
        for core in online.unwrap_or_default().iter() {
            let folder = sysroot.join(format!("sys/devices/system/cpu/cpu{core}/cache"));
            for index in folders_in(&folder) {
                let number =
                    |file| read_value(index.join(file))?.trim_end_matches('K').parse::<u32>().ok();
                let (Some(level @ 2..=3), Some(id)) = (number("level"), number("id")) else {
                    continue;
                };
                let level = level as usize - 2;
                *caches.instances[level].entry(id).or_default() |= CoreSet::of(core);
                let shape = || {
                    let ways = number("ways_of_associativity").filter(|it| (1..=32).contains(it));
                    Some(CacheShape { kib: number("size")?, ways: ways.unwrap_or(USUAL_WAYS) })
                };
                caches.shapes[level] = caches.shapes[level].or_else(shape);
            }
        }
        caches
    }

    /// The cores whose L2 is known.
    pub fn cores(&self) -> CoreSet {
        self.instances[0].values().copied().collect()
    }

    pub fn cores_of(&self, level: CacheLevel, id: u32) -> Option<CoreSet> {
        self.instances[level as usize].get(&id).copied()
    }

    pub fn shape(&self, level: CacheLevel) -> Option<CacheShape> {
        self.shapes[level as usize]
    }

    pub fn l2_ways(&self) -> u32 {
        self.shape(CacheLevel::L2).map_or(USUAL_WAYS, |shape| shape.ways)
    }

    /// The id of a core's L2, and all its cores.
    pub fn l2_of(&self, core: CoreId) -> (Option<u32>, CoreSet) {
        let found = self.instances[0].iter().find(|(_, cores)| cores.contains(core));
        found.map_or((None, CoreSet::of(core)), |(&id, &cores)| (Some(id), cores))
    }
}
