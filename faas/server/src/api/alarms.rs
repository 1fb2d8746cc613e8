//! The feeds of `/whisk.system/alarms`, through which OpenWhisk's clients make a trigger periodic.

use std::sync::Arc;

use faas_types::action::MAX_PAYLOAD_BYTES;
use faas_types::activation::{Activation, Outcome, Status};
use faas_types::name::FullName;
use faas_types::schedule::{Afterwards, Cron, Schedule, Times};
use faas_types::source::Source;
use faas_types::trigger::Trigger;
use faas_types::{clock, json};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::entities::{find, parse};
use super::error::{ApiError, ApiResult};
use super::invoke;
use super::request::ApiRequest;

pub const SYSTEM_NAMESPACE: &str = "whisk.system";
pub const PACKAGE: &str = "alarms";

/// Numbers and flags often come as strings, and dates as numbers.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a feed's setting must be a string, a whole number or a boolean")]
enum Setting {
    Flag(bool),
    Number(i64),
    Text(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FeedRequest {
    trigger_name: String,
    #[serde(default)]
    lifecycle_event: Event,
    cron: Option<String>,
    timezone: Option<String>,
    minutes: Option<Setting>,
    date: Option<Setting>,
    start_date: Option<Setting>,
    stop_date: Option<Setting>,
    max_triggers: Option<Setting>,
    delete_after_fire: Option<Setting>,
    #[serde(rename = "trigger_payload")]
    payload: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
enum Event {
    #[default]
    Create,
    Read,
    Update,
    Delete,
    Pause,
    Unpause,
}

#[derive(Serialize)]
struct Report<'a> {
    config: Settings<'a>,
    status: State,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Settings<'a> {
    name: &'a str,
    namespace: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cron: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timezone: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    minutes: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    date: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    start_date: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_date: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remaining_triggers: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct State {
    active: bool,
    next_firing: Option<String>,
}

fn invalid(key: &str, problem: impl std::fmt::Display) -> ApiError {
    ApiError::bad_request(format_args!("The feed's parameter '{key}' is not valid: {problem}."))
}

fn format_time(epoch_ms: i64) -> Option<String> {
    Some(Timestamp::from_millisecond(epoch_ms).ok()?.to_string())
}

impl Setting {
    fn text(&self) -> String {
        match self {
            Self::Flag(flag) => flag.to_string(),
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.trim().to_owned(),
        }
    }

    /// A time with no offset is in UTC.
    fn epoch_ms(&self, key: &str) -> ApiResult<i64> {
        let text = self.text();
        let in_utc = |_| TimeZone::UTC.to_timestamp(text.parse()?);
        let as_rfc2822 = |_| Ok::<_, jiff::Error>(jiff::fmt::rfc2822::parse(&text)?.timestamp());
        let in_words =
            |_| TimeZone::UTC.to_timestamp(DateTime::strptime("%B %d, %Y %H:%M:%S", &text)?);
        let time = match text.parse() {
            Ok(epoch_ms) => Timestamp::from_millisecond(epoch_ms),
            Err(_) => {
                text.parse::<Timestamp>().or_else(in_utc).or_else(as_rfc2822).or_else(in_words)
            }
        };
        let advice = "write it like 2030-01-31T09:00:00Z, or in milliseconds since 1970";
        time.map(Timestamp::as_millisecond).map_err(|_| invalid(key, advice))
    }

    fn count(&self, key: &str) -> ApiResult<u32> {
        let count = self.text().parse().ok().filter(|&count| count > 0);
        count.ok_or_else(|| invalid(key, "it must be a whole number above 0"))
    }
}

impl FeedRequest {
    fn times(&self, feed: &str, old: Option<&Times>) -> ApiResult<Times> {
        let missing = |key| invalid(key, "it is missing");
        match (feed, old) {
            ("once", _) if self.date.is_none() && old.is_none() => Err(missing("date")),
            ("once", _) => Ok(Times::Once),
            ("interval", Some(old @ Times::Interval { .. })) if self.minutes.is_none() => {
                Ok(old.clone())
            }
            ("interval", _) => {
                let minutes = self.minutes.as_ref().ok_or_else(|| missing("minutes"))?;
                Ok(Times::Interval { minutes: minutes.count("minutes")? })
            }
            _ => {
                let (old_expression, old_zone) = match old {
                    Some(Times::Cron { expression, timezone }) => (Some(expression), &**timezone),
                    _ => (None, "UTC"),
                };
                let expression = self.cron.as_ref().or(old_expression);
                let expression = expression.ok_or_else(|| missing("cron"))?.clone();
                let timezone = self.timezone.as_deref().unwrap_or(old_zone).to_owned();
                let zone = TimeZone::get(&timezone).map_err(|_| {
                    invalid(
                        "timezone",
                        format_args!("{timezone:?} is not a zone that this machine knows"),
                    )
                })?;
                Cron::parse(&expression, zone).map_err(|problem| invalid("cron", problem))?;
                Ok(Times::Cron { expression, timezone })
            }
        }
    }

    /// Settings that the request leaves out keep their values from `old`.
    fn schedule(&self, feed: &str, old: Option<&Schedule>, now: i64) -> ApiResult<Schedule> {
        let payload = self.payload.as_ref().or(old.map(|old| &old.payload));
        let is_once = feed == "once";
        // A single firing's date and count mean nothing to a periodic one, nor the reverse.
        let old = old.filter(|old| matches!(old.times, Times::Once) == is_once);
        let times = self.times(feed, old.map(|old| &old.times))?;
        let (start_key, start) =
            if is_once { ("date", &self.date) } else { ("startDate", &self.start_date) };
        let start = start.as_ref().map(|date| date.epoch_ms(start_key)).transpose()?;
        if is_once && start.is_some_and(|date| date <= now) {
            return Err(invalid("date", "it must be in the future"));
        }
        let stop = self.stop_date.as_ref().map(|date| date.epoch_ms("stopDate")).transpose()?;
        let remaining = match &self.max_triggers {
            _ if is_once && start.is_some() => Some(1),
            Some(most) if most.text() == "-1" && !is_once => None,
            Some(most) if !is_once => Some(most.count("maxTriggers")?.into()),
            _ => old.and_then(|old| old.remaining),
        };
        let afterwards = match self.delete_after_fire.as_ref().map(Setting::text).as_deref() {
            None => old.map_or(Afterwards::Nothing, |old| old.afterwards),
            Some("false") => Afterwards::Nothing,
            Some("true") => Afterwards::Trigger,
            Some("rules") => Afterwards::TriggerAndRules,
            Some(_) => return Err(invalid("deleteAfterFire", "it must be false, true or rules")),
        };
        let payload = payload.map_or(json::EMPTY, |it| json::boxed("payload", it.get().as_bytes()));
        let schedule = Schedule {
            times,
            start_epoch_ms: start.or(old.map(|old| old.start_epoch_ms)).unwrap_or(now),
            stop_epoch_ms: stop.or(old.and_then(|old| old.stop_epoch_ms)),
            remaining,
            payload: parse(&payload)?,
            is_paused: false,
            afterwards,
        };
        match schedule.next_after(now) {
            Some(_) => Ok(Schedule { is_paused: old.is_some_and(|old| old.is_paused), ..schedule }),
            None => Err(ApiError::bad_request("With these settings the trigger would never fire.")),
        }
    }
}

fn report(trigger: &Trigger, now: i64) -> Report<'_> {
    let (name, namespace) = (&trigger.header.name, &trigger.header.namespace);
    let mut config = Settings { name, namespace, ..Settings::default() };
    if let Some(schedule) = &trigger.schedule {
        config.payload = Some(&schedule.payload);
        config.start_date = format_time(schedule.start_epoch_ms);
        config.stop_date = schedule.stop_epoch_ms.and_then(format_time);
        config.remaining_triggers = schedule.remaining;
        match &schedule.times {
            Times::Cron { expression, timezone } => {
                config.cron = Some(expression);
                config.timezone = Some(timezone);
            }
            Times::Interval { minutes } => config.minutes = Some(*minutes),
            Times::Once => config.date = config.start_date.take(),
        }
    }
    let next = trigger.schedule.as_ref().and_then(|schedule| schedule.next_after(now));
    Report {
        config,
        status: State { active: next.is_some(), next_firing: next.and_then(format_time) },
    }
}

/// The feeds are built in, but a call to one is answered and recorded as an action's would be.
pub(super) async fn call_feed(request: ApiRequest<'_>, feed: &str) -> ApiResult {
    let invoker = request.invoker;
    let catalog = request.catalog();
    let is_blocking = request.query.flag("blocking", false)?;
    let result_only = request.query.flag("result", false)?;
    let body = request.body.read("request", MAX_PAYLOAD_BYTES).await?;
    let feed_request: FeedRequest =
        parse(&json::object(body, |_| ()).map_err(ApiError::malformed)?)?;
    let caller = &request.caller.name;
    let name = FullName::resolve(&feed_request.trigger_name, caller)?;
    if name.namespace != *caller {
        return Err(ApiError::forbidden(&name.to_string()));
    }
    let stored = find::<Trigger>(&request, &name.name)?;
    let (old, now) = (stored.schedule.as_ref(), clock::epoch_ms_signed());
    let schedule = match feed_request.lifecycle_event {
        Event::Create => Some(feed_request.schedule(feed, None, now)?),
        Event::Update => Some(feed_request.schedule(feed, old, now)?),
        Event::Read => old.cloned(),
        Event::Delete => None,
        event => old.map(|old| Schedule { is_paused: event == Event::Pause, ..old.clone() }),
    };
    let mut trigger = Trigger { schedule, ..Trigger::clone(&stored) };
    if feed_request.lifecycle_event != Event::Read {
        trigger.header.updated_epoch_ms = clock::epoch_ms();
        catalog.put(&trigger, Some(stored.revision)).await?;
    }
    let result = to_raw_value(&report(&trigger, now)).expect("a report is JSON");
    let path = FullName::new(SYSTEM_NAMESPACE, &format!("{PACKAGE}/{feed}"));
    let activation = Activation {
        id: invoker.parts.ids.next(),
        of: Arc::new(Source::new(caller, &path.to_string(), "0.0.1", &path, &[])),
        cause: None,
        outcome: Outcome::new(Status::Success, result.get().to_owned().into()),
    };
    let response = match is_blocking {
        true => invoke::finished(&activation, result_only),
        false => invoke::accepted(activation.id),
    };
    invoker.parts.records.add(&activation, None);
    invoker.parts.records.flush().await;
    Ok(response)
}
