//! When a periodic trigger fires.

use cronexpr::Crontab;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const MINUTE_MS: i64 = 60_000;
const MAX_CRON_BYTES: usize = 512;
/// Ends the search for a time that is always skipped, after about eight years.
const MAX_CLOCK_CHANGES: usize = 16;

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
    /// One firing, at the start time.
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
                Cron::parse(expression, TimeZone::get(timezone).ok()?).ok()?.next_after(after)?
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
    /// In UTC, and read as a clock in `zone`. The parser's own search never gets past a change of
    /// clocks by half an hour.
    minutes: Crontab,
    zone: TimeZone,
    /// Neither the hour nor the minute is a wildcard.
    is_fixed: bool,
}

/// The parser takes no leading zeros, and no range that ends in Sunday's name.
fn normalised(field: &str) -> String {
    let upper = field.to_ascii_uppercase().replace("-SUN", "-7");
    let words = upper.split_inclusive([',', '-', '/']).map(|word| {
        let digits = word.chars().take_while(char::is_ascii_digit).count();
        let zeros = word.chars().take_while(|&character| character == '0').count();
        &word[zeros.min(digits.saturating_sub(1))..]
    });
    words.collect()
}

fn at(epoch_ms: i64) -> Option<Timestamp> {
    Timestamp::from_millisecond(epoch_ms).ok()
}

impl Cron {
    pub fn parse(expression: &str, zone: TimeZone) -> Result<Self, String> {
        let spelt_out = match expression.trim() {
            "@hourly" => "0 * * * *",
            "@daily" | "@midnight" => "0 0 * * *",
            "@weekly" => "0 0 * * 0",
            "@monthly" => "0 0 1 * *",
            "@yearly" | "@annually" => "0 0 1 1 *",
            _ if expression.len() > MAX_CRON_BYTES => return Err("it is too long".into()),
            _ => expression,
        };
        let fields: Vec<_> = spelt_out.split_whitespace().map(normalised).collect();
        let (seconds, rest) = match fields.len() {
            5 => ("0", &fields[..]),
            6 => (fields[0].as_str(), &fields[1..]),
            count => return Err(format!("it has {count} fields, and needs 5, or 6 with seconds")),
        };
        // An error quotes the text, points into it, and gives the cause.
        let parse = |text: String| {
            cronexpr::parse_crontab(&text).map_err(|error| {
                let message = error.to_string();
                let (before, cause) = message.rsplit_once('^').unwrap_or(("", &message));
                let column = before.rsplit('\n').next().unwrap_or_default().len();
                let index = text.get(..column).unwrap_or_default().matches(' ').count();
                format!("in {:?}, {}", text.split(' ').nth(index).unwrap_or_default(), cause.trim())
            })
        };
        let is_fixed = !rest[..2].iter().any(|field| field.starts_with('*'));
        Ok(Self {
            seconds: parse(format!("{seconds} * * * * UTC"))?,
            minutes: parse(format!("{} UTC", rest.join(" ")))?,
            zone,
            is_fixed,
        })
    }

    fn minute_after(&self, epoch_ms: i64) -> Option<i64> {
        if self.is_fixed { self.fixed_minute_after(epoch_ms) } else { self.shown_after(epoch_ms) }
    }

    /// The next time that the local clock shows a matching minute, even for a second time.
    fn shown_after(&self, mut epoch_ms: i64) -> Option<i64> {
        let mut offset = self.zone.to_offset(at(epoch_ms)?);
        let mut changes = self.zone.following(at(epoch_ms)?);
        for _ in 0..MAX_CLOCK_CHANGES {
            let offset_ms = i64::from(offset.seconds()) * 1000;
            let shown = self.minutes.find_next(at(epoch_ms + offset_ms)?).ok()?;
            let next = shown.timestamp().as_millisecond() - offset_ms;
            let change = changes.next().filter(|it| it.timestamp().as_millisecond() <= next);
            let Some(change) = change else { return Some(next) };
            (epoch_ms, offset) = (change.timestamp().as_millisecond() - 1, change.offset());
        }
        None
    }

    /// As in Debian's cron, a fixed time comes once on the days that clocks change.
    fn fixed_minute_after(&self, epoch_ms: i64) -> Option<i64> {
        let zone = &self.zone;
        let mut clock = TimeZone::UTC.to_timestamp(zone.to_datetime(at(epoch_ms)?)).ok()?;
        loop {
            let next = self.minutes.find_next(clock).ok()?;
            let real = zone.to_timestamp(next.datetime()).ok()?.as_millisecond();
            if real > epoch_ms {
                return Some(real);
            }
            clock = next.timestamp();
        }
    }

    pub fn next_after(&self, epoch_ms: i64) -> Option<i64> {
        let second_after = |second: i64| {
            Some(self.seconds.find_next(at(second * MINUTE_MS)?).ok()?.timestamp().as_second() / 60)
        };
        let minute = epoch_ms - epoch_ms.rem_euclid(MINUTE_MS);
        let second = second_after((epoch_ms - minute) / 1000)?;
        if second < 60 && self.minute_after(minute - MINUTE_MS)? == minute {
            return Some(minute + second * 1000);
        }
        Some(self.minute_after(minute)? + (second_after(59)? - 60) * 1000)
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
            ("00 05 03 * * SAT-SUN", "2027-01-02T10:00:00Z", "2027-01-03T03:05:00Z"),
            ("@daily", "2027-01-01T10:00:00Z", "2027-01-02T00:00:00Z"),
            ("0 0 29 2 *", "2027-01-01T10:00:00Z", "2028-02-29T00:00:00Z"),
        ] {
            let found = Cron::parse(expression, TimeZone::UTC).unwrap().next_after(epoch_ms(after));
            assert_eq!(found, Some(epoch_ms(next)), "{expression}");
        }
        assert_eq!(Cron::parse("0 0 30 2 *", TimeZone::UTC).unwrap().next_after(0), None);
    }

    #[test]
    fn a_daily_job_comes_once_when_clocks_change_and_an_hourly_one_every_hour() {
        for (expression, after, next) in [
            ("30 2 * * *", "2027-03-27T12:00:00Z", "2027-03-28T01:30:00Z"),
            ("30 2 * * *", "2027-10-30T12:00:00Z", "2027-10-31T00:30:00Z"),
            ("30 2 * * *", "2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"),
            ("30 2 * * *", "2027-10-31T01:10:00Z", "2027-11-01T01:30:00Z"),
            ("30 * * * *", "2027-10-31T00:30:00Z", "2027-10-31T01:30:00Z"),
        ] {
            let cron = Cron::parse(expression, TimeZone::get("Europe/Oslo").unwrap()).unwrap();
            assert_eq!(cron.next_after(epoch_ms(after)), Some(epoch_ms(next)), "{after}");
        }
    }

    #[test]
    fn the_search_passes_a_half_hour_change_and_gives_up_on_a_time_that_is_always_skipped() {
        let next = |expression, zone, after| {
            let cron = Cron::parse(expression, TimeZone::get(zone).unwrap()).unwrap();
            cron.next_after(epoch_ms(after))
        };
        let found = next("* 5 * * *", "Australia/Lord_Howe", "2027-04-03T12:00:00Z");
        assert_eq!(found, Some(epoch_ms("2027-04-03T18:30:00Z")));
        assert_eq!(next("* 2 * 3 0L", "Europe/Oslo", "2027-01-01T00:00:00Z"), None);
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

    #[test]
    fn fuzzed_cron_expressions_that_pass_come_later_or_never() {
        let seeds = ["*/20 05 03 * * SAT-SUN", "0,30 1-5/2 L jan-dec *", "0 0 15W * 5#3", "@daily"];
        let now = epoch_ms("2027-03-28T00:59:59Z");
        manx_mutate::text(&seeds, |text| {
            let cron = Cron::parse(text, TimeZone::get("Europe/Oslo").unwrap());
            assert!(cron.iter().filter_map(|it| it.next_after(now)).all(|next| next > now));
            cron.is_ok()
        });
    }
}
