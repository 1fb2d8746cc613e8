//! Divides a server's whole cores into pools by frequency.

use std::cmp::Reverse;

/// A demand for less than this share of a unit gets no pool, and is served by boosting calls.
const WORTH_A_UNIT: f64 = 0.25;

/// The work that can run at one level and no slower, in threads kept busy at the top frequency.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub work: f64,
    /// The part of that work which scales with frequency.
    pub sensitive: f64,
}

/// Threads that share a clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unit {
    pub threads: usize,
    pub level: usize,
}

/// Sets each unit's level, so that no more than `fill` of the threads' time is needed. `demands`
/// and `slowness` are by level.
///
/// Power is convex in frequency, so when the slowest levels lack the capacity, all work is raised
/// to one floor, which is a mix of two neighbouring levels.
pub fn divide(units: &mut [Unit], demands: &[Demand], slowness: &[f64], fill: f64) {
    let threads = units.iter().map(|unit| unit.threads).sum::<usize>() as f64;
    let need = |level: usize, floor: usize| {
        (demands[level].work + demands[level].sensitive * slowness[level.max(floor)]) / fill
    };
    let top = demands.len() - 1;
    let total = |floor| (0..=top).map(|level| need(level, floor)).sum::<f64>();
    let fitting = (0..=top).find(|&floor| total(floor) <= threads);
    let floor = fitting.unwrap_or(top);
    let below = fitting.and_then(|floor| floor.checked_sub(1)).map_or(0.0, |lower| {
        let share = (threads - total(floor)) / (total(lower) - total(floor));
        share * (0..floor).map(|level| need(level, lower)).sum::<f64>()
    });
    let at_least = |level: usize| match level {
        _ if level > floor => (level..=top).map(|level| need(level, floor)).sum(),
        _ if level == floor => threads - below,
        _ => threads,
    };

    // Units keep their order of speed, so that few change.
    let mut order = Vec::from_iter(units);
    order.sort_by_key(|unit| Reverse(unit.level));
    let (mut level, mut given) = (top, 0.0);
    for unit in order {
        let size = unit.threads as f64;
        while level > 0 && at_least(level) < given + WORTH_A_UNIT * size {
            level -= 1;
        }
        (unit.level, given) = (level, given + size);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn levels(before: [usize; 4], work: [f64; 3]) -> [usize; 4] {
        let mut units = before.map(|level| Unit { threads: 2, level });
        divide(
            &mut units,
            &work.map(|work| Demand { work, sensitive: work }),
            &[2.0, 0.5, 0.0],
            1.0,
        );
        units.map(|unit| unit.level)
    }

    #[test]
    fn spare_cores_are_slow_and_only_a_real_demand_gets_a_fast_pool() {
        assert_eq!(levels([2; 4], [0.0; 3]), [0; 4]);
        assert_eq!(levels([2; 4], [1.0, 0.0, 0.1]), [0; 4]);
        assert_eq!(levels([0, 0, 1, 0], [1.0, 0.0, 1.5]), [0, 0, 2, 0]);
    }

    #[test]
    fn load_raises_the_floor_until_the_work_fits() {
        assert_eq!(levels([0; 4], [4.0, 0.0, 0.0]), [1, 1, 0, 0]);
        assert_eq!(levels([0; 4], [5.3, 0.0, 0.0]), [1; 4]);
        assert_eq!(levels([0; 4], [9.0, 0.0, 0.0]), [2; 4]);
    }
}
