//! Times of the week, and weekly schedules.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const DAY_SECONDS: u32 = 86_400;
pub const WEEK_SECONDS: u32 = 7 * DAY_SECONDS;
const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const MAX_SCHEDULE_BYTES: usize = 100;

/// Seconds since Monday began, in local time.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct WeekTime(u32);

impl WeekTime {
    pub fn new(seconds: u32) -> Self {
        Self(seconds % WEEK_SECONDS)
    }

    pub fn seconds(self) -> u32 {
        self.0
    }

    pub fn after(self, seconds: u32) -> Self {
        Self::new(self.0 + seconds % WEEK_SECONDS)
    }

    /// How long it is since `earlier` last came round.
    fn since(self, earlier: Self) -> u32 {
        (self.0 + WEEK_SECONDS - earlier.0) % WEEK_SECONDS
    }
}

impl fmt::Display for WeekTime {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (day, minutes) = (DAYS[(self.0 / DAY_SECONDS) as usize], self.0 % DAY_SECONDS / 60);
        write!(formatter, "{} {:02}:{:02}", &day[..3], minutes / 60, minutes % 60)
    }
}

/// Such as `mon-fri 09:00-10:00`. A span that ends before it starts runs past midnight.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Schedule {
    text: String,
    starts: Vec<WeekTime>,
    seconds: u32,
}

impl Schedule {
    pub fn weekly_seconds(&self) -> u32 {
        self.starts.iter().map(|_| self.seconds).sum()
    }

    /// Seconds until the schedule is next active. Zero while it is active.
    pub fn starts_in(&self, at: WeekTime) -> u32 {
        let wait = |start: &WeekTime| match at.since(*start) {
            into if into < self.seconds => 0,
            into => WEEK_SECONDS - into,
        };
        self.starts.iter().map(wait).min().unwrap_or(WEEK_SECONDS)
    }

    /// How much of the next `span` seconds it is on, for a span of up to a week.
    pub fn seconds_within(&self, at: WeekTime, span: u32) -> u32 {
        let each = self.starts.iter().map(|&start| {
            let into = at.since(start);
            let running = self.seconds.saturating_sub(into).min(span);
            running + span.saturating_sub(WEEK_SECONDS - into).min(self.seconds)
        });
        each.sum()
    }

    /// A time at which both are on.
    pub fn overlap(&self, other: &Self) -> Option<WeekTime> {
        let mut starts = self.starts.iter().chain(&other.starts).copied();
        starts.find(|&at| self.starts_in(at) == 0 && other.starts_in(at) == 0)
    }

    /// Times at which it is on, no more than `every` seconds apart.
    pub fn times(&self, every: usize) -> impl Iterator<Item = WeekTime> {
        let offsets = (0..self.seconds).step_by(every);
        self.starts.iter().flat_map(move |start| offsets.clone().map(|by| start.after(by)))
    }
}

fn day(name: &str) -> Result<usize, String> {
    let found = DAYS.iter().position(|day| name.len() >= 3 && day.starts_with(name));
    found.ok_or_else(|| format!("{name:?} is not a day"))
}

fn days(text: &str) -> Result<[bool; 7], String> {
    let mut chosen = [text.is_empty() || text == "daily"; 7];
    for part in text.split([',', ' ']).filter(|part| !["", "daily"].contains(part)) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (day(first)?, day(last)?);
        (0..=(last + 7 - first) % 7).for_each(|step| chosen[(first + step) % 7] = true);
    }
    if chosen.contains(&true) { Ok(chosen) } else { Err("it names no day".into()) }
}

fn time_of_day(text: &str) -> Result<u32, String> {
    let parts = text.split(':').map(|part| part.parse::<u8>().ok().map(u32::from));
    match parts.collect::<Option<Vec<_>>>().as_deref() {
        Some([24, 0]) => Ok(DAY_SECONDS),
        Some(&[hour @ ..24, minute @ ..60]) => Ok(hour * 3600 + minute * 60),
        Some(&[hour @ ..24, minute @ ..60, second @ ..60]) => {
            Ok(hour * 3600 + minute * 60 + second)
        }
        _ => Err(format!("{text:?} is not a time of day")),
    }
}

fn parse(text: &str) -> Result<Schedule, String> {
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    let plain = words.to_lowercase().replace('–', "-").replace(" -", "-").replace("- ", "-");
    let (named, span) = plain.rsplit_once(' ').unwrap_or(("", &plain));
    let (start, end) = span.split_once('-').ok_or("it has no span of time")?;
    let (chosen, start, end) = (days(named)?, time_of_day(start)?, time_of_day(end)?);
    let seconds = if end < start { end + DAY_SECONDS - start } else { end - start };
    if seconds == 0 {
        return Err("it ends as it starts".into());
    }
    let starts = (0..).zip(chosen).filter(|&(_, is_chosen)| is_chosen);
    let starts = starts.map(|(day, _)| WeekTime::new(day * DAY_SECONDS + start)).collect();
    Ok(Schedule { text: words, starts, seconds })
}

impl FromStr for Schedule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_SCHEDULE_BYTES {
            return Err(format!("a schedule may be {MAX_SCHEDULE_BYTES} bytes at most"));
        }
        parse(text).map_err(|why| {
            format!("{text:?} is no schedule, since {why}; write one like \"mon-fri 09:00-10:00\"")
        })
    }
}

impl TryFrom<String> for Schedule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Schedule> for String {
    fn from(schedule: Schedule) -> Self {
        schedule.text
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn schedule(text: &str) -> Schedule {
        text.parse().unwrap()
    }

    #[test]
    fn a_span_past_midnight_on_sunday_runs_into_monday() {
        let late = schedule("Sunday 23:00 – 01:00");
        assert_eq!((late.weekly_seconds(), late.starts_in(WeekTime::new(1800))), (7200, 0));
        assert_eq!(late.overlap(&schedule("mon-fri 00:30-02:00")), Some(WeekTime::new(1800)));
        assert_eq!(late.overlap(&schedule("mon-fri 01:00-02:00")), None);
        assert_eq!(schedule("fri-mon, wed 00:00-24:00").weekly_seconds(), 5 * DAY_SECONDS);
    }

    proptest! {
        #[test]
        fn the_time_on_within_a_span_is_what_counting_gives(
            start in 0..24_u32, length in 1..24_u32, at in 0..168_u32, hours in 0..=168_u32,
        ) {
            let it = schedule(&format!("tue,fri-sun {start}:00-{}:00", (start + length) % 24));
            let at = WeekTime::new(at * 3600);
            let on = (0..hours).filter(|hour| it.starts_in(at.after(hour * 3600)) == 0);
            prop_assert_eq!(it.seconds_within(at, hours * 3600), on.map(|_| 3600).sum::<u32>());
        }
    }

    #[test]
    fn fuzzed_schedules_that_pass_are_on_for_part_of_a_week() {
        manx_mutate::text(&["fri-mon, wed 00:00-24:00", "Sunday 23:00:30 – 01:00"], |text| {
            let found = text.parse::<Schedule>();
            assert!(found.iter().all(|it| (1..=WEEK_SECONDS).contains(&it.weekly_seconds())));
            found.is_ok()
        });
    }
}
