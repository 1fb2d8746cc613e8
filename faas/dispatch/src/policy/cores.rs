//! A shard's cores: which pool owns each, and who runs on it. Bitmaps answer every question.

use manx_types::{CoreId, CoreSet};
use rustc_hash::FxHashMap;

use super::{HandlerId, PoolId};

#[derive(Debug, Default)]
struct Core {
    owner: Option<PoolId>,
    /// More than one only while pools outnumber cores, or for a moment after a wake.
    running: Vec<HandlerId>,
    /// How many of those have long work.
    long: usize,
}

#[derive(Debug, Default)]
struct CountedSet {
    cores: CoreSet,
    count: usize,
}

impl CountedSet {
    fn set(&mut self, core: CoreId, is_member: bool) {
        match (self.cores.contains(core), is_member) {
            (false, true) => {
                self.cores.insert(core);
                self.count += 1;
            }
            (true, false) => {
                self.cores.remove(core);
                self.count -= 1;
            }
            _ => {}
        }
    }

    /// Goes once round the set, beginning at `start`.
    fn round_from(&self, start: CoreId) -> impl Iterator<Item = CoreId> {
        let mut next = start;
        (0..self.count).filter_map(move |_| {
            let core = self.cores.first_from(next).or_else(|| self.cores.first_from(CoreId(0)))?;
            next = CoreId(core.0 + 1);
            Some(core)
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct Cores {
    by_id: Vec<Core>,
    /// How many cores the shard has, which may be none, and how many the node has.
    counts: (usize, usize),
    /// Where calls are placed: on the shard's cores or, while it has none, on any of the node's.
    usable: CoreSet,
    /// The usable cores, by the number of handlers that run on each.
    by_load: Vec<CountedSet>,
    least_load: usize,
    /// Cores with several long calls.
    crowded: CountedSet,
    unowned: CoreSet,
    owned: FxHashMap<PoolId, CoreSet>,
    last_entered: usize,
}

/// What follows from a change of cores.
#[derive(Debug, Default)]
pub(super) struct Loss {
    /// Each of these pools owned one of the cores that have gone.
    pub(super) owners: Vec<PoolId>,
    /// These handlers run on such cores.
    pub(super) displaced: Vec<HandlerId>,
}

impl Cores {
    /// `own` is the shard's part of the cores that the node has been `granted`.
    pub(super) fn set(&mut self, granted: CoreSet, own: CoreSet) -> Loss {
        let (usable, mut loss) = (own.or(granted), Loss::default());
        let last = usable.iter().next_back().expect("a grant is never empty");
        self.by_id.resize_with(self.by_id.len().max(last.0 + 1), Core::default);
        for core in (self.usable - own).iter() {
            loss.owners.extend(self.by_id[core.0].owner);
            self.give(core, None);
        }
        for core in (self.usable - usable).iter() {
            self.list(core, false);
            loss.displaced.extend(&self.by_id[core.0].running);
        }
        let added = usable - std::mem::replace(&mut self.usable, usable);
        added.iter().for_each(|core| self.list(core, true));
        self.unowned = own - self.owned.values().copied().collect();
        self.least_load = self.by_load.iter().position(|level| level.count > 0).unwrap_or(0);
        self.counts = (own.len(), granted.len());
        loss
    }

    pub(super) fn len(&self) -> usize {
        self.counts.0
    }

    pub(super) fn on_node(&self) -> usize {
        self.counts.1
    }

    pub(super) fn contains(&self, core: CoreId) -> bool {
        self.usable.contains(core)
    }

    pub(super) fn first_from(&self, start: CoreId) -> Option<CoreId> {
        self.usable.first_from(start)
    }

    /// How many of the shard's own cores run nothing.
    pub(super) fn empty(&self) -> usize {
        self.by_load[0].count.min(self.len())
    }

    pub(super) fn empty_cores(&self) -> CoreSet {
        self.by_load[0].cores
    }

    /// Among equal cores, the least of these is taken: the pool's own before unowned before
    /// borrowed, and then the one that the handler used last.
    pub(super) fn preference(&self, core: CoreId, pool: PoolId, last: Option<CoreId>) -> impl Ord {
        let owner = self.by_id[core.0].owner;
        (owner.is_some_and(|owner| owner != pool), owner.is_none(), Some(core) != last, core)
    }

    /// The most preferred of the cores with the fewest handlers.
    pub(super) fn least_crowded(&self, pool: PoolId, last: Option<CoreId>) -> CoreId {
        let least = &self.by_load[self.least_load].cores;
        let among = |cores: &CoreSet| {
            let last = last.filter(|&core| cores.contains(core) && least.contains(core));
            last.or_else(|| least.first_shared(cores))
        };
        let preferred = self.owned.get(&pool).and_then(among).or_else(|| among(&self.unowned));
        preferred.or_else(|| among(least)).expect("some core has the least load")
    }

    /// All of the cores with the fewest handlers, in an order that keeps changing.
    pub(super) fn least_crowded_in_turn(&self) -> impl Iterator<Item = CoreId> {
        self.by_load[self.least_load].round_from(CoreId(self.last_entered + 1))
    }

    pub(super) fn running_on(&self, core: CoreId) -> &[HandlerId] {
        &self.by_id[core.0].running
    }

    /// The handlers of each core that has several long calls.
    pub(super) fn crowded(&self) -> impl Iterator<Item = &[HandlerId]> {
        self.crowded.round_from(CoreId(0)).map(|core| self.running_on(core))
    }

    pub(super) fn enter(&mut self, core: CoreId, handler: HandlerId) {
        self.last_entered = core.0;
        self.change_load(core, |running| running.push(handler));
    }

    pub(super) fn leave(&mut self, core: CoreId, handler: HandlerId) {
        self.change_load(core, |running| running.retain(|&other| other != handler));
    }

    pub(super) fn count_long(&mut self, core: CoreId, change: isize) {
        let long = &mut self.by_id[core.0].long;
        *long = long.wrapping_add_signed(change);
        self.crowded.set(core, *long > 1);
    }

    /// Passes one core from one owner to another. False if `from` has none.
    pub(super) fn transfer(&mut self, from: Option<PoolId>, to: Option<PoolId>) -> bool {
        let cores = from.map_or(Some(&self.unowned), |pool| self.owned.get(&pool));
        let core = cores.and_then(|cores| cores.first_from(CoreId(0)));
        core.map(|core| self.give(core, to)).is_some()
    }

    fn give(&mut self, core: CoreId, to: Option<PoolId>) {
        match std::mem::replace(&mut self.by_id[core.0].owner, to) {
            None => self.unowned.remove(core),
            Some(pool) => {
                let owned = self.owned.entry(pool).or_default();
                owned.remove(core);
                if owned.is_empty() {
                    self.owned.remove(&pool);
                }
            }
        }
        to.map_or(&mut self.unowned, |pool| self.owned.entry(pool).or_default()).insert(core);
    }

    fn change_load(&mut self, core: CoreId, change: impl FnOnce(&mut Vec<HandlerId>)) {
        if !self.contains(core) {
            return change(&mut self.by_id[core.0].running);
        }
        self.list(core, false);
        change(&mut self.by_id[core.0].running);
        self.list(core, true);
        let load = self.running_on(core).len();
        if load < self.least_load || self.by_load[self.least_load].count == 0 {
            self.least_load = load;
        }
    }

    fn list(&mut self, core: CoreId, is_listed: bool) {
        let load = self.running_on(core).len();
        if self.by_load.len() <= load {
            self.by_load.resize_with(load + 1, CountedSet::default);
        }
        self.by_load[load].set(core, is_listed);
    }
}
