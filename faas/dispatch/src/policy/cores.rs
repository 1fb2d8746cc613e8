//! The granted cores: who owns each, and who runs on it.

use manx_types::CoreId;

use super::{HandlerId, PoolId};

#[derive(Debug)]
struct Core {
    id: CoreId,
    owner: Option<PoolId>,
    /// More than one only while pools outnumber cores, or for a moment after a wake.
    running: Vec<HandlerId>,
}

/// In ascending order of id, and never empty.
#[derive(Debug)]
pub(super) struct Cores(Vec<Core>);

impl Cores {
    pub(super) fn new(ids: &[CoreId]) -> Self {
        assert!(!ids.is_empty() && ids.is_sorted(), "a grant is sorted and never empty");
        Self(ids.iter().map(|&id| Core { id, owner: None, running: Vec::new() }).collect())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = CoreId> {
        self.0.iter().map(|core| core.id)
    }

    /// The core that costs least, given who runs on it; among those, the pool's own before unowned
    /// before borrowed, and then the one that the handler used last.
    pub(super) fn choose<Cost: Ord>(
        &self,
        pool: PoolId,
        last: Option<CoreId>,
        cost: impl Fn(CoreId, &[HandlerId]) -> Cost,
    ) -> CoreId {
        let key = |core: &&Core| {
            let foreign = core.owner.is_some_and(|owner| owner != pool);
            (cost(core.id, &core.running), foreign, core.owner.is_none(), Some(core.id) != last)
        };
        self.0.iter().min_by_key(key).expect("a grant is never empty").id
    }

    pub(super) fn running_on(&self, id: CoreId) -> &[HandlerId] {
        self.index_of(id).map_or(&[], |index| &self.0[index].running)
    }

    pub(super) fn enter(&mut self, id: CoreId, handler: HandlerId) {
        if let Some(index) = self.index_of(id) {
            self.0[index].running.push(handler);
        }
    }

    pub(super) fn leave(&mut self, id: CoreId, handler: HandlerId) {
        if let Some(index) = self.index_of(id) {
            self.0[index].running.retain(|&other| other != handler);
        }
    }

    pub(super) fn contains(&self, id: CoreId) -> bool {
        self.index_of(id).is_some()
    }

    pub(super) fn empty(&self) -> usize {
        self.0.iter().filter(|core| core.running.is_empty()).count()
    }

    /// The handlers of each core that has several.
    pub(super) fn shared(&self) -> impl Iterator<Item = &[HandlerId]> {
        self.0.iter().map(|core| &core.running[..]).filter(|running| running.len() > 1)
    }

    /// Passes one core from one owner to another. False if `from` has none.
    pub(super) fn transfer(&mut self, from: Option<PoolId>, to: Option<PoolId>) -> bool {
        let core = self.0.iter_mut().find(|core| core.owner == from);
        core.map(|core| core.owner = to).is_some()
    }

    fn index_of(&self, id: CoreId) -> Option<usize> {
        self.0.binary_search_by_key(&id, |core| core.id).ok()
    }
}
