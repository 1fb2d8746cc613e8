//! Each action's latency over the last few minutes, for the dashboard, and its totals.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use faas_types::activation::{Measures, Status};
use faas_types::name::FullName;
use parking_lot::Mutex;
use serde::Serialize;

pub const SLOT_MS: u64 = 5000;
pub const SPAN_MS: u64 = 600_000;
/// Past this, actions that have been quiet for the whole span make room.
const MAX_ACTIONS: usize = 10_000;
/// A percentile is the middle of its bucket, so it is within 4.5%.
const BUCKETS_PER_DOUBLING: f64 = 8.0;
/// From a microsecond to over an hour.
const BUCKETS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Point {
    /// When its slot begins, in milliseconds since 1970.
    pub time: u64,
    pub calls: u32,
    pub errors: u32,
    pub p50_us: f64,
    pub p99_us: f64,
}

/// Totals, whose growth over some time describes an action's calls.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Profile {
    calls: u64,
    running_seconds: f64,
    running_squares: f64,
    blocked_seconds: f64,
}

/// What an action's calls have cost, and how they have kept to its target.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// The calls whose energy was estimated.
    pub calls: u64,
    pub joules: f64,
    pub met: u64,
    pub missed: u64,
}

#[derive(Debug)]
struct Slot {
    time: u64,
    errors: u32,
    counts: Box<[u32; BUCKETS]>,
}

#[derive(Debug)]
struct Series {
    closed: VecDeque<Point>,
    open: Slot,
    profile: Profile,
    tally: Tally,
}

#[derive(Debug, Default)]
struct Table {
    by_action: HashMap<FullName, Series>,
    swept_slot: u64,
    /// Missed targets, of all actions.
    missed: u64,
}

#[derive(Debug, Default)]
pub struct History(Mutex<Table>);

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "saturation is meant")]
fn bucket_of(latency: Duration) -> usize {
    (((latency.as_secs_f64() * 1e6).log2() * BUCKETS_PER_DOUBLING) as usize).min(BUCKETS - 1)
}

impl Slot {
    fn new(time: u64) -> Self {
        Self { time, errors: 0, counts: Box::new([0; BUCKETS]) }
    }

    fn point(&self) -> Point {
        let calls: u32 = self.counts.iter().sum();
        let percentile = |share: f64| {
            let mut seen = 0;
            let reaches = |count: &u32| {
                seen += count;
                f64::from(seen) >= share * f64::from(calls)
            };
            let bucket = self.counts.iter().position(reaches).unwrap_or(0);
            ((bucket as f64 + 0.5) / BUCKETS_PER_DOUBLING).exp2().round()
        };
        let (p50_us, p99_us) = (percentile(0.5), percentile(0.99));
        Point { time: self.time, calls, errors: self.errors, p50_us, p99_us }
    }
}

impl Series {
    fn add(&mut self, call: &Measures) {
        self.open.counts[bucket_of(call.latency())] += 1;
        self.open.errors += u32::from(call.status != Status::Success);
        let (tally, times) = (&mut self.tally, call.times);
        tally.calls += u64::from(call.joules.is_some());
        tally.joules += call.joules.unwrap_or_default();
        tally.met += u64::from(call.met_target == Some(true));
        tally.missed += u64::from(call.met_target == Some(false));
        let (profile, running) = (&mut self.profile, times.running.as_secs_f64());
        profile.calls += 1;
        profile.running_seconds += running;
        profile.running_squares += running * running;
        profile.blocked_seconds += times.blocked.as_secs_f64();
    }
}

impl History {
    pub fn add(&self, action: &FullName, epoch_ms: u64, calls: &[Measures]) {
        let (time, table) = (epoch_ms - epoch_ms % SLOT_MS, &mut *self.0.lock());
        let is_recent = |earlier: u64| earlier + SPAN_MS > time;
        if table.by_action.len() >= MAX_ACTIONS && table.swept_slot != time {
            table.by_action.retain(|_, series| is_recent(series.open.time));
            table.swept_slot = time;
        }
        table.missed += calls.iter().filter(|it| it.met_target == Some(false)).count() as u64;
        let has_room = table.by_action.len() < MAX_ACTIONS;
        let series = match table.by_action.get_mut(action) {
            Some(series) => series,
            None if has_room => {
                let series = Series {
                    closed: VecDeque::new(),
                    open: Slot::new(time),
                    profile: Profile::default(),
                    tally: Tally::default(),
                };
                table.by_action.entry(action.clone()).or_insert(series)
            }
            None => return,
        };
        if time != series.open.time {
            series.closed.push_back(std::mem::replace(&mut series.open, Slot::new(time)).point());
            // Later ones are from before the clock was set back.
            series.closed.retain(|point| is_recent(point.time) && point.time < time);
        }
        calls.iter().for_each(|call| series.add(call));
    }

    pub fn profiles(&self) -> Vec<(FullName, Profile)> {
        let by_action = &self.0.lock().by_action;
        by_action.iter().map(|(name, series)| (name.clone(), series.profile)).collect()
    }

    pub fn tallies(&self) -> Vec<(FullName, Tally)> {
        self.0.lock().by_action.iter().map(|(name, series)| (name.clone(), series.tally)).collect()
    }

    pub fn missed(&self) -> u64 {
        self.0.lock().missed
    }

    /// In the latest slot: an action's, or else the worst. It is zero if there have been no calls.
    pub fn recent_p99_us(&self, action: Option<&FullName>, now_epoch_ms: u64) -> f64 {
        let recent = |series: &Series| {
            let is_recent = now_epoch_ms < series.open.time + SLOT_MS + SLOT_MS / 2;
            if is_recent { series.open.point().p99_us } else { 0.0 }
        };
        let by_action = &self.0.lock().by_action;
        match action {
            Some(action) => by_action.get(action).map_or(0.0, recent),
            None => by_action.values().map(recent).fold(0.0, f64::max),
        }
    }

    pub fn forget(&self, action: &FullName) {
        self.0.lock().by_action.remove(action);
    }

    pub fn last_slot(&self, action: &FullName) -> Option<u64> {
        self.0.lock().by_action.get(action).map(|series| series.open.time)
    }

    /// Oldest first. Slots with no calls are left out.
    pub fn points(&self, action: &FullName, now_epoch_ms: u64) -> Vec<Point> {
        let table = self.0.lock();
        let Some(series) = table.by_action.get(action) else { return Vec::new() };
        let all = series.closed.iter().copied().chain([series.open.point()]);
        all.filter(|point| point.time + SPAN_MS > now_epoch_ms).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_slot_has_its_own_percentiles_until_the_span_has_passed() {
        let (history, action) = (History::default(), FullName::new("guest", "a"));
        let call = |ms| {
            let status = if ms > 97 { Status::DeveloperError } else { Status::Success };
            let outcome = faas_types::activation::Outcome::error(status, "");
            Measures { init: Some(Duration::from_millis(ms)), ..Measures::of(&outcome) }
        };
        history.add(&action, 0, &Vec::from_iter((1..=100).map(call)));
        history.add(&action, SLOT_MS, &[call(0)]);
        let [first, second] = history.points(&action, SLOT_MS)[..] else { panic!("two slots") };
        assert_eq!((first.calls, first.errors, second.calls), (100, 3, 1));
        assert!((first.p50_us / 50_000.0 - 1.0).abs() < 0.045);
        assert!((first.p99_us / 99_000.0 - 1.0).abs() < 0.045);
        assert_eq!(history.points(&action, SPAN_MS), [second]);
    }
}
