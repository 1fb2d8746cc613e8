//! Finds the smallest tile that costs a function little, from a few profiles.
//!
//! It first shrinks every structure together, which shows how each one's misses grow. From then on
//! it fits a cost to a miss in each, and profiles the smallest tile that this predicts to be enough.
//! Its answer has always been profiled, so a poor fit can cost ways and never speed.

/// The most profiles for two structures, such as an L2 and an L3. Each further one adds two.
pub(crate) const PROFILES: usize = 10;
const FITTING_PASSES: usize = 200;

/// Ways or chunks in each structure.
pub type Sizes = Vec<u32>;

/// What a function costs for one unit of work, such as an instruction.
#[derive(Clone, Debug)]
pub struct Profile {
    pub cycles: f64,
    /// In each structure, where they can be counted.
    pub misses: Vec<Option<f64>>,
}

#[derive(Clone, Debug)]
pub struct SizeSearch {
    whole: Sizes,
    slowdown: f64,
    /// The sizes tried so far. The first is the whole of every structure.
    profiles: Vec<(Sizes, Profile)>,
}

/// The sizes that a tile can have: powers of two, and the whole.
pub fn steps(whole: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..u32::BITS).map(|power| 1 << power).filter(move |&size| size < whole).chain([whole])
}

/// Every tile, in ascending order of the share of the structures that it takes.
pub fn all_sizes(whole: &[u32]) -> Vec<Sizes> {
    let mut all = vec![Sizes::new()];
    for &ways in whole {
        let longer = |sizes: Sizes| steps(ways).map(move |size| [&sizes[..], &[size]].concat());
        all = all.into_iter().flat_map(longer).collect();
    }
    all.sort_by(|one, other| share(one, whole).total_cmp(&share(other, whole)));
    all
}

fn share(sizes: &[u32], whole: &[u32]) -> f64 {
    sizes.iter().zip(whole).map(|(&size, &all)| f64::from(size) / f64::from(all)).sum()
}

fn is_within(inner: &[u32], outer: &[u32]) -> bool {
    inner.iter().zip(outer).all(|(inner, outer)| inner <= outer)
}

impl SizeSearch {
    /// `slowdown` is a share of the time with the whole of every structure.
    pub fn new(whole: Sizes, slowdown: f64) -> Self {
        Self { whole, slowdown, profiles: Vec::new() }
    }

    pub fn run(mut self, mut profile: impl FnMut(&[u32]) -> Profile) -> Self {
        while let Some(sizes) = self.next() {
            self.record(sizes.clone(), profile(&sizes));
        }
        self
    }

    pub fn record(&mut self, sizes: Sizes, profile: Profile) {
        self.profiles.push((sizes, profile));
    }

    pub fn profiled(&self) -> usize {
        self.profiles.len()
    }

    fn is_enough(&self, cycles: f64) -> bool {
        cycles <= self.profiles[0].1.cycles * (1.0 + self.slowdown)
    }

    /// The smallest tile that has proved to be enough.
    pub fn best(&self) -> Sizes {
        let enough = self.profiles.iter().filter(|(_, profile)| self.is_enough(profile.cycles));
        let share = |sizes| share(sizes, &self.whole);
        let best = enough.map(|(sizes, _)| sizes).min_by(|a, b| share(a).total_cmp(&share(b)));
        best.unwrap_or(&self.whole).clone()
    }

    /// What to profile now. `None` once [`Self::best`] is final.
    pub fn next(&self) -> Option<Sizes> {
        let Some((last, profile)) = self.profiles.last() else { return Some(self.whole.clone()) };
        if self.profiles.len() >= PROFILES + 2 * self.whole.len().saturating_sub(2) {
            return None;
        }
        let step_down = |size: u32| steps(size).rev().nth(1).unwrap_or(size);
        let smaller: Sizes = last.iter().copied().map(step_down).collect();
        let has_always_been_enough = self.profiles.iter().all(|(_, it)| self.is_enough(it.cycles));
        if has_always_been_enough && self.is_enough(profile.cycles) && smaller != *last {
            return Some(smaller);
        }

        let best = self.best();
        let is_ruled_out = |sizes: &Sizes| {
            let mut failures = self.profiles.iter().filter(|(_, it)| !self.is_enough(it.cycles));
            failures.any(|(failed, _)| is_within(sizes, failed))
        };
        let open = all_sizes(&self.whole).into_iter().take_while(|sizes| *sizes != best);
        let open = Vec::from_iter(open.filter(|sizes| !is_ruled_out(sizes)));
        let costs = self.miss_costs();
        let predict = |sizes: &Sizes| {
            let more = |index: usize| self.extra_misses(index, sizes[index]) * costs[index];
            self.profiles[0].1.cycles + (0..sizes.len()).map(more).sum::<f64>()
        };
        // When none looks enough, the likeliest is tried, in case the fit is wrong.
        let likeliest = || open.iter().min_by(|a, b| predict(a).total_cmp(&predict(b)));
        open.iter().find(|sizes| self.is_enough(predict(sizes))).or_else(likeliest).cloned()
    }

    /// With no counter, misses are taken to double as the size halves.
    fn misses(&self, index: usize, (sizes, profile): &(Sizes, Profile)) -> f64 {
        let base = &self.profiles[0].1;
        match profile.misses[index].zip(base.misses[index]) {
            Some((misses, least)) => (misses - least).max(0.0),
            None => f64::from(self.whole[index]) / f64::from(sizes[index]) - 1.0,
        }
    }

    /// The misses at `size` beyond those with the whole structure. Below the smallest size that was
    /// profiled, they are taken to double as the size halves.
    fn extra_misses(&self, index: usize, size: u32) -> f64 {
        let no_smaller = self.profiles.iter().filter(|(sizes, _)| sizes[index] >= size);
        let nearest = no_smaller.rev().min_by_key(|(sizes, _)| sizes[index]);
        nearest.map_or(0.0, |it| self.misses(index, it) * f64::from(it.0[index]) / f64::from(size))
    }

    /// Cycles for a miss in each structure, by least squares with no negative cost.
    fn miss_costs(&self) -> Vec<f64> {
        let (count, base) = (self.whole.len(), self.profiles[0].1.cycles);
        let row = |it: &(Sizes, Profile)| {
            // Each is scaled by its own time, so that a very slow one does not decide the fit.
            let misses = (0..count).map(|index| self.misses(index, it) / it.1.cycles);
            (Vec::from_iter(misses), 1.0 - base / it.1.cycles)
        };
        let (rows, mut costs) = (Vec::from_iter(self.profiles.iter().map(row)), vec![0.0; count]);
        for index in (0..count).cycle().take(FITTING_PASSES * count) {
            let (mut gradient, mut curvature) = (0.0, 0.0);
            for (misses, extra) in &rows {
                let explained: f64 = misses.iter().zip(&costs).map(|(n, cost)| n * cost).sum();
                gradient += misses[index] * (extra - explained);
                curvature += misses[index] * misses[index];
            }
            if curvature > 0.0 {
                costs[index] = (costs[index] + gradient / curvature).max(0.0);
            }
        }
        costs
    }
}

/// Notices that a function's calls have become longer or shorter than when it was sized.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drift {
    strays: u32,
}

impl Drift {
    const RATIO: f64 = 1.3;
    const WINDOWS: u32 = 3;

    pub fn is_usual(sized_us: f64, running_us: f64) -> bool {
        (1.0 / Self::RATIO..=Self::RATIO).contains(&(running_us / sized_us))
    }

    /// Takes the mean running time of a window of calls. True if it is time to size again.
    pub fn observe(&mut self, sized_us: f64, running_us: f64) -> bool {
        self.strays = if Self::is_usual(sized_us, running_us) { 0 } else { self.strays + 1 };
        self.strays >= Self::WINDOWS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Misses in each structure fall to nothing at the function's need.
    fn profile(needs: [u32; 2], sizes: &[u32], has_counters: bool) -> Profile {
        let misses = [0, 1].map(|at| (1.0 - f64::from(sizes[at]) / f64::from(needs[at])).max(0.0));
        Profile {
            cycles: 1.0 + 0.5 * misses[0] + 2.0 * misses[1],
            misses: misses.map(|misses| has_counters.then_some(misses)).into(),
        }
    }

    #[test]
    fn it_finds_each_need_in_ten_profiles_with_counters_and_is_always_fast_enough_without() {
        let whole = vec![16, 15];
        for needs in all_sizes(&whole) {
            let size = |has_counters| {
                let sizer = SizeSearch::new(whole.clone(), 0.1);
                sizer.run(|sizes| profile([needs[0], needs[1]], sizes, has_counters))
            };
            assert_eq!(size(true).best(), needs);
            assert!(size(true).profiled() <= PROFILES && is_within(&needs, &size(false).best()));
        }
    }

    #[test]
    fn only_a_lasting_change_is_drift() {
        let mut drift = Drift::default();
        let seen = [200.0, 200.0, 110.0, 60.0, 60.0, 60.0].map(|us| drift.observe(100.0, us));
        assert_eq!(seen, [false, false, false, false, false, true]);
    }
}
