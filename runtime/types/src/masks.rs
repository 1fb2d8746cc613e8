//! Arithmetic on sets of ways. A run is a mask whose bits are contiguous.

pub fn low(count: u32) -> u32 {
    u32::MAX.checked_shr(u32::BITS.saturating_sub(count)).unwrap_or(0)
}

/// The lowest `count` ways of a run.
pub fn bottom(run: u32, count: u32) -> u32 {
    run & low(count.saturating_add(run.trailing_zeros()))
}

/// Every run of `width` ways inside `within`, lowest first.
pub fn windows(within: u32, width: u32) -> impl Iterator<Item = u32> {
    let shifts = 0..(u32::BITS + 1).saturating_sub(width.max(1));
    shifts.map(move |shift| low(width) << shift).filter(move |window| window & !within == 0)
}

pub fn longest_run(mask: u32) -> u32 {
    (1..=mask.count_ones()).rev().find_map(|width| windows(mask, width).next()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_found_at_either_end_and_in_the_middle() {
        assert_eq!([0, 0b1011_1001, u32::MAX].map(longest_run), [0, 0b11_1000, u32::MAX]);
        assert_eq!(Vec::from_iter(windows(0b1110_0110, 2)), [0b110, 0b110_0000, 0b1100_0000]);
        assert_eq!([0, 2, 9].map(|count| bottom(0b1_1100, count)), [0, 0b1100, 0b1_1100]);
    }
}
