//! Packs tiles into resctrl's few classes: which functions get a class, and which ways it has.

use std::time::Duration;

use manx_types::masks;

/// Moving a function's threads is slow, so a class is taken only from one that has gone quiet.
const QUIET: Duration = Duration::from_secs(1);

/// Updates the functions that have a class of their own, given how long each has been unused.
/// Those that stay keep their order, and so their ways.
pub fn choose_holders(holders: &mut Vec<u64>, functions: &[(u64, Duration)], classes: usize) {
    let unused = |id: u64| functions.iter().find(|it| it.0 == id).map(|it| it.1);
    holders.retain(|&id| unused(id).is_some());
    let least_recent =
        |holders: &[u64]| (0..holders.len()).max_by_key(|&index| unused(holders[index]));
    while let Some(index) = least_recent(holders).filter(|_| holders.len() > classes) {
        holders.remove(index);
    }
    let mut others = Vec::from_iter(functions.iter().filter(|it| !holders.contains(&it.0)));
    others.sort_by_key(|it| it.1);
    for &(id, since) in others {
        match least_recent(holders) {
            _ if holders.len() < classes => holders.push(id),
            Some(index) if unused(holders[index]) > Some(since + QUIET) => holders[index] = id,
            _ => return,
        }
    }
}

#[derive(Debug, Eq, PartialEq)]
pub struct Packing {
    pub tiles: Vec<u32>,
    /// For the class that the other functions share.
    pub shared: u32,
}

/// Places tiles of these widths in a run. `others` are the widths of those without a class.
///
/// The functions with a class and those without each get ways in proportion to their widths, so a
/// few holders never squeeze many others. Tiles overlap only when their part is too narrow.
pub fn pack(run: u32, least: u32, widths: &[u32], others: &[u32]) -> Packing {
    let all = run.count_ones();
    let fit = |width: &u32| (*width).max(least).clamp(1, all);
    let measure = |widths: &[u32]| {
        (widths.iter().map(fit).sum::<u32>(), widths.iter().map(fit).max().unwrap_or(0))
    };
    let ((asked, widest), (asked_by_others, widest_other)) = (measure(widths), measure(others));
    let side = (all * asked / (asked + asked_by_others).max(1)).min(asked).max(widest);
    let own = masks::bottom(run, side);

    let mut tiles: Vec<u32> = Vec::new();
    for width in widths {
        let overlap = |window: &u32| tiles.iter().map(|it| (it & window).count_ones()).sum::<u32>();
        tiles.push(masks::windows(own, fit(width)).min_by_key(overlap).unwrap_or(run));
    }
    let shared_width = (all - side).max(widest_other).max(fit(&1));
    Packing { tiles, shared: masks::windows(run, shared_width).last().unwrap_or(run) }
}

/// A tile's ways for code and for data. They are the same if either part would be under `least`.
pub fn split(tile: u32, code_ways: u32, least: u32) -> [u32; 2] {
    let code = masks::bottom(tile, if code_ways == 0 { 0 } else { code_ways.max(least) });
    let data = tile & !code;
    if code == 0 || data.count_ones() < least.max(1) { [tile; 2] } else { [code, data] }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn tiles_that_fit_lie_side_by_side_and_the_others_get_the_rest() {
        let packing = pack(0xfff0, 1, &[2, 1, 3], &[2]);
        assert_eq!(packing, Packing { tiles: vec![0x30, 0x40, 0x380], shared: 0xfc00 });
    }

    #[test]
    fn a_crowd_without_classes_keeps_its_share() {
        assert_eq!(pack(0xffff, 1, &[2; 4], &[2; 28]).shared, 0xfffc);
    }

    #[test]
    fn a_class_passes_from_a_quiet_function_and_not_between_busy_ones() {
        let unused = |ms: [u64; 3]| Vec::from_iter((1..).zip(ms.map(Duration::from_millis)));
        let mut holders = Vec::new();
        choose_holders(&mut holders, &unused([5, 0, 9]), 2);
        choose_holders(&mut holders, &unused([300, 200, 0]), 2);
        assert_eq!(holders, [2, 1]);
        choose_holders(&mut holders, &unused([0, 2000, 0]), 2);
        assert_eq!(holders, [3, 1]);
        choose_holders(&mut holders, &unused([0, 0, 7]), 1);
        assert_eq!(holders, [1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]
        #[test]
        fn every_mask_is_a_run_that_is_wide_enough_and_inside_the_whole(
            (first, all, least) in (0..12_u32, 2..=20_u32, 0..=2_u32),
            widths in prop::collection::vec(0..40_u32, 0..16),
            others in prop::collection::vec(0..40_u32, 0..64),
            code_ways in 0..8_u32,
        ) {
            let run = masks::low(all) << first;
            let Packing { tiles, shared } = pack(run, least, &widths, &others);
            for (tile, width) in tiles.iter().zip(&widths) {
                prop_assert!(tile.count_ones() >= all.min(*width));
            }
            for mask in tiles.into_iter().chain([shared]).flat_map(|it| split(it, code_ways, least)) {
                prop_assert!(mask & !run == 0 && mask.count_ones() >= least.max(1));
                prop_assert!(((mask >> mask.trailing_zeros()) + 1).is_power_of_two());
            }
        }
    }
}
