//! Sorts cores into the groups of one level, such as sockets, from what each says of its own.

use manx_types::{CoreId, CoreSet};

/// What one core's files say of its group.
#[derive(Default)]
pub(super) struct Membership {
    pub listed: Option<CoreSet>,
    pub id: Option<u32>,
}

pub(super) struct Group {
    pub id: Option<u32>,
    pub cores: CoreSet,
}

/// No core is in two of the groups. A list counts for more than an id, which hypervisors repeat.
/// A core is left out if it has no id and is on no list.
pub(super) fn group(online: CoreSet, mut read: impl FnMut(CoreId) -> Membership) -> Vec<Group> {
    let mut groups = Vec::<Group>::new();
    let mut ungrouped = online;
    let mut ids = Vec::new();
    for core in online.iter() {
        // The other members of a group are read only until one of them gives its id.
        let known = groups.iter_mut().rev().find(|group| group.cores.contains(core));
        if let Some(known) = known {
            known.id = known.id.or_else(|| read(core).id);
            continue;
        }
        let Membership { listed, id } = read(core);
        match listed.filter(|listed| listed.contains(core)) {
            Some(listed) => {
                groups.push(Group { id, cores: listed & ungrouped });
                ungrouped -= listed;
            }
            None => ids.extend(id.map(|id| (core, id))),
        }
    }
    for (core, id) in ids.into_iter().filter(|&(core, _)| ungrouped.contains(core)) {
        match groups.iter_mut().find(|group| group.id == Some(id)) {
            Some(group) => group.cores |= CoreSet::of(core),
            None => groups.push(Group { id: Some(id), cores: CoreSet::of(core) }),
        }
    }
    groups
}
