//! Runs the planner on a live node: once a window it surveys the pools, and sends them orders.
//!
//! Orders lapse. If this task stalls or ends, pools go back to their keep-alive.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use faas_config::Config;
use faas_config::warming::{Policy, Settings, Stages};
use faas_dispatch::warming::network::Network;
use faas_dispatch::warming::planner::{Allocation, Forecast, FunctionId, Planner, WindowUsage};
use faas_dispatch::warming::{Predictor, Trigger};
use faas_dispatch::{Demand, PoolOrder};
use faas_types::action::MIB;
use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_types::name::FullName;
use faas_types::trigger::{self, Rule, RuleStatus};
use manx_policy::pacing::split::Flow;
use parking_lot::Mutex;
use serde::Serialize;

use super::outline::Outline;
use super::parts::Parts;

/// A window begins one twelfth of its length before the clock's minute, so that what it loads is
/// ready for a timer. The neural predictor has half of that time to answer.
const LEAD_PARTS: u32 = 12;
const LEASE_WINDOWS: u32 = 2;
/// The size assumed of a function that was unloaded before it could be measured.
const UNKNOWN_MIB: f64 = 16.0;

/// The plan for the window under way, as `manx warming` shows it.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    policy: Policy,
    stages: Stages,
    window_seconds: u32,
    /// Why the neural predictor has stopped.
    network_error: Option<String>,
    pub functions: Vec<Row>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    #[serde(skip)]
    pub namespace: String,
    name: String,
    trigger: Trigger,
    handlers: u32,
    mib: f64,
    predictor: Option<Predictor>,
    outlook: Option<Forecast>,
}

impl Report {
    pub(crate) fn new(settings: &Settings) -> Self {
        let Settings { policy, stages, window_seconds, .. } = *settings;
        let (window_seconds, functions) = (window_seconds.get(), Vec::new());
        Self { policy, stages, window_seconds, network_error: None, functions }
    }
}

/// Identifies a function across its updates. Its filtered copy has other pools, and so counts
/// apart.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
struct Name {
    namespace: String,
    name: String,
    is_filtered: bool,
}

impl Name {
    fn of(action: &Deployed) -> Self {
        let (namespace, name) = (action.source.namespace.clone(), action.source.name.clone());
        Self { namespace, name, is_filtered: action.is_filtered }
    }
}

struct Known {
    action: Arc<Deployed>,
    trigger: Trigger,
    mib: (f64, f64),
}

struct PoolWarmer {
    parts: Arc<Parts>,
    report: Arc<Mutex<Report>>,
    window: Duration,
    planner: Planner,
    network: Option<Network>,
    ids: HashMap<Name, FunctionId>,
    known: HashMap<FunctionId, Known>,
    last_id: u64,
}

pub(super) async fn run(parts: Arc<Parts>, report: Arc<Mutex<Report>>, config: Config) {
    let (settings, functions) = (&config.warming, &config.functions);
    if settings.policy == Policy::KeepAlive {
        return;
    }
    let budget_mib = (functions.memory_budget_bytes() / MIB) as f64;
    let (window, dispatcher) = (settings.window(), &parts.dispatcher);
    let mut warmer = PoolWarmer {
        parts: Arc::clone(&parts),
        report,
        window,
        planner: Planner::new(settings, functions.keep_alive_seconds, budget_mib),
        network: None,
        ids: HashMap::new(),
        known: HashMap::new(),
        last_id: 0,
    };
    if let Some(python) = settings.python.as_ref().filter(|_| settings.policy == Policy::Forecast) {
        warmer.network = Network::start(python).inspect_err(|it| warmer.report_failure(it)).ok();
    }
    loop {
        let past = (clock::epoch() + window / LEAD_PARTS).as_secs_f64() % window.as_secs_f64();
        tokio::time::sleep(window.saturating_sub(Duration::from_secs_f64(past))).await;
        let demands = dispatcher.survey().await;
        let planning = tokio::task::spawn_blocking(move || (warmer.step(demands), warmer));
        let Ok((orders, stepped)) = planning.await else { return };
        warmer = stepped;
        dispatcher.order(orders, window * LEASE_WINDOWS);
    }
}

impl PoolWarmer {
    fn report_failure(&self, error: &impl ToString) {
        let error = error.to_string();
        tracing::warn!("the forecast goes on without its neural predictor: {error}");
        self.report.lock().network_error = Some(error);
    }

    fn step(&mut self, demands: Vec<Demand>) -> Vec<PoolOrder> {
        let usages = self.observe(demands);
        self.planner.end_window(&usages);
        self.follow_updates();
        let lead = self.window / LEAD_PARTS;
        let next_seconds = (clock::epoch() + lead).as_secs();
        let asked = self.network.as_mut().map(|it| it.ask(&usages, next_seconds, lead / 2));
        let outlooks = asked.transpose().unwrap_or_else(|error| {
            self.report_failure(&error);
            self.network = None;
            None
        });
        let allocations = self.planner.plan(&outlooks.unwrap_or_default());
        self.report.lock().functions = allocations.iter().map(|it| self.row(it)).collect();
        let order = |Allocation { id, handlers, .. }: &Allocation| {
            let call = self.parts.warming_call(&self.known[id].action)?;
            Some(PoolOrder { call, handlers: *handlers as usize })
        };
        allocations.iter().filter_map(order).collect()
    }

    fn row(&self, &Allocation { id, handlers, mib, forecast }: &Allocation) -> Row {
        let Known { action, trigger, .. } = &self.known[&id];
        let Name { namespace, name, .. } = Name::of(action);
        let (predictor, outlook) = forecast.unzip();
        Row { namespace, name, trigger: *trigger, handlers, mib, predictor, outlook }
    }

    /// The actions that rules invoke.
    fn triggered(&self) -> HashMap<FullName, Trigger> {
        let catalog = &self.parts.catalog;
        let rules = catalog.select(|rule: &Rule| rule.status == RuleStatus::Active);
        let kind = |rule: &Rule| {
            let found = catalog.get::<trigger::Trigger>(&rule.header.namespace, &rule.trigger);
            let is_timer = found.is_some_and(|it| it.schedule.is_some());
            if is_timer { Trigger::Timer } else { Trigger::Event }
        };
        rules.iter().map(|rule| (rule.action.clone(), kind(rule))).collect()
    }

    fn observe(&mut self, demands: Vec<Demand>) -> Vec<WindowUsage> {
        let triggered = self.triggered();
        let namespaces = BTreeSet::from_iter(demands.iter().map(|it| &it.action.source.namespace));
        let mut before = HashMap::<Name, Vec<Name>>::new();
        for (stage, earlier) in namespaces.iter().flat_map(|it| stage_order(&self.parts, it)) {
            let earlier = earlier.iter().map(|it| Name::of(it));
            before.entry(Name::of(&stage)).or_default().extend(earlier);
        }
        for demand in &demands {
            self.ids.entry(Name::of(&demand.action)).or_insert_with(|| {
                self.last_id += 1;
                FunctionId(self.last_id)
            });
        }
        let usage = |demand: Demand| {
            let name = Name::of(&demand.action);
            let (id, earlier) = (self.ids[&name], before.get(&Name { is_filtered: false, ..name }));
            let trigger = triggered.get(&demand.action.action.full_name()).copied();
            let trigger = trigger.or(earlier.map(|_| Trigger::Workflow)).unwrap_or_default();
            let remembered = || Some(self.known.get(&id)?.mib);
            let (mib, spare_mib) =
                demand.measure_mib().or_else(remembered).unwrap_or((UNKNOWN_MIB, UNKNOWN_MIB));
            let upstream = earlier.into_iter().flatten().filter_map(|it| self.ids.get(it).copied());
            let (upstream, Demand { action, calls, peak, .. }) = (upstream.collect(), demand);
            self.known.insert(id, Known { action, trigger, mib: (mib, spare_mib) });
            WindowUsage { id, calls, peak, trigger, upstream, mib, spare_mib }
        };
        demands.into_iter().map(usage).collect()
    }

    /// Takes up each function's latest revision, and drops those that are gone.
    fn follow_updates(&mut self) {
        self.known.retain(|&id, known| {
            if known.action.is_superseded() {
                match latest(&self.parts, &known.action) {
                    Some(action) => known.action = action,
                    None => self.planner.forget(id),
                }
            }
            self.planner.knows(id)
        });
        self.ids.retain(|_, id| self.known.contains_key(id));
    }
}

/// The current revision of a function that has been updated.
fn latest(parts: &Parts, old: &Deployed) -> Option<Arc<Deployed>> {
    let new = parts.action_named(&old.source.namespace, &old.source.name);
    let new = new.filter(|it| it.is_function())?;
    Some(if old.is_filtered { parts.workflows.filtered(&new) } else { new })
}

/// Each stage of a namespace's workflows, with the stages just before it.
fn stage_order(parts: &Parts, namespace: &str) -> Vec<(Arc<Deployed>, Steps)> {
    let (actions, mut order) = (parts.catalog.actions(namespace), Vec::new());
    for workflow in actions.iter().filter_map(|action| parts.workflows.of(action).ok()) {
        if let Some(flow) = Outline::new(parts).of_workflow(&workflow) {
            link(&flow, Vec::new(), &mut order);
        }
    }
    order
}

type Steps = Vec<Arc<Deployed>>;

/// Adds each step to `out` with the steps just before it, and returns the flow's last steps.
fn link(flow: &Flow<Arc<Deployed>>, before: Steps, out: &mut Vec<(Arc<Deployed>, Steps)>) -> Steps {
    match flow {
        Flow::Step(step) => {
            out.push((Arc::clone(step), before));
            vec![Arc::clone(step)]
        }
        Flow::Series(parts) => parts.iter().fold(before, |before, part| link(part, before, out)),
        Flow::Parallel(parts) => {
            let mut last =
                Vec::from_iter(parts.iter().flat_map(|it| link(it, before.clone(), out)));
            let mut seen = HashSet::new();
            last.retain(|step| seen.insert(step.instance()));
            last
        }
    }
}
