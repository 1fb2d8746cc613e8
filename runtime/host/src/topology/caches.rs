//! Reads which cores share each L2 and L3, and how large those are.

use std::path::{Path, PathBuf};

use manx_types::caches::{CacheInstance, CacheLevel, CacheShape, Caches, USUAL_WAYS};
use manx_types::{CoreId, CoreSet};

use super::folder_of;
use super::groups::{Membership, group};
use crate::sysfs::{folders_in, read_cores, read_number, read_value};

/// The folder of a core's cache for data. Its number need not be its level.
fn index_of(sysroot: &Path, core: CoreId, level: CacheLevel) -> Option<PathBuf> {
    let is_wanted = |index: &PathBuf| {
        read_number(index.join("level")) == Some(level as usize + 2)
            && read_value(index.join("type")).is_none_or(|kind| kind != "Instruction")
    };
    folders_in(&folder_of(sysroot, core).join("cache")).into_iter().rfind(is_wanted)
}

fn shape(index: &Path) -> Option<CacheShape> {
    let size = read_value(index.join("size"))?;
    let kib = size.trim_end_matches('K').parse().ok().filter(|&kib| kib > 0)?;
    // A fully associative cache has 0 ways, and a mask has at most 32.
    let ways = read_number(index.join("ways_of_associativity")).filter(|it| (1..=32).contains(it));
    Some(CacheShape { kib, ways: ways.unwrap_or(USUAL_WAYS) })
}

pub(super) fn read(sysroot: &Path, online: CoreSet) -> Caches {
    let mut caches = Caches::default();
    for level in CacheLevel::BOTH {
        let first_shape = &mut caches.shapes[level as usize];
        let membership = |core| {
            let Some(index) = index_of(sysroot, core, level) else { return Membership::default() };
            *first_shape = first_shape.or_else(|| shape(&index));
            Membership {
                listed: read_cores(index.join("shared_cpu_list")),
                id: read_number(index.join("id")),
            }
        };
        let groups = group(online, membership).into_iter();
        caches.instances[level as usize] =
            groups.map(|it| CacheInstance { id: it.id, cores: it.cores }).collect();
    }
    caches
}
