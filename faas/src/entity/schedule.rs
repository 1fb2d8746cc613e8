//! When a periodic trigger fires.

use cronexpr::Crontab;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const MINUTE_MS: i64 = 60_000;
const MAX_CRON_BYTES: usize = 512;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Schedule {
    pub times: Times,
    /// No firing is earlier. An interval counts from it.
    pub start_epoch_ms: i64,
    pub stop_epoch_ms: Option<i64>,
    /// Firings left, if they are limited.
    pub remaining: Option<u64>,
    /// A JSON object.
    pub payload: Box<RawValue>,
    pub is_paused: bool,
    pub afterwards: Afterwards,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Times {
    Cron {
        expression: String,
        timezone: String,
    },
    Interval {
        minutes: u32,
    },
    /// At the start.
    Once,
}

/// What is deleted after the last firing.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Afterwards {
    Nothing,
    Trigger,
    TriggerAndRules,
}

impl Schedule {
    /// The first firing later than `epoch_ms`. A single firing stays due until it has happened.
    pub fn next_after(&self, epoch_ms: i64) -> Option<i64> {
        if self.is_paused || self.remaining == Some(0) {
            return None;
        }
        let after = epoch_ms.max(self.start_epoch_ms - 1);
        let next = match &self.times {
            Times::Once => self.start_epoch_ms,
            Times::Interval { minutes } => {
                let period = i64::from(*minutes) * MINUTE_MS;
                after + period - (after - self.start_epoch_ms).rem_euclid(period)
            }
            Times::Cron { expression, timezone } => {
                Cron::parse(expression, timezone).ok()?.next_after(after)?
            }
        };
        self.stop_epoch_ms.is_none_or(|stop| next <= stop).then_some(next)
    }
}

/// Five fields as in crontab, or six with the seconds first.
#[derive(Debug)]
pub struct Cron {
    /// Seconds have the range and the syntax of minutes, so they are held as a table's minutes.
    seconds: Crontab,
    minutes: Crontab,
}

impl Cron {
    pub fn parse(expression: &str, timezone: &str) -> Result<Self, String> {
        if jiff::tz::TimeZone::get(timezone).is_err() {
            return Err(format!("{timezone:?} is not a time zone that this machine knows"));
        }
        let fields: Vec<_> = expression.split_whitespace().collect();
        let (seconds, rest) = match fields.len() {
            _ if expression.len() > MAX_CRON_BYTES => return Err("it is too long".into()),
            5 => ("0", &fields[..]),
            6 => (fields[0], &fields[1..]),
            count => return Err(format!("it has {count} fields, and needs 5, or 6 with seconds")),
        };
        let parse = |text: String| {
            cronexpr::parse_crontab(&text).map_err(|error| {
                let text = error.to_string();
                text.rsplit('^').next().unwrap_or_default().trim().to_owned()
            })
        };
        Ok(Self {
            seconds: parse(format!("{seconds} * * * * UTC"))?,
            minutes: parse(format!("{} {timezone}", rest.join(" ").to_ascii_uppercase()))?,
        })
    }

    pub fn next_after(&self, epoch_ms: i64) -> Option<i64> {
        let at = |epoch_ms| Timestamp::from_millisecond(epoch_ms).ok();
        let following = |table: &Crontab, time: Timestamp| {
            Some(table.find_next(time).ok()?.timestamp().as_millisecond())
        };
        let second_after =
            |second: i64| Some(following(&self.seconds, at(second * MINUTE_MS)?)? / MINUTE_MS);
        let minute = epoch_ms - epoch_ms.rem_euclid(MINUTE_MS);
        let before = at(minute)?.checked_sub(SignedDuration::from_mins(1)).ok()?;
        let second = second_after((epoch_ms - minute) / 1000)?;
        if second < 60 && following(&self.minutes, before)? == minute {
            return Some(minute + second * 1000);
        }
        Some(following(&self.minutes, at(minute)?)? + (second_after(59)? - 60) * 1000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epoch_ms(text: &str) -> i64 {
        text.parse::<Timestamp>().unwrap().as_millisecond()
    }

    #[test]
    fn cron_finds_the_next_second_minute_and_day() {
        for (expression, after, next) in [
            ("* * * * *", "2027-01-01T10:00:00Z", "2027-01-01T10:01:00Z"),
            ("*/20 * * * * *", "2027-01-01T10:00:20.5Z", "2027-01-01T10:00:40Z"),
            ("*/20 * * * * *", "2027-01-01T10:00:40Z", "2027-01-01T10:01:00Z"),
            ("15,45 5 * * * *", "2027-01-01T10:00:00Z", "2027-01-01T10:05:15Z"),
            ("0 9 * * mon", "2027-01-01T10:00:00Z", "2027-01-04T09:00:00Z"),
            ("0 0 * * 0", "2027-01-01T10:00:00Z", "2027-01-03T00:00:00Z"),
            ("0 0 29 2 *", "2027-01-01T10:00:00Z", "2028-02-29T00:00:00Z"),
        ] {
            let found = Cron::parse(expression, "UTC").unwrap().next_after(epoch_ms(after));
            assert_eq!(found, Some(epoch_ms(next)), "{expression}");
        }
        assert_eq!(Cron::parse("0 0 30 2 *", "UTC").unwrap().next_after(0), None);
    }

    #[test]
    fn an_interval_counts_from_its_start_and_ends_at_its_stop() {
        let schedule = Schedule {
            times: Times::Interval { minutes: 2 },
            start_epoch_ms: 1000,
            stop_epoch_ms: Some(200_000),
            remaining: None,
            payload: RawValue::from_string("{}".into()).unwrap(),
            is_paused: false,
            afterwards: Afterwards::Nothing,
        };
        let found = [0, 1000, 120_999, 121_000].map(|after| schedule.next_after(after));
        assert_eq!(found, [Some(1000), Some(121_000), Some(121_000), None]);
    }
}
