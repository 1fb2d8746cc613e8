//! The histogram policy: a function is loaded from the 5th to the 99th percentile of its idle gaps.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Longer gaps are not counted.
const RANGE: u32 = 240;
const LEAST_GAPS: u32 = 2;
const HEAD_PERCENT: u32 = 5;
const TAIL_PERCENT: u32 = 99;
/// Counts are halved at this total, so that old habits fade.
const MOST_GAPS: u32 = 2000;

#[derive(Debug, Default)]
pub(super) struct Histogram {
    counts: BTreeMap<u32, u32>,
    /// The windows after a call in which it is loaded, once enough gaps are known.
    pub(super) loaded: Option<RangeInclusive<u32>>,
}

impl Histogram {
    pub(super) fn add(&mut self, gap: u32) {
        if gap > RANGE {
            return;
        }
        *self.counts.entry(gap).or_default() += 1;
        let total: u32 = self.counts.values().sum();
        let percentile = |percent: u32| {
            let mut seen = 0;
            let mut reaches = |count| {
                seen += count;
                seen * 100 >= total * percent
            };
            self.counts.iter().find(|&(_, &count)| reaches(count)).map_or(gap, |(&at, _)| at)
        };
        // The range is widened by a tenth at each end.
        let (head, tail) = (percentile(HEAD_PERCENT), percentile(TAIL_PERCENT));
        self.loaded = (total >= LEAST_GAPS).then(|| head * 9 / 10..=(tail * 11).div_ceil(10));
        if total >= MOST_GAPS {
            self.counts.values_mut().for_each(|count| *count /= 2);
        }
    }
}
