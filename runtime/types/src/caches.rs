//! The caches that can be partitioned, and what a function holds in one.

use serde::{Deserialize, Serialize};

use crate::{CoreId, CoreSet};

/// The ways to assume where sysfs does not show them.
pub const USUAL_WAYS: u32 = 16;

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum CacheLevel {
    L2,
    L3,
}

impl CacheLevel {
    pub const BOTH: [Self; 2] = [Self::L2, Self::L3];
}

/// The size of one instance of a cache.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct CacheShape {
    pub kib: u32,
    pub ways: u32,
}

/// The L2 and the L3.
pub type CacheGeometry = [CacheShape; 2];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheInstance {
    /// The id that resctrl uses too. Not every kernel shows one.
    pub id: Option<u32>,
    /// Those that are online.
    pub cores: CoreSet,
}

/// Which cores share each L2 and L3, and how large those are. Both arrays are by level.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Caches {
    pub instances: [Vec<CacheInstance>; 2],
    /// The first core's, which on a hybrid CPU is a performance core.
    pub shapes: [Option<CacheShape>; 2],
}

impl Caches {
    /// The cores whose L2 is known.
    pub fn cores(&self) -> CoreSet {
        self.sharers(CacheLevel::L2).collect()
    }

    /// The cores of each instance.
    pub fn sharers(&self, level: CacheLevel) -> impl Iterator<Item = CoreSet> {
        self.instances[level as usize].iter().map(|instance| instance.cores)
    }

    /// The cores of a resctrl domain, which is every instance that has its id.
    pub fn cores_of(&self, level: CacheLevel, id: u32) -> Option<CoreSet> {
        let named = self.instances[level as usize].iter().filter(|it| it.id == Some(id));
        named.map(|instance| instance.cores).reduce(|all, cores| all | cores)
    }

    pub fn shape(&self, level: CacheLevel) -> Option<CacheShape> {
        self.shapes[level as usize]
    }

    pub fn l2_ways(&self) -> u32 {
        self.shape(CacheLevel::L2).map_or(USUAL_WAYS, |shape| shape.ways)
    }

    /// The id of a core's L2, and all its cores.
    pub fn l2_of(&self, core: CoreId) -> (Option<u32>, CoreSet) {
        let found = self.instances[0].iter().find(|instance| instance.cores.contains(core));
        found.map_or((None, CoreSet::of(core)), |instance| (instance.id, instance.cores))
    }
}

/// One function's entry in the table of an L2. The ways are bit masks.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct TileState {
    pub function: u64,
    /// The ways that it last ran in.
    pub tile: u32,
    /// Those of them that no other function has run in since.
    pub held: u32,
}
