//! Decides which workloads a round inspects, so that its cost does not grow with their number.
//!
//! To inspect a workload is to list its threads, and to read their settings and its cgroup's.

/// What a round may spend on taking turns, and again on workloads that have changed. The unit is
/// the cost of reading one small file, which is about 10 µs.
const BUDGET: usize = 160;
/// What a round may spend on reading how much CPU time the workloads have used.
pub(super) const METERING_BUDGET: usize = 48;
/// While someone watches the status, turns come this many times as often.
const WATCHED_SPEED: usize = 3;

#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Need {
    /// Nothing is known to have changed, but others may overwrite a setting at any time.
    InTurn,
    /// It has new threads, or the last inspection left something to confirm.
    Soon,
    #[default]
    Now,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Turn {
    pub need: Need,
    /// Rounds since the last inspection.
    pub waited: usize,
    /// In the unit of [`BUDGET`].
    pub cost: usize,
}

impl Turn {
    pub fn ask(&mut self, need: Need) {
        self.need = self.need.max(need);
    }
}

fn scaled(budget: usize, is_watched: bool) -> usize {
    if is_watched { budget * WATCHED_SPEED } else { budget }
}

/// The number of rounds over which work of that cost is spread.
pub(super) fn lap(cost: usize, budget: usize, is_watched: bool) -> usize {
    cost.div_ceil(scaled(budget, is_watched)).max(1)
}

/// The indexes of the workloads that are to be inspected in round number `round`.
pub(super) fn due(turns: &[Turn], round: usize, is_watched: bool) -> Vec<usize> {
    let lap = lap(turns.iter().map(|turn| turn.cost).sum(), BUDGET, is_watched);
    let changed = turns.iter().filter(|turn| turn.need == Need::Soon).count();
    let is_due = |&index: &usize| {
        let turn = turns[index];
        // A lap whose length keeps changing could skip a workload for ever.
        let is_its_turn = (round + index) % lap == 0 || turn.waited >= lap * 2 * WATCHED_SPEED;
        // Changed workloads share their budget equally, so one that always forks delays no other.
        let is_affordable = turn.waited * scaled(BUDGET, is_watched) >= turn.cost * changed;
        is_its_turn || turn.need == Need::Now || turn.need == Need::Soon && is_affordable
    };
    (0..turns.len()).filter(is_due).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quiet(cost: usize) -> Turn {
        Turn { need: Need::InTurn, waited: 0, cost }
    }

    /// What each round inspects, if the workloads that `forks` picks have new threads in that round.
    fn run(
        mut turns: Vec<Turn>,
        rounds: usize,
        forks: fn(usize, usize) -> bool,
    ) -> Vec<Vec<usize>> {
        let run_round = |round| {
            for (index, turn) in turns.iter_mut().enumerate() {
                turn.waited += 1;
                turn.ask(if forks(round, index) { Need::Soon } else { Need::InTurn });
            }
            let due = due(&turns, round, false);
            due.iter().for_each(|&index| turns[index] = quiet(turns[index].cost));
            due
        };
        (0..rounds).map(run_round).collect()
    }

    #[test]
    fn a_few_workloads_are_all_inspected_in_every_round() {
        assert_eq!(run(vec![quiet(30); 4], 3, |_, _| false), [[0, 1, 2, 3]; 3]);
    }

    #[test]
    fn hundreds_take_turns_within_the_budget() {
        let rounds = run(vec![quiet(32); 500], 100, |_, _| false);
        assert!(rounds.iter().all(|due| due.len() * 32 <= BUDGET));
        let mut inspected = rounds.concat();
        inspected.sort_unstable();
        assert_eq!(inspected, Vec::from_iter(0..500));
    }

    #[test]
    fn a_change_is_inspected_at_once_beside_a_huge_workload_that_always_forks() {
        let turns = [vec![quiet(3000)], vec![quiet(32); 500]].concat();
        let rounds = run(turns, 100, |round, index| index == 0 || (round, index) == (50, 7));
        assert!(rounds[50].contains(&7));
        assert!((4..=7).contains(&rounds.iter().filter(|due| due.contains(&0)).count()));
    }

    #[test]
    fn the_cost_is_bounded_when_every_workload_forks() {
        let inspections = run(vec![quiet(32); 500], 1000, |_, _| true).concat().len();
        assert!(inspections * 32 <= 1000 * 2 * BUDGET);
    }
}
