//! Takes requests and metrics, and says which workloads want a boost at this moment.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use manx_host::thread::Tid;
use manx_policy::boost::calendar::{WEEK_SECONDS, WeekTime};
use manx_policy::boost::governor::Priority;
use manx_policy::boost::request::{Across, BoostRequest, MAX_REQUESTS, Metric};
use manx_protocol::config::boost::Settings;
use manx_protocol::messages::boost::{ActionReading, Deployments, RequestStatus};
use manx_types::CoreSet;


/// A metric that is not reported again in this long counts as calm.
const STALE_SECONDS: f64 = 10.0;
/// How long a function server wants a boost after a deadline was at risk.
const RISK_SECONDS: f64 = 3.0;
const SMOOTHING_SECONDS: f64 = 1.0;
const DEADLINES: &str = "deadlines";

/// A running Primary.
#[derive(Clone, Debug)]
pub(crate) struct Instance {
    pub name: String,
    /// Set for a function server.
    pub server: Option<Tid>,
    pub cores: CoreSet,
    /// The share of its cores' time that it uses.
    pub busy: f64,
}

#[derive(Clone, Debug)]
pub(super) struct ActiveRequest {
    pub instance: Instance,
    pub request: String,
    pub priority: Priority,
    pub starts_in_seconds: u32,
}

/// A workload, one of its actions or none, and a metric.
type Gauge = (String, Option<String>, Metric);

#[derive(Debug, Default)]
pub(super) struct RequestTable {
    /// With the time at which each lapses.
    leased: Vec<(BoostRequest, f64)>,
    /// Each with the time at which it was taken.
    readings: BTreeMap<Gauge, (f64, f64)>,
    others: (Deployments, f64),
    /// When each server last had a deadline at risk.
    risks: BTreeMap<String, f64>,
    /// By request and workload, while it is on: when its metric was last above `stop`.
    lit: BTreeMap<(String, String), f64>,
    pub deployments: Deployments,
}

impl RequestTable {
    pub fn asks<'a>(&'a self, settings: &'a Settings) -> impl Iterator<Item = &'a BoostRequest> + Clone {
        settings.asks().chain(self.leased.iter().map(|(ask, _)| ask))
    }

    /// Checks all that does not depend on the budgets.
    pub fn vet(&self, settings: &Settings, ask: &BoostRequest, seconds: f64) -> Result<(), String> {
        ask.check()?;
        if !(1.0..=f64::from(WEEK_SECONDS)).contains(&seconds) {
            return Err(format!("a request lasts from 1 to {WEEK_SECONDS} seconds"));
        }
        if settings.asks().any(|other| other.label() == ask.label()) {
            let name = ask.label();
            return Err(format!("the configuration has a request named {name:?}; choose a name"));
        }
        let others = self.asks(settings).filter(|other| other.label() != ask.label());
        if others.clone().count() >= MAX_REQUESTS {
            return Err(format!("there may be {MAX_REQUESTS} boost requests at most"));
        }
        ask.check_among(others, settings.allowance_seconds())
    }

    pub fn lease(&mut self, ask: BoostRequest, until: f64) {
        self.release(ask.label());
        self.leased.push((ask, until));
    }

    /// True if there was one.
    pub fn release(&mut self, name: &str) -> bool {
        let found = self.leased.iter().position(|(ask, _)| ask.label() == name);
        found.map(|index| self.leased.remove(index)).is_some()
    }

    /// True if a request follows that metric. Nothing else is kept.
    pub fn report(
        &mut self,
        settings: &Settings,
        workload: &str,
        ActionReading { action, metric, value }: ActionReading,
        now: f64,
    ) -> bool {
        let follows =
            |ask: &BoostRequest| ask.metric == Some(metric) && ask.action == action && ask.matches(workload);
        let is_followed = self.asks(settings).any(follows);
        if is_followed {
            self.readings.insert((workload.into(), action, metric), (value, now));
        }
        is_followed
    }

    pub fn note_risk(&mut self, server: &str, now: f64) {
        self.risks.insert(server.into(), now);
    }

    pub fn hear_others(&mut self, deployments: Deployments, now: f64) {
        self.others = (deployments, now);
    }

    fn refresh(&mut self, instances: &[Instance], now: f64) {
        self.leased.retain(|&(_, until)| now < until);
        self.readings.retain(|_, &mut (_, then)| now < then + STALE_SECONDS);
        self.risks.retain(|_, &mut then| now < then + RISK_SECONDS);
        if now >= self.others.1 + STALE_SECONDS {
            self.others.0.clear();
        }
        for Instance { name, busy, .. } in instances {
            let gauge = (name.clone(), None, Metric::Utilisation);
            let (mean, then) = self.readings.entry(gauge).or_insert((0.0, now));
            let kept = ((std::mem::replace(then, now) - now) / SMOOTHING_SECONDS).exp();
            *mean = *mean * kept + 100.0 * busy * (1.0 - kept);
        }
    }

    /// The metric that each instance is judged by, in their order.
    fn values(&self, ask: &BoostRequest, instances: &[&Instance]) -> (Vec<Option<f64>>, Option<(f64, u32)>) {
        let read = |instance: &&Instance| {
            Some(self.readings.get(&(instance.name.clone(), ask.action.clone(), ask.metric?))?.0)
        };
        let values = Vec::from_iter(instances.iter().map(read));
        if ask.across == Across::Instance {
            return (values, None);
        }
        let own = values.iter().flatten().fold((0.0, 0), |(sum, count), it| (sum + it, count + 1));
        let others = self.others.0.get(ask.label()).copied().unwrap_or_default();
        let count = others.1.saturating_add(own.1);
        let mean = (count > 0).then(|| (own.0 + others.0) / f64::from(count));
        (vec![mean; instances.len()], Some(own))
    }

    /// At most one for each instance: a wish that has begun, and of those the most urgent.
    pub fn wishes(
        &mut self,
        settings: &Settings,
        instances: &[Instance],
        (now, at): (f64, WeekTime),
        lookahead_seconds: u32,
    ) -> Vec<ActiveRequest> {
        self.refresh(instances, now);
        let (mut wishes, mut lit, mut sums) = (Vec::new(), BTreeMap::new(), Deployments::new());
        let mut wish = |instance: &Instance, request: &str, priority, starts_in_seconds| {
            let (instance, request) = (instance.clone(), request.to_owned());
            wishes.push(ActiveRequest { instance, request, priority, starts_in_seconds });
        };
        for ask in self.asks(settings) {
            let own = Vec::from_iter(instances.iter().filter(|it| ask.matches(&it.name)));
            let (values, sum) = self.values(ask, &own);
            sums.extend(sum.map(|sum| (ask.label().to_owned(), sum)));
            let starts_in = ask.schedule.as_ref().map(|schedule| schedule.starts_in(at));
            for (instance, value) in own.into_iter().zip(values) {
                let key = (ask.label().to_owned(), instance.name.clone());
                let high_at = match self.lit.get(&key) {
                    _ if ask.metric.is_none() => ask.schedule.is_none().then_some(now),
                    None => (value >= ask.start).then_some(now),
                    Some(_) if value > ask.stop => Some(now),
                    Some(&then) => (now < then + ask.hold_seconds).then_some(then),
                };
                if let Some(then) = high_at {
                    lit.insert(key, then);
                    wish(instance, ask.label(), Priority::Metric, 0);
                }
                if let Some(seconds) = starts_in.filter(|&it| it <= lookahead_seconds) {
                    wish(instance, ask.label(), Priority::Schedule, seconds);
                }
            }
        }
        for server in instances.iter().filter(|it| self.risks.contains_key(&it.name)) {
            wish(server, DEADLINES, Priority::Deadline, 0);
        }
        (self.lit, self.deployments) = (lit, sums);
        let rank = |it: &ActiveRequest| (it.starts_in_seconds, Reverse(it.priority));
        wishes.sort_by(|one, other| {
            one.instance.name.cmp(&other.instance.name).then(rank(one).cmp(&rank(other)))
        });
        wishes.dedup_by(|later, first| later.instance.name == first.instance.name);
        wishes
    }

    pub fn describe(&self, settings: &Settings, now: f64) -> Vec<RequestStatus> {
        let leased = self.leased.iter().map(|(ask, until)| (ask, Some((until - now).ceil())));
        let all = settings.asks().map(|ask| (ask, None)).chain(leased);
        all.map(|(ask, lapses_in_seconds)| RequestStatus { ask: ask.clone(), lapses_in_seconds })
            .collect()
    }
}
