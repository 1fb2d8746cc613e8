//! What `/metrics` shows.

use faas_dispatch::Snapshot;
use faas_store::catalog::Catalog;
use faas_types::activation::{Measures, Status};
use faas_types::clock;
use faas_types::name::FullName;
use faas_types::source::Source;
use manx_protocol::messages::power::PowerStatus;
use prometheus::core::Collector;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, Registry, TextEncoder,
};

use crate::history::History;

const BUCKETS_SECONDS: [f64; 18] = [
    0.000_025, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
    0.5, 1.0, 2.5, 10.0, 60.0, 300.0,
];
const ACTION: [&str; 2] = ["namespace", "action"];
const VALID: &str = "metric names and labels are valid and distinct";

#[derive(Debug)]
pub struct Metrics {
    pub history: History,
    registry: Registry,
    invocations: IntCounterVec,
    cold_starts: IntCounterVec,
    memo_hits: IntCounterVec,
    refusals: IntCounterVec,
    pub(crate) speculated: IntCounterVec,
    pub(crate) conflicts: IntCounter,
    pub(crate) relays_taken_back: IntCounter,
    /// In total, then queued, running and blocked.
    latencies: [HistogramVec; 4],
}

/// What the node's other parts say of themselves.
#[derive(Debug)]
pub struct Totals {
    pub in_flight: usize,
    pub memo_bytes: usize,
    pub shared_imports: usize,
    pub sandbox: Vec<(&'static str, bool)>,
}

fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<C>,
) -> C {
    let metric = metric.expect(VALID);
    registry.register(Box::new(metric.clone())).expect(VALID);
    metric
}

fn status_label(status: Status) -> &'static str {
    match status {
        Status::Success => "success",
        Status::ApplicationError => "application_error",
        Status::DeveloperError => "developer_error",
        Status::InternalError => "internal_error",
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        let counter = |name, help, labels: &[&str]| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let total = |name, help| register(&registry, IntCounter::new(name, help));
        let histogram = |(name, help)| {
            let options = HistogramOpts::new(name, help).buckets(BUCKETS_SECONDS.into());
            register(&registry, HistogramVec::new(options, &ACTION))
        };
        Self {
            invocations: counter(
                "manx_invocations_total",
                "Invocations that ended.",
                &[ACTION[0], ACTION[1], "status"],
            ),
            cold_starts: counter(
                "manx_cold_starts_total",
                "Invocations that waited for an import.",
                &ACTION,
            ),
            memo_hits: counter(
                "manx_memo_hits_total",
                "Invocations answered by a memoised result.",
                &ACTION,
            ),
            refusals: counter(
                "manx_refused_total",
                "Invocations refused, by the limit that they met.",
                &["reason"],
            ),
            speculated: counter(
                "manx_speculated_total",
                "Stages that began before their turn, by what became of them.",
                &["fate"],
            ),
            conflicts: total(
                "manx_transaction_retries_total",
                "Times that an action that is a transaction was run again.",
            ),
            relays_taken_back: total(
                "manx_relays_taken_back_total",
                "Stages that another node gave back, lost or was late with.",
            ),
            latencies: [
                ("manx_invocation_seconds", "From admission to the result."),
                ("manx_invocation_queued_seconds", "Time ready to run but without a core."),
                ("manx_invocation_running_seconds", "Time with a place on a core."),
                (
                    "manx_invocation_blocked_seconds",
                    "Time waiting for sockets, timers, locks or processes.",
                ),
            ]
            .map(histogram),
            history: History::default(),
            registry,
        }
    }
}

impl Metrics {
    pub fn observe(&self, of: &Source, calls: &[Measures], catalog: &Catalog) {
        let Some(action) = &of.counted_as else { return };
        // A record that outlives its action must not bring the action's series back.
        if of.is_superseded() && catalog.action(&action.namespace, &action.name).is_none() {
            return;
        }
        let labels = [action.namespace.as_str(), action.name.as_str()];
        // A series exists only once it has something to count.
        let add =
            |counters: &IntCounterVec, labels: &[&str], counts: &dyn Fn(&Measures) -> bool| {
                if let count @ 1.. = calls.iter().filter(|call| counts(call)).count() {
                    counters.with_label_values(labels).inc_by(count as u64);
                }
            };
        for status in Status::ALL {
            let labels = [labels[0], labels[1], status_label(status)];
            add(&self.invocations, &labels, &|call| call.status == status);
        }
        add(&self.cold_starts, &labels, &|call| call.init.is_some());
        add(&self.memo_hits, &labels, &|call| call.is_memoised);
        self.history.add(action, clock::epoch_ms(), calls);
        // Each adds its counts to the shared histogram when it is dropped.
        let local = self.latencies.each_ref().map(|it| it.with_label_values(&labels).local());
        for call @ Measures { times, .. } in calls {
            let spans = [call.latency(), times.queued, times.running, times.blocked];
            local.iter().zip(spans).for_each(|(it, span)| it.observe(span.as_secs_f64()));
        }
    }

    /// Adds metrics that another part of the node keeps.
    pub fn include(&self, collectors: Vec<Box<dyn Collector>>) {
        for collector in collectors {
            self.registry.register(collector).expect(VALID);
        }
    }

    pub(crate) fn count_refusal(&self, reason: &str) {
        self.refusals.with_label_values(&[reason]).inc();
    }

    /// Drops a deleted action's series. Those it never had are not an error.
    pub fn forget(&self, action: &FullName) {
        self.history.forget(action);
        let (namespace, name) = (action.namespace.as_str(), action.name.as_str());
        for status in Status::ALL {
            let _ = self.invocations.remove_label_values(&[namespace, name, status_label(status)]);
        }
        let _ = self.cold_starts.remove_label_values(&[namespace, name]);
        let _ = self.memo_hits.remove_label_values(&[namespace, name]);
        for histogram in &self.latencies {
            let _ = histogram.remove_label_values(&[namespace, name]);
        }
    }

    pub fn render(
        &self,
        dispatch: &Snapshot,
        totals: &Totals,
        power: Option<&PowerStatus>,
    ) -> String {
        let mut families = self.registry.gather();
        families.extend(gauges(dispatch, totals).gather());
        families.extend(self.energy(dispatch, power).gather());
        TextEncoder::new().encode_to_string(&families).expect(VALID)
    }

    /// A figure that is not known has no series.
    fn energy(&self, dispatch: &Snapshot, power: Option<&PowerStatus>) -> Registry {
        let registry = Registry::new();
        let counter = |name, help, labels: &[&str]| {
            register(&registry, CounterVec::new(Opts::new(name, help), labels))
        };
        let gauge =
            |name, help, label| register(&registry, GaugeVec::new(Opts::new(name, help), &[label]));
        let energy =
            counter("manx_energy_joules_total", "Energy that RAPL has counted.", &["zone"]);
        let watts =
            gauge("manx_power_watts", "The machine's power, by RAPL or by the model.", "tier");
        let pools = gauge("manx_pool_cores", "Cores in each frequency's pool.", "mhz");
        if let Some(power) = power {
            for (zone, joules) in power.zones.iter().filter_map(|it| Some((&it.name, it.joules?))) {
                energy.with_label_values(&[zone]).inc_by(joules);
            }
            watts.with_label_values(&[power.tier.to_string()]).set(power.total.watts);
            for pool in &power.pools {
                pools
                    .with_label_values(&[(pool.khz.0 / 1000).to_string()])
                    .set(pool.cores.len() as f64);
            }
        }
        if let Some(boost) = power.and_then(|power| power.boost.as_ref()) {
            let granted =
                gauge("manx_boost_hertz", "Each boosted workload's frequency.", "workload");
            for grant in &boost.grants {
                granted.with_label_values(&[&grant.workload]).set(f64::from(grant.khz.0) * 1e3);
            }
            let signals =
                gauge("manx_scale_out", "1 for a workload that should scale out.", "workload");
            boost.signals.iter().for_each(|it| signals.with_label_values(&[&it.workload]).set(1.0));
            let refusals = counter("manx_boost_refusals_total", "Refused boosts.", &["reason"]);
            for (reason, &count) in &boost.totals.refusals {
                refusals.with_label_values(&[reason.name()]).inc_by(count as f64);
            }
            let left = gauge("manx_boost_left_seconds", "Each core's lifetime budget.", "core");
            for budget in boost.lifetime.iter().flat_map(|lifetime| &lifetime.budgets) {
                for core in budget.cores.iter() {
                    left.with_label_values(&[core.to_string()]).set(budget.left_seconds);
                }
            }
        }
        let boosts = counter("manx_boosted_total", "Invocations that needed a boost.", &["step"]);
        let steps = dispatch.boosts;
        for (step, count) in [("call", steps.call), ("queue", steps.queue), ("top", steps.top)] {
            boosts.with_label_values(&[step]).inc_by(count as f64);
        }
        let spent = counter(
            "manx_invocation_estimated_joules_total",
            "An estimate of invocations' energy.",
            &ACTION,
        );
        let targets = counter(
            "manx_targets_total",
            "Invocations that had a target.",
            &[ACTION[0], ACTION[1], "outcome"],
        );
        for (FullName { namespace, name }, tally) in self.history.tallies() {
            if tally.calls > 0 {
                spent.with_label_values(&[&namespace, &name]).inc_by(tally.joules);
            }
            let outcomes = [("met", tally.met), ("missed", tally.missed)].into_iter();
            for (outcome, count) in outcomes.filter(|_| tally.met + tally.missed > 0) {
                targets.with_label_values(&[&namespace, &name, outcome]).inc_by(count as f64);
            }
        }
        registry
    }
}

fn gauges(dispatch: &Snapshot, totals: &Totals) -> Registry {
    let registry = Registry::new();
    let number = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
    for (name, help, value) in [
        ("manx_cores", "Cores granted to functions.", dispatch.cores),
        ("manx_loaded_actions", "Action revisions that are in memory.", dispatch.pools.len()),
        ("manx_in_flight", "Invocations admitted and not yet ended.", totals.in_flight),
        ("manx_memo_bytes", "Memory that memoised results take.", totals.memo_bytes),
        (
            "manx_shared_imports",
            "Interpreters that hold packages for actions to share.",
            totals.shared_imports,
        ),
    ] {
        register(&registry, IntGauge::new(name, help)).set(number(value));
    }
    let gauge = |name, help, labels: &[&str]| {
        register(&registry, IntGaugeVec::new(Opts::new(name, help), labels))
    };
    let sandbox = gauge("manx_sandbox", "Whether a part of the sandbox is in force.", &["part"]);
    for &(part, is_in_force) in &totals.sandbox {
        sandbox.with_label_values(&[part]).set(is_in_force.into());
    }
    let handlers = gauge("manx_handlers", "Handler processes.", &[ACTION[0], ACTION[1], "state"]);
    let waiting =
        gauge("manx_waiting_invocations", "Invocations that no handler has yet.", &ACTION);
    let owned = gauge("manx_owned_cores", "Cores that an action owns.", &ACTION);
    for (deployed, counts) in &dispatch.pools {
        let labels = [deployed.action.namespace.as_str(), deployed.action.name.as_str()];
        waiting.with_label_values(&labels).add(number(counts.waiting));
        owned.with_label_values(&labels).add(number(counts.owned_cores));
        let states = [
            ("running", counts.running),
            ("blocked", counts.blocked),
            ("held", counts.held),
            ("idle", counts.idle),
        ];
        for (state, count) in states {
            handlers.with_label_values(&[labels[0], labels[1], state]).add(number(count));
        }
    }
    registry
}
