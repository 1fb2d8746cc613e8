//! The harvest region: the part of a cache, and of the memory bandwidth, that Harvest work may use.

use manx_types::masks;

/// How often the guard can halve a region.
pub(crate) const STEPS: u32 = 2;

/// The region's ways in a run. It keeps off the ways that devices write to, if it can do so from
/// the bottom of the run, so that batch work does not evict a Primary's packets.
pub fn ways(run: u32, shared_with_io: u32, least: u32, percent: u32, step: u32) -> u32 {
    let all = run.count_ones();
    let width = (((all * percent + 50) / 100) >> step).max(least).clamp(1, all);
    let lowest = masks::windows(run, width).take(1 + (shared_with_io & run).count_ones() as usize);
    lowest.min_by_key(|window| (window & shared_with_io).count_ones()).unwrap_or(run)
}

/// The ways of a run that the region leaves for tiles. If that is too few, tiles get the whole run.
pub fn rest(run: u32, region: u32, least: u32) -> u32 {
    let rest = masks::longest_run(run & !region);
    if rest.count_ones() < least.max(1) { run } else { rest }
}

/// Halves a limit `step` times, and rounds it so that the kernel will store it unchanged.
pub fn bandwidth(limit: u32, step: u32, least: u32, granularity: u32) -> u32 {
    let granularity = granularity.max(1);
    ((limit >> step) / granularity * granularity).max(least.max(1).next_multiple_of(granularity))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_halves_down_to_the_least_and_avoids_the_ways_of_devices() {
        assert_eq!([0, 1, 2].map(|step| ways(0xfffff, 0xc0001, 2, 25, step)), [0x3e, 0x6, 0x6]);
        assert_eq!(rest(0xfffff, 0x3e, 1), 0xfffc0);
        assert_eq!(rest(0xff, 0xff, 1), 0xff);
        assert_eq!([0, 1, 2].map(|step| bandwidth(55, step, 10, 10)), [50, 20, 10]);
    }
}
