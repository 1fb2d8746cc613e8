//! Which shard has which core. It does no I/O.
//!
//! A shard takes free cores as its calls need them, and keeps them until another shard is short.
//! When cores are too few, every shard that wants them gets the same number.

use std::time::Duration;

use manx_types::{CoreId, CoreSet};

/// Busy cores are taken for a shard only once it has been short this long. Brief calls have ended
/// by then, so no call is paused for them.
const PATIENCE: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, Default)]
struct Account {
    /// The cores that it takes first, and the socket that they are on.
    nearest: [CoreSet; 2],
    held: CoreSet,
    count: usize,
    /// While it has too few cores: how many it wants, and since when.
    shortage: Option<(usize, Duration)>,
}

#[derive(Debug)]
pub(crate) struct Ledger {
    sockets: Vec<CoreSet>,
    granted: CoreSet,
    free: CoreSet,
    accounts: Vec<Account>,
}

/// What a shard tells the ledger.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub(crate) cores: usize,
    /// Its cores that run nothing.
    pub(crate) empty: CoreSet,
    /// It gives up its spare cores even if no shard is short.
    pub(crate) gives_spares: bool,
}

impl Ledger {
    pub(crate) fn new(shards: usize, sockets: Vec<CoreSet>, granted: CoreSet) -> Self {
        let (none, accounts) = (CoreSet::default(), vec![Account::default(); shards]);
        let mut ledger = Self { sockets, granted: none, free: none, accounts };
        ledger.set_grant(granted);
        ledger
    }

    pub(crate) fn granted(&self) -> CoreSet {
        self.granted
    }

    /// The granted cores of the socket that the shard belongs to.
    pub(crate) fn socket_of(&self, shard: usize) -> CoreSet {
        self.accounts[shard].nearest[1]
    }

    pub(crate) fn set_grant(&mut self, granted: CoreSet) {
        let socket_of = |core| self.sockets.iter().copied().find(|it| it.contains(core));
        let mut in_order = Vec::from_iter(granted.iter());
        in_order.sort_by_key(|&core| socket_of(core).and_then(|it| it.first_from(CoreId(0))));
        let shards = self.accounts.len();
        for (shard, account) in self.accounts.iter_mut().enumerate() {
            let [start, end] = [shard, shard + 1].map(|it| it * in_order.len() / shards);
            let socket = socket_of(in_order[(start + end) / 2]).unwrap_or(granted) & granted;
            account.nearest = [CoreSet::from_iter(in_order[start..end].to_vec()) & socket, socket];
            account.held = account.held & granted;
            account.count = account.held.len();
        }
        self.free = granted - self.accounts.iter().map(|account| account.held).collect();
        self.granted = granted;
    }

    pub(crate) fn short_shards(&self) -> impl Iterator<Item = usize> {
        (0..self.accounts.len()).filter(|&shard| self.accounts[shard].shortage.is_some())
    }

    /// Returns the cores that the shard has from now on.
    pub(crate) fn trade(&mut self, shard: usize, need: Need, now: Duration) -> CoreSet {
        let account = &mut self.accounts[shard];
        let since = account.shortage.map_or(now, |(_, since)| since);
        let held = account.count;
        account.shortage = (need.cores > held).then_some((need.cores, since));
        let (level, free) = (self.level(), self.free.len());
        // What the other shards lack of an equal share, if they have been short since `before`.
        let owed = |before: Duration| {
            let others = self.accounts.iter().enumerate().filter(|&(other, _)| other != shard);
            let lack = |(_, it): (_, &Account)| {
                let (wanted, _) = it.shortage.filter(|&(_, since)| since <= before)?;
                Some(wanted.min(level).saturating_sub(it.count))
            };
            others.filter_map(lack).sum::<usize>()
        };
        let taken_back = owed(now.saturating_sub(PATIENCE)).saturating_sub(free);
        let most = match held > level {
            true if taken_back > 0 => level.max(held.saturating_sub(taken_back)),
            _ => level.max(held + free.saturating_sub(owed(Duration::MAX))),
        };
        let keeps_spares = !need.gives_spares && self.short_shards().next().is_none();
        let kept = if keeps_spares { need.cores.max(held) } else { need.cores };
        self.resize(shard, kept.min(most), need.empty);
        let account = &mut self.accounts[shard];
        account.shortage = (need.cores > account.count).then_some((need.cores, since));
        account.held
    }

    /// The most cores that each shard could have, if those that want fewer had what they want.
    fn level(&self) -> usize {
        let wanted = |it: &Account| it.shortage.map_or(it.count, |(wanted, _)| wanted);
        let mut wants = Vec::from_iter(self.accounts.iter().map(wanted));
        wants.sort_unstable();
        let mut left = self.granted.len();
        for (index, &want) in wants.iter().enumerate() {
            let share = left / (wants.len() - index);
            if want > share {
                return share.max(1);
            }
            left -= want;
        }
        usize::MAX
    }

    fn resize(&mut self, shard: usize, count: usize, empty: CoreSet) {
        let Account { nearest: [own, socket], held, count: held_count, .. } =
            &mut self.accounts[shard];
        for preferred in [*own, *socket, CoreSet::ALL] {
            let taken = (self.free & preferred).iter().take(count.saturating_sub(held.len()));
            *held |= taken.collect();
            self.free -= *held;
        }
        for preferred in [empty - *own, empty, *held - *own, CoreSet::ALL] {
            let given = (*held & preferred).iter().rev().take(held.len().saturating_sub(count));
            self.free |= given.collect();
            *held -= self.free;
        }
        *held_count = held.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn cores(list: &str) -> CoreSet {
        list.parse().unwrap()
    }

    fn want(ledger: &mut Ledger, shard: usize, cores: usize, now_ms: u32) -> CoreSet {
        let need = Need { cores, empty: CoreSet::default(), gives_spares: false };
        ledger.trade(shard, need, MS * now_ms)
    }

    #[test]
    fn a_shard_takes_its_own_cores_first_then_its_sockets_and_then_any() {
        let mut ledger = Ledger::new(4, vec![cores("0-3,8-11"), cores("4-7,12-15")], cores("0-15"));
        assert_eq!(want(&mut ledger, 1, 4, 0), cores("8-11"));
        assert_eq!(want(&mut ledger, 1, 8, 0), cores("0-3,8-11"));
        assert_eq!(want(&mut ledger, 1, 99, 0), cores("0-15"));
        assert_eq!(ledger.socket_of(2), cores("4-7,12-15"));
    }

    #[test]
    fn spare_cores_move_at_once_and_busy_ones_only_for_a_lasting_shortage() {
        let mut ledger = Ledger::new(2, Vec::new(), cores("0-7"));
        assert_eq!([8, 7].map(|wanted| want(&mut ledger, 0, wanted, 5).len()), [8, 8]);
        assert!(want(&mut ledger, 1, 8, 5).is_empty());
        assert_eq!([(0, 7), (1, 8)].map(|(it, n)| want(&mut ledger, it, n, 5).len()), [7, 1]);
        assert_eq!([0, 0, 1].map(|it| want(&mut ledger, it, 8, 7).len()), [4, 4, 4]);
    }

    #[test]
    fn whatever_is_wanted_no_core_is_shared_and_none_idles_while_a_shard_is_short() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut ledger = Ledger::new(5, vec![cores("0-9"), cores("10-19")], cores("0-19"));
        for round in 0..500 {
            let granted: CoreSet = (0..random.usize(1..=20)).map(CoreId).collect();
            ledger.set_grant(granted);
            let wants = [(); 5].map(|()| random.usize(..12));
            let mut held = [CoreSet::default(); 5];
            for step in 0..25 {
                let shard = step as usize % 5;
                held[shard] = want(&mut ledger, shard, wants[shard], 100 * round + step);
            }
            let (counts, all) = (held.map(|it| it.len()), CoreSet::from_iter(held));
            assert!(granted.covers(all) && all.len() == counts.iter().sum::<usize>());
            for shard in (0..5).filter(|&shard| counts[shard] < wants[shard]) {
                assert_eq!(all, granted, "{wants:?} have {counts:?}");
                assert!(counts[shard] >= wants[shard].min(granted.len() / 5));
            }
        }
    }
}
