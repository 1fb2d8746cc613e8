//! Harvest's share of memory: what the Primaries leave, less headroom.
//!
//! A *domain* is the machine, or a cgroup with a limit that holds both a Primary and Harvest work.

const MIB: u64 = 1 << 20;
const MIN_HEADROOM: u64 = 64 * MIB;
/// A job keeps this much page cache, for its own code.
const KEPT_CACHE: u64 = 32 * MIB;

/// The memory of a domain or of a job, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Holding {
    pub used: u64,
    /// The clean page cache within `used` that has not been used twice lately.
    pub idle_cache: u64,
    /// All of the clean page cache within `used`.
    pub cache: u64,
    /// The page cache within `used` that can be reclaimed once it has been written.
    pub unwritten: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Domain {
    pub size: u64,
    /// Harvest's memory included.
    pub holding: Holding,
}

/// What to do with one job.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Verdict {
    pub limit: u64,
    /// How much of its page cache to reclaim now.
    pub reclaim: u64,
    pub must_die: bool,
}

impl Domain {
    pub fn headroom(&self, percent: u64) -> u64 {
        (self.size / 100 * percent).max(MIN_HEADROOM.min(self.size / 8))
    }

    pub fn free(&self) -> u64 {
        self.size.saturating_sub(self.holding.used)
    }

    /// Divides the domain among its jobs. Each may grow into all of the room, since the next
    /// decision takes back what they overshoot together. `is_stalling` says that a Primary waits
    /// for memory although Harvest's page cache has been taken.
    pub fn divide(
        &self,
        headroom_percent: u64,
        jobs: &[Holding],
        is_stalling: bool,
    ) -> Vec<Verdict> {
        let headroom = self.headroom(headroom_percent);
        let sum = |part: fn(&Holding) -> u64| jobs.iter().map(part).sum::<u64>();
        // Other work's active page cache is in use. Its idle cache is not, or a machine that had
        // ever read enough files would have no room at all.
        let spare = self.free() + self.holding.idle_cache.saturating_sub(sum(|job| job.idle_cache));
        // Keeping the headroom really free stops the kernel from reclaiming from everyone.
        let wanted = headroom.saturating_sub(self.free());
        let reclaimable = |job: &Holding| {
            let cache = if spare < headroom { job.cache } else { job.idle_cache };
            cache.min(job.cache.saturating_sub(KEPT_CACHE))
        };
        let all_reclaimable = jobs.iter().map(reclaimable).sum::<u64>().max(1);

        // Killing is for when even all of Harvest's page cache would not give half of the headroom.
        // Other work's active cache may be stale, so no job dies for it unless a Primary stalls.
        // Nor does one die for unwritten pages, which would outlive it.
        let obtainable = match is_stalling {
            true => spare + sum(|job| job.cache + job.unwritten),
            false => self.size.saturating_sub(self.holding.pinned()),
        };
        let is_short = obtainable < headroom / 2;
        let pinned = Holding::pinned;
        let largest = (0..jobs.len()).max_by_key(|&index| pinned(&jobs[index]));
        let verdict = |(index, job): (usize, &Holding)| {
            let share =
                u128::from(wanted) * u128::from(reclaimable(job)) / u128::from(all_reclaimable);
            // A limit below what cannot be reclaimed now would have the kernel kill it at once.
            let least = job.used.saturating_sub(job.cache) + headroom / 8;
            Verdict {
                limit: (job.used + spare).saturating_sub(headroom).max(least),
                reclaim: u64::try_from(share).unwrap_or(u64::MAX).min(reclaimable(job)),
                // A job that holds next to nothing is not the cause, and its death would not help.
                must_die: is_short && largest == Some(index) && pinned(job) > headroom / 4,
            }
        };
        jobs.iter().enumerate().map(verdict).collect()
    }
}

impl Holding {
    /// What only killing can free.
    pub fn pinned(&self) -> u64 {
        self.used.saturating_sub(self.cache + self.unwritten)
    }

    /// How much a guard's [`super::Action::ReclaimCache`] takes.
    pub fn spare_cache(&self, active_too: bool) -> u64 {
        let beyond_kept = self.cache.saturating_sub(KEPT_CACHE);
        if active_too { beyond_kept } else { beyond_kept.min(self.idle_cache) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(pinned_mib: u64, idle_mib: u64, active_mib: u64) -> Holding {
        let (idle_cache, cache) = (idle_mib * MIB, (idle_mib + active_mib) * MIB);
        Holding { used: pinned_mib * MIB + cache, idle_cache, cache, unwritten: 0 }
    }

    /// Each job's limit and reclaim in MiB, and whether it dies, in a domain of 1,200 MiB.
    fn divide(primary: Holding, jobs: &[Holding]) -> Vec<(u64, u64, bool)> {
        let sum = |part: fn(&Holding) -> u64| jobs.iter().chain([&primary]).map(part).sum();
        let holding = Holding {
            used: sum(|it| it.used),
            idle_cache: sum(|it| it.idle_cache),
            cache: sum(|it| it.cache),
            unwritten: sum(|it| it.unwritten),
        };
        let verdicts = Domain { size: 1200 * MIB, holding }.divide(5, jobs, false);
        verdicts.iter().map(|it| (it.limit / MIB, it.reclaim / MIB, it.must_die)).collect()
    }

    #[test]
    fn harvest_gets_what_the_primary_leaves_less_headroom() {
        assert_eq!(divide(holding(700, 0, 0), &[holding(10, 0, 0)]), [(436, 0, false)]);
        assert_eq!(divide(holding(500, 0, 200), &[holding(10, 0, 0)]), [(436, 0, false)]);
        assert_eq!(divide(holding(500, 200, 0), &[holding(10, 0, 0)]), [(636, 0, false)]);
    }

    #[test]
    fn harvests_page_cache_goes_before_the_primarys_idle_cache() {
        assert_eq!(divide(holding(500, 300, 0), &[holding(100, 290, 0)]), [(636, 54, false)]);
    }

    #[test]
    fn a_growing_primary_takes_the_cache_and_then_the_largest_job() {
        let jobs = [holding(300, 0, 0), holding(50, 0, 0)];
        assert_eq!(divide(holding(780, 0, 0), &[holding(300, 0, 100)]), [(356, 44, false)]);
        assert_eq!(divide(holding(800, 0, 0), &jobs), [(308, 0, false), (58, 0, false)]);
        assert_eq!(divide(holding(830, 0, 0), &jobs), [(308, 0, true), (58, 0, false)]);
    }

    #[test]
    fn a_job_dies_for_a_primarys_active_cache_only_if_the_primary_stalls() {
        let domain = Domain { size: 1200 * MIB, holding: holding(900, 0, 290) };
        let dies = |is_stalling| domain.divide(5, &[holding(400, 0, 0)], is_stalling)[0].must_die;
        assert_eq!([false, true].map(dies), [false, true]);
    }

    #[test]
    fn no_job_dies_for_its_own_unwritten_pages_or_a_primarys() {
        let writing =
            |pinned_mib: u64| Holding { unwritten: 700 * MIB, ..holding(pinned_mib + 700, 0, 0) };
        assert!(!divide(holding(400, 0, 0), &[writing(90)])[0].2);
        assert!(!divide(writing(90), &[holding(400, 0, 0)])[0].2);
    }

    #[test]
    fn a_tiny_job_is_not_killed_for_a_full_machine() {
        assert_eq!(divide(holding(1190, 0, 0), &[holding(2, 0, 0)]), [(10, 0, false)]);
    }
}
