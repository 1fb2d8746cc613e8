//! Gathers the other nodes' loads and storage traffic, and asks the placer where work goes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_types::source::Source;
use manx_policy::placement::{
    OVERLOADED, Placer, REPORT_INTERVAL, REPORTS_PER_ROUND, Traffic, hash, window_at,
};
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, timeout};

use super::membership::{Member, View};
use super::mesh::Mesh;
use super::message::{Reply, Report, Request};

/// A node that takes longer over a report gets no work until it has given one.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// The value of the annotation `node` that keeps an action where its request arrives.
const ANY_NODE: &str = "*";

pub struct Placement {
    mesh: Arc<Mesh>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    view: Arc<View>,
    placer: Placer,
    /// By the node's lease.
    polls: HashMap<i64, Poll>,
    /// The last finished window of storage traffic, and what nodes have reported for it.
    window: u64,
    traffic: HashMap<u64, Traffic>,
}

/// The state of asking one node for reports.
#[derive(Clone, Copy, Default)]
struct Poll {
    /// The last window whose traffic it has reported.
    window: u64,
    is_being_asked: bool,
    /// It did not answer the last request.
    is_silent: bool,
}

/// Where work is to run.
pub enum Place {
    Here,
    There { view: Arc<View>, node: usize, must_accept: bool },
}

/// The same on every node, and across an action's versions.
pub fn action_id(source: &Source) -> u64 {
    hash(hash(0, source.namespace.as_bytes()), source.name.as_bytes())
}

impl State {
    fn record_report(
        &mut self,
        lease: i64,
        report: Option<&Report>,
        window: Option<u64>,
        traffic: &HashMap<u64, Traffic>,
    ) {
        let Some(node) = self.view.members.iter().position(|member| member.lease == lease) else {
            return;
        };
        self.placer
            .set_load(node, report.filter(|it| it.has_lease && !it.is_draining).map(|it| it.load));
        let poll = self.polls.entry(lease).or_default();
        (poll.is_being_asked, poll.is_silent) = (false, report.is_none());
        if window == Some(self.window) {
            poll.window = self.window;
            traffic
                .iter()
                .for_each(|(&action, more)| self.traffic.entry(action).or_default().absorb(more));
        }
    }

    fn follow(&mut self, view: Arc<View>) {
        if !Arc::ptr_eq(&view, &self.view) {
            self.placer
                .set_nodes(Arc::clone(&view.ring), view.members.iter().map(|it| it.name.as_str()));
            self.polls.retain(|&lease, _| view.members.iter().any(|it| it.lease == lease));
            self.view = view;
        }
    }

    fn choose(&mut self, action: &Deployed, payload: &[u8]) -> Option<usize> {
        self.placer.choose(action_id(&action.source), || hash(0, payload), clock::monotonic())
    }

    fn overload(&self) -> Option<f32> {
        self.placer.load(self.view.own?).filter(|&load| load >= OVERLOADED)
    }

    /// The node of this name, if it takes work.
    fn named(&self, name: &str) -> Option<usize> {
        let node = self.view.members.iter().position(|member| member.name == name);
        node.filter(|&node| self.placer.load(node).is_some())
    }
}

impl Placement {
    pub(super) fn new(mesh: Arc<Mesh>) -> Self {
        Self { mesh, state: Mutex::default() }
    }

    /// Runs until it is dropped. This node's own report is asked for as the others' are.
    pub(super) async fn gather_reports(self: Arc<Self>) {
        let (mut ticks, mut next) = (tokio::time::interval(REPORT_INTERVAL), 0);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut views = self.mesh.membership.views.subscribe();
        loop {
            tokio::select! {
                _ = ticks.tick() => {}
                _ = views.changed() => {}
            }
            let (view, now) = (self.mesh.membership.view(), clock::monotonic());
            self.mesh.keep_only(&view);
            let state = &mut *self.state.lock();
            state.follow(Arc::clone(&view));
            let finished =
                window_at(clock::epoch().saturating_sub(REPORT_INTERVAL)).saturating_sub(1);
            if std::mem::replace(&mut state.window, finished) != finished {
                state.placer.learn(&std::mem::take(&mut state.traffic), now);
                state.placer.relax(now);
            }
            // At first, and whenever the members change, it asks those that it knows nothing of.
            let count = view.members.len();
            let unknown =
                (0..count).filter(|&node| !state.polls.contains_key(&view.members[node].lease));
            let in_turn = (next..next + REPORTS_PER_ROUND.min(count)).map(|node| node % count);
            next = (next + REPORTS_PER_ROUND) % count.max(1);
            for node in unknown.chain(in_turn).chain(view.own).collect::<Vec<_>>() {
                let poll = state.polls.entry(view.members[node].lease).or_default();
                if !std::mem::replace(&mut poll.is_being_asked, true) {
                    let window = (poll.window != finished).then_some(finished);
                    tokio::spawn(
                        Arc::clone(&self).ask_for_report(view.members[node].clone(), window),
                    );
                }
            }
        }
    }

    async fn ask_for_report(self: Arc<Self>, member: Member, window: Option<u64>) {
        let asking = self.mesh.ask_any(&member, Request::Report(window));
        let (report, traffic) = match timeout(REPORT_TIMEOUT, asking).await {
            Ok(Ok(Reply::Report(report, traffic))) => (Some(report), traffic),
            _ => Default::default(),
        };
        self.state.lock().record_report(member.lease, report.as_ref(), window, &traffic);
    }

    pub fn is_answering(&self, member: &Member) -> bool {
        self.state.lock().polls.get(&member.lease).is_none_or(|poll| !poll.is_silent)
    }

    /// `refusals` counts the nodes that have answered that they are too busy for this call.
    pub fn place(&self, action: &Deployed, payload: &[u8], refusals: u32) -> Place {
        let state = &mut *self.state.lock();
        let own = state.view.own.filter(|&own| state.placer.load(own).is_some());
        let find = |name| if name == ANY_NODE { own } else { state.named(name) };
        let named = action.node.as_deref().and_then(find);
        let node = named.or_else(|| state.choose(action, payload));
        let Some(node) = node.filter(|&node| Some(node) != state.view.own) else {
            return Place::Here;
        };
        let must_accept = named.is_some() || state.placer.must_insist(node, refusals);
        Place::There { view: Arc::clone(&state.view), node, must_accept }
    }

    /// This node's load, if it is overloaded.
    pub fn overload(&self) -> Option<f32> {
        self.state.lock().overload()
    }

    pub fn note_load(&self, member: &Member, load: f32) {
        let state = &mut *self.state.lock();
        if let Some(node) = state.named(&member.name) {
            state.placer.set_load(node, Some(load));
        }
    }

    /// The node for a workflow's stage, or none if it is to run wherever the one before it did.
    pub fn place_stage(&self, action: &Deployed, payload: &[u8]) -> Option<String> {
        let state = &mut *self.state.lock();
        let node = match action.node.as_deref() {
            Some(name) => state.named(name),
            None if state.overload().is_some() => state.choose(action, payload),
            None => None,
        };
        node.map(|node| state.view.members[node].name.clone())
    }
}
