//! The server's power draw over the last week, from which the next week's is predicted.

use serde::{Deserialize, Serialize};

use super::calendar::{DAY_SECONDS, WeekTime};

pub const SLOT_SECONDS: u32 = 300;
const DAY_SLOTS: usize = (DAY_SECONDS / SLOT_SECONDS) as usize;
const WEEK_SLOTS: usize = 7 * DAY_SLOTS;
const WEEKDAYS: usize = 5;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct PowerDraw {
    /// With nothing boosted.
    pub regular_watts: f64,
    /// What every boost that was asked for would have added, granted or not.
    pub wanted_watts: f64,
}

#[derive(Clone, Debug)]
pub struct History {
    /// Monday's first. Each is overwritten a week later.
    slots: Vec<Option<PowerDraw>>,
    /// By time of day: a weekday's, and then a weekend's.
    templates: Vec<[Option<PowerDraw>; 2]>,
    /// The slot that is being filled, its watts times seconds, and those seconds.
    open: (usize, PowerDraw, f64),
}

impl PowerDraw {
    pub fn max(self, other: Self) -> Self {
        Self {
            regular_watts: self.regular_watts.max(other.regular_watts),
            wanted_watts: self.wanted_watts.max(other.wanted_watts),
        }
    }
}

fn slot_of(at: WeekTime) -> usize {
    (at.seconds() / SLOT_SECONDS) as usize
}

/// A median is used so that one odd day, such as a holiday, does not move a prediction.
fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    Some((sorted.get(sorted.len() / 2)? + sorted[(sorted.len() - 1) / 2]) / 2.0)
}

impl Default for History {
    fn default() -> Self {
        Self::of(Vec::new())
    }
}

impl History {
    pub fn of(mut slots: Vec<Option<PowerDraw>>) -> Self {
        slots.resize(WEEK_SLOTS, None);
        let mut history =
            Self { slots, templates: vec![[None; 2]; DAY_SLOTS], open: Default::default() };
        (0..DAY_SLOTS).for_each(|time| history.retemplate(time));
        history
    }

    pub fn slots(&self) -> &[Option<PowerDraw>] {
        &self.slots
    }

    fn retemplate(&mut self, time: usize) {
        self.templates[time] = [0..WEEKDAYS, WEEKDAYS..7].map(|days| {
            let draws = days.filter_map(|day| self.slots[day * DAY_SLOTS + time]);
            Some(PowerDraw {
                regular_watts: median(draws.clone().map(|it| it.regular_watts))?,
                wanted_watts: median(draws.map(|it| it.wanted_watts))?,
            })
        });
    }

    /// Adds a reading that covers `seconds`. True if that completed a slot.
    pub fn record(&mut self, at: WeekTime, draw: PowerDraw, seconds: f64) -> bool {
        let (slot, sums, total) = self.open;
        let closes = slot != slot_of(at) && total > 0.0;
        if closes {
            self.slots[slot] = Some(PowerDraw {
                regular_watts: (sums.regular_watts / total).round(),
                wanted_watts: (sums.wanted_watts / total).round(),
            });
            self.retemplate(slot % DAY_SLOTS);
            self.open = Default::default();
        }
        let (slot, sums, total) = &mut self.open;
        (*slot, *total) = (slot_of(at), *total + seconds);
        sums.regular_watts += draw.regular_watts * seconds;
        sums.wanted_watts += draw.wanted_watts * seconds;
        closes
    }

    /// `None` until that time has been seen on that kind of day.
    pub fn predict(&self, at: WeekTime) -> Option<PowerDraw> {
        let slot = slot_of(at);
        self.templates[slot % DAY_SLOTS][usize::from(slot / DAY_SLOTS >= WEEKDAYS)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weekdays_and_weekends_have_their_own_medians_and_a_holiday_moves_neither() {
        let mut history = History::default();
        let nine = |day: u32| WeekTime::new(day * DAY_SECONDS + 9 * 3600);
        for (day, regular_watts) in (0..).zip([400.0, 410.0, 90.0, 420.0, 405.0, 200.0, 220.0]) {
            history.record(nine(day), PowerDraw { regular_watts, wanted_watts: 50.0 }, 300.0);
        }
        history.record(WeekTime::new(0), PowerDraw::default(), 1.0);
        let regular = |at| history.predict(at).map(|it| it.regular_watts);
        assert_eq!([regular(nine(2)), regular(nine(5))], [Some(405.0), Some(210.0)]);
        assert_eq!(regular(nine(2).after(SLOT_SECONDS)), None);
    }
}
