//! Holds the requests and their metrics, and says which requests are active.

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
    /// The requests from the API, each with the time at which it lapses.
    leased: Vec<(BoostRequest, f64)>,
    /// Each gauge's value, and the time at which it was taken.
    readings: BTreeMap<Gauge, (f64, f64)>,
    others: (Deployments, f64),
    /// When each server last had a deadline at risk.
    risks: BTreeMap<String, f64>,
    /// For each triggered request and workload: when its metric was last above `stop`.
    triggered: BTreeMap<(String, String), f64>,
    pub deployments: Deployments,
}

impl RequestTable {
    pub fn requests<'a>(
        &'a self,
        settings: &'a Settings,
    ) -> impl Iterator<Item = &'a BoostRequest> + Clone {
        settings.requests().chain(self.leased.iter().map(|(request, _)| request))
    }

    /// Checks everything about a request that does not depend on the budgets.
    pub fn validate(
        &self,
        settings: &Settings,
        request: &BoostRequest,
        seconds: f64,
    ) -> Result<(), String> {
        request.check()?;
        if !(1.0..=f64::from(WEEK_SECONDS)).contains(&seconds) {
            return Err(format!("a request lasts from 1 to {WEEK_SECONDS} seconds"));
        }
        if settings.requests().any(|other| other.label() == request.label()) {
            let name = request.label();
            return Err(format!("the configuration has a request named {name:?}; choose a name"));
        }
        let others = self.requests(settings).filter(|other| other.label() != request.label());
        if others.clone().count() >= MAX_REQUESTS {
            return Err(format!("there may be {MAX_REQUESTS} boost requests at most"));
        }
        request.check_among(others, settings.allowance_seconds())
    }

    pub fn lease(&mut self, request: BoostRequest, until: f64) {
        self.release(request.label());
        self.leased.push((request, until));
    }

    /// Removes a request. True if it existed.
    pub fn release(&mut self, name: &str) -> bool {
        let found = self.leased.iter().position(|(request, _)| request.label() == name);
        found.map(|index| self.leased.remove(index)).is_some()
    }

    /// Keeps a reading if a request follows its metric, and says whether one does.
    pub fn report(
        &mut self,
        settings: &Settings,
        workload: &str,
        ActionReading { action, metric, value }: ActionReading,
        now: f64,
    ) -> bool {
        let follows = |request: &BoostRequest| {
            request.metric == Some(metric) && request.action == action && request.matches(workload)
        };
        let is_followed = self.requests(settings).any(follows);
        if is_followed {
            self.readings.insert((workload.into(), action, metric), (value, now));
        }
        is_followed
    }

    pub fn note_risk(&mut self, server: &str, now: f64) {
        self.risks.insert(server.into(), now);
    }

    pub fn set_remote_metrics(&mut self, deployments: Deployments, now: f64) {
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
    fn values(
        &self,
        request: &BoostRequest,
        instances: &[&Instance],
    ) -> (Vec<Option<f64>>, Option<(f64, u32)>) {
        let read = |instance: &&Instance| {
            Some(
                self.readings
                    .get(&(instance.name.clone(), request.action.clone(), request.metric?))?
                    .0,
            )
        };
        let values = Vec::from_iter(instances.iter().map(read));
        if request.across == Across::Instance {
            return (values, None);
        }
        let own = values.iter().flatten().fold((0.0, 0), |(sum, count), it| (sum + it, count + 1));
        let others = self.others.0.get(request.label()).copied().unwrap_or_default();
        let count = others.1.saturating_add(own.1);
        let mean = (count > 0).then(|| (own.0 + others.0) / f64::from(count));
        (vec![mean; instances.len()], Some(own))
    }

    /// At most one request for each instance: the one that starts soonest, and then the most
    /// urgent.
    pub fn active_requests(
        &mut self,
        settings: &Settings,
        instances: &[Instance],
        (now, at): (f64, WeekTime),
        lookahead_seconds: u32,
    ) -> Vec<ActiveRequest> {
        self.refresh(instances, now);
        let (mut active_requests, mut triggered, mut sums) =
            (Vec::new(), BTreeMap::new(), Deployments::new());
        let mut activate = |instance: &Instance, request: &str, priority, starts_in_seconds| {
            let (instance, request) = (instance.clone(), request.to_owned());
            active_requests.push(ActiveRequest { instance, request, priority, starts_in_seconds });
        };
        for request in self.requests(settings) {
            let own = Vec::from_iter(instances.iter().filter(|it| request.matches(&it.name)));
            let (values, sum) = self.values(request, &own);
            sums.extend(sum.map(|sum| (request.label().to_owned(), sum)));
            let starts_in = request.schedule.as_ref().map(|schedule| schedule.starts_in(at));
            for (instance, value) in own.into_iter().zip(values) {
                let key = (request.label().to_owned(), instance.name.clone());
                let high_at = match self.triggered.get(&key) {
                    _ if request.metric.is_none() => request.schedule.is_none().then_some(now),
                    None => (value >= request.start).then_some(now),
                    Some(_) if value > request.stop => Some(now),
                    Some(&then) => (now < then + request.hold_seconds).then_some(then),
                };
                if let Some(then) = high_at {
                    triggered.insert(key, then);
                    activate(instance, request.label(), Priority::Metric, 0);
                }
                if let Some(seconds) = starts_in.filter(|&it| it <= lookahead_seconds) {
                    activate(instance, request.label(), Priority::Schedule, seconds);
                }
            }
        }
        for server in instances.iter().filter(|it| self.risks.contains_key(&it.name)) {
            activate(server, DEADLINES, Priority::Deadline, 0);
        }
        (self.triggered, self.deployments) = (triggered, sums);
        let rank = |it: &ActiveRequest| (it.starts_in_seconds, Reverse(it.priority));
        active_requests.sort_by(|one, other| {
            one.instance.name.cmp(&other.instance.name).then(rank(one).cmp(&rank(other)))
        });
        active_requests.dedup_by(|later, first| later.instance.name == first.instance.name);
        active_requests
    }

    pub fn describe(&self, settings: &Settings, now: f64) -> Vec<RequestStatus> {
        let leased =
            self.leased.iter().map(|(request, until)| (request, Some((until - now).ceil())));
        let all = settings.requests().map(|request| (request, None)).chain(leased);
        all.map(|(request, lapses_in_seconds)| RequestStatus {
            ask: request.clone(),
            lapses_in_seconds,
        })
        .collect()
    }
}
