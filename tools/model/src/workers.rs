//! Runs jobs on several threads, and reports progress.

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Clone, Copy)]
pub struct Workers<'a> {
    pub threads: NonZeroUsize,
    /// Is told how many jobs are done, and how many there are.
    pub progress: &'a (dyn Fn(usize, usize) + Sync),
}

impl Workers<'_> {
    /// In the order of `jobs`, whichever thread did each.
    pub(crate) fn map<J: Sync, T: Send + Sync>(
        self,
        jobs: &[J],
        work: impl Fn(&J) -> T + Sync,
    ) -> Vec<T> {
        let results = Vec::from_iter(jobs.iter().map(|_| OnceLock::new()));
        let (taken, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let serve = || {
            let next =
                || Some(taken.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < jobs.len());
            for index in std::iter::from_fn(next) {
                results[index].get_or_init(|| work(&jobs[index]));
                (self.progress)(done.fetch_add(1, Ordering::Relaxed) + 1, jobs.len());
            }
        };
        (self.progress)(0, jobs.len());
        std::thread::scope(|scope| {
            (0..self.threads.get().min(jobs.len())).for_each(|_| _ = scope.spawn(serve))
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}
