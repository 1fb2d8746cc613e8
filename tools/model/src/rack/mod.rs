//! Racks under a power limit, for weeks, with the shipped governor and coordinator granting boosts.

mod granting;
mod load;

use manx_policy::boost::calendar::{WEEK_SECONDS, WeekTime};
use manx_policy::boost::explorer::Alert;
use manx_report::aligned;
use serde::Serialize;

use self::granting::{Granter, Steps};
use self::load::{Load, VMS, regular_watts};
use crate::ModelError;
use crate::workers::Workers;

const SERVERS: usize = 28;
const TICK_SECONDS: u32 = 30;
/// By then a change of load has shown in the readings, and the coordinator has answered it.
const SETTLING_SECONDS: u32 = 3;
/// Ticks over the limit within this long of the first are one event.
const EVENT_SECONDS: u32 = 300;
const WARNING_SHARE: f64 = 0.95;
/// A request succeeds if it gets this much of the extra cycles that it asked for.
const SUCCESS_SHARE: f64 = 0.9;
/// How much of its limit a rack draws at the 99th percentile, with no boosts.
pub(crate) const CLASSES: [(&str, f64); 3] = [("high", 0.89), ("medium", 0.81), ("low", 0.73)];

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// An oracle that sees the whole rack's draw as it happens.
    Central,
    Naive,
    NoFeedback,
    NoWarning,
    Shipped,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The first is only learnt from.
    pub weeks: u32,
    /// Of each class.
    pub racks: u32,
    pub seed: u32,
}

/// Over all the racks of a class.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub tier: &'static str,
    pub power: &'static str,
    pub policy: Policy,
    pub capping_events: u32,
    /// Times that the rack passed its limit and was back under it within seconds.
    pub brief_overshoots: u32,
    pub requests: u32,
    pub success_percent: f64,
    /// Of the extra cycles that were asked for.
    pub granted_percent: f64,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    events: u32,
    overshoots: u32,
    requests: u32,
    successes: u32,
    asked: f64,
    granted: f64,
}

struct Rack {
    granter: Granter,
    limit_watts: f64,
    steps: Steps,
    drawn: [f64; SERVERS],
    /// For each machine's present request: the extra cycles that it has asked for, and had.
    open: [[(f64, f64); VMS]; SERVERS],
    event_ends: u32,
    tally: Tally,
}

impl Policy {
    const ALL: [Self; 5] =
        [Self::Central, Self::Naive, Self::NoFeedback, Self::NoWarning, Self::Shipped];

    pub(crate) fn name(self) -> &'static str {
        ["central", "naive", "no-feedback", "no-warning", "shipped"][self as usize]
    }
}

impl Settings {
    pub fn read(changes: &[(String, String)]) -> Result<Self, ModelError> {
        let mut settings = Self { weeks: 6, racks: 2, seed: 1 };
        for (key, text) in changes {
            let invalid = |problem| ModelError::Invalid { place: format!("--set {key}"), problem };
            let (value, least, most) = match key.as_str() {
                "weeks" => (&mut settings.weeks, 2, 52),
                "racks" => (&mut settings.racks, 1, 100),
                "seed" => (&mut settings.seed, 0, u32::MAX),
                _ => return Err(invalid("the keys are `weeks`, `racks` and `seed`".into())),
            };
            let given = text.parse().ok().filter(|given| (least..=most).contains(given));
            *value = given.ok_or_else(|| invalid(format!("it is from {least} to {most}")))?;
        }
        Ok(settings)
    }

    fn ticks(&self) -> impl Iterator<Item = u32> {
        (0..self.weeks * WEEK_SECONDS).step_by(TICK_SECONDS as usize)
    }
}

impl Rack {
    fn new(policy: Policy, limit_watts: f64) -> Self {
        let (steps, drawn, open, event_ends, tally) = Default::default();
        let granter = Granter::new(policy, limit_watts);
        Self { granter, limit_watts, steps, drawn, open, event_ends, tally }
    }

    /// Returns the rack's draw.
    fn grant(&mut self, now: u32, load: &Load, regular: &[f64; SERVERS]) -> f64 {
        let room = self.limit_watts - regular.iter().sum::<f64>();
        self.granter.grant(now, load, &self.drawn, room, &mut self.steps);
        self.drawn = std::array::from_fn(|server| {
            let vms = load.servers[server].iter().zip(self.steps[server]);
            regular[server] + vms.map(|(vm, step)| vm.busy * self.granter.watts(step)).sum::<f64>()
        });
        self.drawn.iter().sum()
    }

    /// Servers first meet the tick's load with readings and shares from before it.
    fn tick(&mut self, now: u32, load: &Load, regular: &[f64; SERVERS]) {
        let first = self.grant(now, load, regular);
        let now = now + SETTLING_SECONDS;
        let total = self.grant(now, load, regular);
        let is_capped = total > self.limit_watts;
        if total > self.limit_watts * WARNING_SHARE {
            self.granter.on_alert(now, if is_capped { Alert::Capping } else { Alert::Warning });
        }
        self.tally.overshoots += u32::from(first > self.limit_watts && !is_capped);
        if is_capped && now >= self.event_ends {
            (self.tally.events, self.event_ends) = (self.tally.events + 1, now + EVENT_SECONDS);
        }

        let frequencies = self.granter.limits.steps();
        let extra = |step: usize| f64::from(frequencies[step].0.0 - frequencies[0].0.0);
        for (server, open) in self.open.iter_mut().enumerate() {
            // Capping throttles the servers that are above an equal share.
            let is_throttled = is_capped && self.drawn[server] > self.limit_watts / SERVERS as f64;
            for ((open, vm), step) in
                open.iter_mut().zip(load.servers[server]).zip(self.steps[server])
            {
                if vm.wants_boost {
                    open.0 += extra(frequencies.len() - 1);
                    open.1 += if is_throttled { 0.0 } else { extra(step) };
                } else if open.0 > 0.0 {
                    let ((asked, granted), tally) = (std::mem::take(open), &mut self.tally);
                    tally.requests += 1;
                    tally.successes += u32::from(granted >= SUCCESS_SHARE * asked);
                    (tally.asked, tally.granted) = (tally.asked + asked, tally.granted + granted);
                }
            }
        }
    }
}

/// Every policy meets the same load.
fn simulate(settings: &Settings, seed: u64, peak_share: f64) -> [Tally; Policy::ALL.len()] {
    let mut load = Load::new(seed);
    let mut totals = Vec::from_iter(settings.ticks().map(|now| {
        load.advance(WeekTime::new(now));
        load.servers.iter().map(regular_watts).sum::<f64>()
    }));
    let rank = totals.len() * 99 / 100;
    let limit_watts = *totals.select_nth_unstable_by(rank, f64::total_cmp).1 / peak_share;

    let (mut load, mut racks) = (Load::new(seed), Policy::ALL.map(|it| Rack::new(it, limit_watts)));
    for now in settings.ticks() {
        if now == WEEK_SECONDS {
            racks.iter_mut().for_each(|rack| rack.tally = Tally::default());
        }
        load.advance(WeekTime::new(now));
        let regular = load.servers.each_ref().map(regular_watts);
        racks.iter_mut().for_each(|rack| rack.tick(now, &load, &regular));
    }
    racks.map(|rack| rack.tally)
}

pub fn compare(settings: &Settings, workers: Workers<'_>) -> Vec<Outcome> {
    compare_on(&CLASSES, settings, workers)
}

pub(crate) fn compare_on(
    classes: &[(&'static str, f64)],
    settings: &Settings,
    workers: Workers<'_>,
) -> Vec<Outcome> {
    let seeds = (0..settings.racks).map(|rack| (u64::from(settings.seed) << 32) | u64::from(rack));
    let jobs = classes.iter().flat_map(|class| seeds.clone().map(|seed| (seed, class.1)));
    let tallies = workers.map(&Vec::from_iter(jobs), |it| simulate(settings, it.0, it.1));
    let classes = classes.iter().zip(tallies.chunks(settings.racks as usize));
    let outcomes = classes.flat_map(|(&(power, _), racks)| {
        Policy::ALL.map(|policy| {
            let own = || racks.iter().map(|tallies| tallies[policy as usize]);
            let requests: u32 = own().map(|it| it.requests).sum();
            let sum = |part: fn(Tally) -> f64| own().map(part).sum::<f64>();
            Outcome {
                tier: "model",
                power,
                policy,
                capping_events: own().map(|it| it.events).sum(),
                brief_overshoots: own().map(|it| it.overshoots).sum(),
                requests,
                success_percent: 100.0 * sum(|it| it.successes.into()) / f64::from(requests),
                granted_percent: 100.0 * sum(|it| it.granted) / sum(|it| it.asked),
            }
        })
    });
    outcomes.collect()
}

pub fn table(outcomes: &[Outcome]) -> Vec<String> {
    let headings = [
        "simulated",
        "policy",
        "capping events",
        "brief overshoots",
        "requests",
        "succeeded",
        "cycles granted",
    ];
    let row = |it: &Outcome| {
        vec![
            format!("{} power", it.power),
            it.policy.name().into(),
            it.capping_events.to_string(),
            it.brief_overshoots.to_string(),
            it.requests.to_string(),
            format!("{:.1}%", it.success_percent),
            format!("{:.1}%", it.granted_percent),
        ]
    };
    let rows = [headings.map(String::from).into()].into_iter().chain(outcomes.iter().map(row));
    aligned(&Vec::from_iter(rows), 2)
}
