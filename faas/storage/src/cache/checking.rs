//! Model-checks [`Controller`] with one item, a Redis, and members that fail and join.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use stateright::{Checker, HasDiscoveries, Model, Property};

use super::protocol::{Controller, Domain, Effect, Envelope, Message};
use crate::peers::Incarnation;

const FRESH: &str = "no node can serve a stale value";
const LIVE: &str = "every write gets its token";

/// The item is whether it stands for a whole application.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
struct Members(i64, Vec<Incarnation>);

impl Domain for Members {
    type Item = bool;

    fn epoch(&self) -> i64 {
        self.0
    }

    fn members(&self) -> impl Iterator<Item = Incarnation> {
        self.1.iter().copied()
    }

    /// The youngest, so that a join moves it.
    fn home(&self, _: &bool) -> Incarnation {
        self.1[self.1.len() - 1]
    }

    fn is_whole(item: &bool) -> bool {
        *item
    }
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
struct Host {
    controller: Controller<Members, bool>,
    cached: Option<u8>,
    is_waiting: bool,
    /// It has sent a write that Redis has not run.
    is_writing: bool,
    must_fence: bool,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
struct World {
    view: Members,
    hosts: BTreeMap<Incarnation, Host>,
    wires: BTreeMap<(Incarnation, Incarnation), VecDeque<Envelope<bool>>>,
    redis: u8,
    /// Failed nodes whose writes are still on their way to Redis.
    late: BTreeSet<Incarnation>,
    left: Budget,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
struct Budget {
    reads: u8,
    writes: u8,
    evictions: u8,
    failures: u8,
    joins: u8,
}

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Read(Incarnation),
    Write(Incarnation),
    Land(Incarnation),
    Evict(Incarnation),
    Deliver(Incarnation, Incarnation),
    Notice(Incarnation),
    Fence(Incarnation),
    Fail(Incarnation),
    Join,
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    NoInvalidation,
    NoFence,
}

#[derive(Clone, Copy)]
struct Protocol {
    nodes: Incarnation,
    item: bool,
    budget: Budget,
    flaw: Flaw,
}

impl World {
    fn host(&mut self, node: Incarnation) -> &mut Host {
        self.hosts.get_mut(&node).unwrap()
    }

    fn start(&mut self, node: Incarnation) {
        let controller = Controller::new(self.view.clone());
        let (cached, is_waiting, is_writing, must_fence) = Default::default();
        self.hosts.insert(node, Host { controller, cached, is_waiting, is_writing, must_fence });
        self.host(node).controller.announce();
    }

    /// As the real driver does, it fills the cache whenever it may.
    fn settle(&mut self, item: bool) {
        for (&node, host) in &mut self.hosts {
            while let Some(effect) = host.controller.effects.pop_front() {
                match effect {
                    Effect::Send(to, envelope) if to == node => {
                        host.controller.receive(node, envelope)
                    }
                    Effect::Send(to, envelope) => {
                        self.wires.entry((node, to)).or_default().push_back(envelope)
                    }
                    Effect::Readable(_) => {}
                    Effect::Writable(_) => {
                        (host.is_waiting, host.is_writing, host.cached) = (false, true, None)
                    }
                    Effect::Lost(_) => host.cached = None,
                }
            }
            if host.controller.may_cache(&item) && !host.is_writing {
                host.cached.get_or_insert(self.redis);
            }
        }
        self.wires
            .retain(|(_, to), envelopes| !envelopes.is_empty() && self.hosts.contains_key(to));
    }

    fn is_quiet(&self) -> bool {
        let is_done = |host: &Host| {
            !host.is_writing && !host.must_fence && host.controller.domain == self.view
        };
        self.wires.is_empty() && self.hosts.values().all(is_done)
    }
}

impl Protocol {
    fn deliver(&self, world: &mut World, from: Incarnation, to: Incarnation) {
        let envelope = world.wires.get_mut(&(from, to)).unwrap().pop_front().unwrap();
        if let (Message::Recall(item, None), Flaw::NoInvalidation) = (&envelope.message, self.flaw)
        {
            let pretence = Envelope { epoch: envelope.epoch, message: Message::Hold(*item, None) };
            return world.wires.entry((to, from)).or_default().push_back(pretence);
        }
        world.host(to).controller.receive(from, envelope);
    }

    fn take(&self, world: &mut World, step: Step) {
        let (item, view, left) = (self.item, world.view.clone(), &mut world.left);
        match step {
            Step::Read(node) => {
                left.reads -= 1;
                world.host(node).controller.want_to_read(&item);
            }
            Step::Write(node) => {
                left.writes -= 1;
                let host = world.host(node);
                host.is_writing = host.controller.pin(&item);
                (host.is_waiting, host.cached) =
                    (!host.is_writing, host.cached.filter(|_| !host.is_writing));
            }
            Step::Land(node) => {
                world.redis += 1;
                if !world.late.remove(&node) {
                    world.host(node).is_writing = false;
                    world.host(node).controller.unpin(&item);
                }
            }
            Step::Evict(node) => {
                left.evictions -= 1;
                world.host(node).controller.evict(&item);
            }
            Step::Deliver(from, to) => self.deliver(world, from, to),
            Step::Notice(node) => {
                let host = world.host(node);
                host.must_fence = view.1[0] == node && self.flaw != Flaw::NoFence;
                host.controller.adopt(view);
                if !host.must_fence {
                    host.controller.announce();
                }
            }
            Step::Fence(node) => {
                let Members(epoch, known) = world.host(node).controller.domain.clone();
                world.late.retain(|late| known.contains(late) || *late >= self.nodes + epoch);
                world.host(node).must_fence = false;
                world.host(node).controller.announce();
            }
            // Its lease has run out, so it serves nothing more.
            Step::Fail(node) => {
                left.failures -= 1;
                let failed = world.hosts.remove(&node).unwrap();
                world.late.extend(failed.is_writing.then_some(node));
                world.view = Members(view.0 + 1, world.hosts.keys().copied().collect());
            }
            Step::Join => {
                left.joins -= 1;
                let node = self.nodes + view.0;
                world.view = Members(view.0 + 1, [view.1, vec![node]].concat());
                world.start(node);
            }
        }
    }
}

impl Model for Protocol {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        let (view, (hosts, wires, late)) =
            (Members(0, (0..self.nodes).collect()), Default::default());
        let mut world = World { view, hosts, wires, redis: 0, late, left: self.budget };
        (0..self.nodes).for_each(|node| world.start(node));
        world.settle(self.item);
        while let Some(&(from, to)) = world.wires.keys().next() {
            self.deliver(&mut world, from, to);
            world.settle(self.item);
        }
        vec![world]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        let left = world.left;
        for (&node, host) in &world.hosts {
            let possible = [
                (Step::Read(node), left.reads > 0 && host.cached.is_none()),
                (Step::Write(node), left.writes > 0 && !host.is_waiting && !host.is_writing),
                (Step::Land(node), host.is_writing),
                (Step::Evict(node), left.evictions > 0),
                (Step::Notice(node), host.controller.domain != world.view),
                (Step::Fence(node), host.must_fence),
                (Step::Fail(node), left.failures > 0),
            ];
            steps.extend(
                possible.into_iter().filter_map(|(step, is_possible)| is_possible.then_some(step)),
            );
        }
        steps.extend(world.late.iter().copied().map(Step::Land));
        steps.extend(world.wires.keys().map(|&(from, to)| Step::Deliver(from, to)));
        steps.extend((left.joins > 0).then_some(Step::Join));
    }

    fn next_state(&self, world: &World, step: Step) -> Option<World> {
        let mut world = world.clone();
        self.take(&mut world, step);
        world.settle(self.item);
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(FRESH, |_, it: &World| {
                it.hosts.values().all(|host| host.cached.is_none_or(|value| value == it.redis))
            }),
            Property::always(LIVE, |_, it: &World| {
                !it.is_quiet() || it.hosts.values().all(|host| !host.is_waiting)
            }),
            Property::sometimes("two nodes cache a written value", |_, it: &World| {
                it.redis > 0 && it.hosts.values().filter(|host| host.cached.is_some()).count() > 1
            }),
        ]
    }
}

fn protocol(nodes: Incarnation, [reads, writes, evictions, failures, joins]: [u8; 5]) -> Protocol {
    let budget = Budget { reads, writes, evictions, failures, joins };
    Protocol { nodes, item: false, budget, flaw: Flaw::None }
}

fn holds(protocol: Protocol) {
    for item in [false, true] {
        let checker = Protocol { item, ..protocol }.checker().threads(2).spawn_dfs().join();
        println!("{} states", checker.unique_state_count());
        checker.assert_properties();
    }
}

fn goes_stale(protocol: Protocol) -> bool {
    let checker = protocol.checker().finish_when(HasDiscoveries::AnyFailures);
    checker.spawn_dfs().join().discovery(FRESH).is_some()
}

#[test]
fn reads_writes_and_evictions_keep_caches_fresh() {
    holds(protocol(3, [2, 2, 1, 0, 0]));
}

#[test]
fn so_do_a_failure_and_a_join() {
    holds(protocol(3, [2, 1, 0, 1, 0]));
    holds(protocol(2, [2, 1, 0, 0, 1]));
}

#[test]
#[ignore = "it takes minutes; make test-full runs it"]
fn so_do_all_of_them_together() {
    holds(protocol(2, [2, 2, 0, 1, 1]));
    holds(protocol(3, [2, 2, 1, 1, 0]));
}

#[test]
fn the_check_fails_without_an_invalidation_or_without_the_fence() {
    assert!(goes_stale(Protocol { flaw: Flaw::NoInvalidation, ..protocol(3, [2, 1, 0, 0, 0]) }));
    assert!(goes_stale(Protocol { flaw: Flaw::NoFence, ..protocol(2, [1, 1, 0, 1, 0]) }));
}
