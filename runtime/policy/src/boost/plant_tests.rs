//! The estimator, the limiter and the governor, on simulated servers in simulated time.

use std::collections::VecDeque;

use manx_types::{CoreSet, Khz};

use super::calendar::WeekTime;
use super::draw::{Basis, DrawEstimator, MeterReading};
use super::governor::{BoostLimits, Candidate, Governor, Inputs, Priority};
use super::limiter::{Limiter, PERIOD_SECONDS, Package};
use crate::placement::hash;

const SEEDS: u64 = 100;
/// The plant moves in steps of a quarter of a second.
const STEPS_A_SECOND: usize = 4;
const STEP_SECONDS: f64 = 1.0 / STEPS_A_SECOND as f64;
const SETTLING_SECONDS: usize = 10;
const IDLE_TDPS: f64 = 0.25;

struct Random(u64);

impl Random {
    fn between(&mut self, least: f64, most: f64) -> f64 {
        self.0 = hash(self.0, b"next");
        least + (most - least) * (self.0 >> 11) as f64 / (1_u64 << 53) as f64
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.0 = hash(self.0, b"pick");
        choices[usize::from(self.0.to_le_bytes()[0]) % choices.len()]
    }
}

#[derive(Clone, Copy, Debug)]
struct Socket {
    tdp_watts: f64,
    /// What its work would draw with no limit.
    wanted_watts: f64,
    /// RAPL holds it to this multiple of its limit.
    inaccuracy: f64,
    watts: f64,
}

#[derive(Clone, Copy, Debug)]
struct Meter {
    delay_seconds: usize,
    interval_seconds: usize,
    names_interval: bool,
    /// How often it has a new figure.
    period_seconds: usize,
    noise: f64,
    is_unknown: bool,
    is_stuck: bool,
    shown_watts: f64,
}

struct Server {
    random: Random,
    sockets: Vec<Socket>,
    /// The time constant with which a socket follows its limit.
    response_seconds: f64,
    load_noise: f64,
    /// The wall's watts for each of RAPL's, and those that depend on nothing.
    slope: f64,
    other_watts: f64,
    meter: Meter,
    share_watts: f64,
    is_capped: bool,
    /// What a full boost of the first socket really adds. The governor's guess is 100 W.
    boost_watts: Option<f64>,
    /// The wall's draw at each step, latest first.
    draws: VecDeque<f64>,
    steps: usize,
    agent: Agent,
}

#[derive(Default)]
struct Agent {
    estimator: DrawEstimator,
    limiter: Limiter,
    governor: Governor,
    limits: Vec<f64>,
    /// The part of a full boost that is granted.
    boost: f64,
    /// Each socket's joules since the last tick.
    joules: Vec<f64>,
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

impl Server {
    /// A server that has long been under a load at which it needs more than its share.
    fn new(seed: u64) -> Self {
        let mut random = Random(seed);
        let (count, tdp_watts) = (random.pick(&[1, 2, 2, 2, 4]), random.between(150.0, 350.0));
        let sockets = Vec::from_iter((0..count).map(|_| {
            let wanted_watts = tdp_watts * random.between(0.85, 1.0);
            let inaccuracy = random.between(0.99, 1.04);
            Socket { tdp_watts, wanted_watts, inaccuracy, watts: wanted_watts }
        }));
        let interval_seconds = random.pick(&[1, 1, 2, 10, 60, 300, 300]);
        let meter = Meter {
            delay_seconds: random.pick(&[0, 1, 2, 3]),
            interval_seconds,
            names_interval: random.pick(&[true, true, false]),
            period_seconds: if interval_seconds < 60 { 1 } else { random.pick(&[1, 10]) },
            noise: random.between(0.0, 0.01),
            is_unknown: false,
            is_stuck: false,
            shown_watts: 0.0,
        };
        let mut server = Self {
            response_seconds: random.between(0.1, 1.0),
            load_noise: random.between(0.0, 0.03),
            slope: random.between(1.02, 1.15),
            other_watts: random.between(60.0, 130.0) * f64::from(count),
            meter,
            share_watts: 0.0,
            is_capped: true,
            boost_watts: None,
            draws: VecDeque::new(),
            steps: 0,
            agent: Agent { joules: vec![0.0; sockets.len()], ..Agent::default() },
            sockets,
            random,
        };
        server.share_watts = server.wall_watts() * server.random.between(0.8, 0.95);
        server.draws.resize(310 * STEPS_A_SECOND, server.wall_watts());
        server
    }

    /// The memory draws more with the packages, and has no limit.
    fn rapl_watts(package_watts: f64) -> f64 {
        20.0 + 1.08 * package_watts
    }

    fn wall_watts(&self) -> f64 {
        let packages = self.sockets.iter().map(|socket| socket.watts).sum();
        self.other_watts + self.slope * Self::rapl_watts(packages)
    }

    /// Sets each socket's load, in TDPs. The last figure stands for any further sockets.
    fn load(&mut self, tdps: &[f64]) {
        for (index, socket) in self.sockets.iter_mut().enumerate() {
            socket.wanted_watts = socket.tdp_watts * tdps[index.min(tdps.len() - 1)];
        }
    }

    fn now(&self) -> f64 {
        self.steps as f64 * STEP_SECONDS
    }

    fn step_plant(&mut self) {
        let weight = 1.0 - (-STEP_SECONDS / self.response_seconds).exp();
        for (index, socket) in self.sockets.iter_mut().enumerate() {
            let boost = self.boost_watts.filter(|_| index == 0).unwrap_or(0.0) * self.agent.boost;
            let noise = self.random.between(-self.load_noise, self.load_noise);
            let limit = self.agent.limits.get(index).map_or(f64::MAX, |it| it * socket.inaccuracy);
            let goal = (socket.wanted_watts * (1.0 + noise) + boost).min(limit);
            socket.watts += weight * (goal.max(IDLE_TDPS * socket.tdp_watts) - socket.watts);
            self.agent.joules[index] += socket.watts * STEP_SECONDS;
        }
        self.draws.pop_back();
        self.draws.push_front(self.wall_watts());
        let meter = &mut self.meter;
        if self.steps % (meter.period_seconds * STEPS_A_SECOND) == 0 && !meter.is_stuck {
            let span = self.draws.iter().skip(meter.delay_seconds * STEPS_A_SECOND);
            let watts = mean(span.take(meter.interval_seconds * STEPS_A_SECOND).copied());
            let noise = self.random.between(-meter.noise, meter.noise);
            meter.shown_watts = (watts * (1.0 + noise)).round();
        }
        self.steps += 1;
    }

    fn poll_meter(&mut self) {
        let Meter { shown_watts: watts, interval_seconds, names_interval, .. } = self.meter;
        let interval_seconds = names_interval.then_some(interval_seconds as f64);
        let read_at = self.now();
        let reading = MeterReading { watts, interval_seconds, read_at, expires_at: read_at + 3.0 };
        if !self.meter.is_unknown {
            self.agent.estimator.record_meter(reading);
        }
    }

    fn tick(&mut self) {
        let (now, agent) = (self.now(), &mut self.agent);
        let package = |(socket, joules): (&Socket, &mut f64)| Package {
            watts: std::mem::take(joules) / PERIOD_SECONDS,
            tdp_watts: socket.tdp_watts,
            ceiling_watts: 2.0 * socket.tdp_watts,
        };
        let packages = Vec::from_iter(self.sockets.iter().zip(&mut agent.joules).map(package));
        let rapl_watts = Self::rapl_watts(packages.iter().map(|it| it.watts).sum());
        agent.estimator.record_rapl(now, Some(rapl_watts));
        let draw =
            agent.estimator.estimate(now, None).filter(|_| self.is_capped || agent.boost > 0.0);
        let watts = draw.map(|(reading, _)| (self.share_watts, reading.watts));
        agent.limits = agent.limiter.step(now, watts, &packages);
    }

    fn govern(&mut self) {
        let (now, agent) = (self.now(), &mut self.agent);
        let limits = BoostLimits::new(Khz(2_000_000), Khz(3_500_000), 5.0, 1e6);
        let cores: CoreSet = "0-19".parse().unwrap();
        let (key, priority) = (0, Priority::Metric);
        let candidate = Candidate {
            key,
            priority,
            cores,
            physical_cores: 20.0,
            busy: 1.0,
            starts_in_seconds: 0,
        };
        let inputs = Inputs {
            now,
            at: WeekTime::new(0),
            reading: agent.estimator.estimate(now, None).map(|(reading, _)| reading),
            share_watts: Some(self.share_watts),
            backstop: agent.limiter.backstop(),
            candidates: &[candidate],
            reserved: &[],
        };
        let mut decisions = Vec::new();
        agent.governor.decide(&limits, &inputs, &mut decisions);
        let granted = limits.steps().iter().find(|step| Some(step.0) == decisions[0].khz);
        agent.boost = granted.map_or(0.0, |step| step.1 / 5.0);
    }

    /// Returns the mean draw in each second, in shares.
    fn run(&mut self, seconds: usize) -> Vec<f64> {
        let second = |_| {
            for step in 1..=STEPS_A_SECOND {
                self.step_plant();
                if step == 1 {
                    self.poll_meter();
                }
                if step % 2 == 0 {
                    self.tick();
                }
                if self.boost_watts.is_some() {
                    self.govern();
                }
            }
            mean(self.draws.iter().take(STEPS_A_SECOND).copied()) / self.share_watts
        };
        (0..seconds).map(second).collect()
    }
}

/// Runs a scenario on every seeded server. Each list of draws that it returns must lie within
/// `bounds` from the tenth second on. `--nocapture` shows the figures.
fn check(name: &str, bounds: (f64, f64), scenario: impl Fn(&mut Server) -> Vec<f64>) {
    let (mut times, mut least, mut most, mut failed) = (Vec::new(), f64::MAX, 0.0_f64, Vec::new());
    for seed in 0..SEEDS {
        let mut server = Server::new(seed);
        let draws = scenario(&mut server);
        let last_outside = draws.iter().rposition(|draw| !(bounds.0..=bounds.1).contains(draw));
        let seconds = last_outside.map_or(0, |index| index + 1);
        for &draw in &draws[SETTLING_SECONDS..] {
            (least, most) = (least.min(draw), most.max(draw));
        }
        times.push(seconds);
        if seconds > SETTLING_SECONDS {
            failed.push(format!(
                "seed {seed}: {:.3} at {seconds} s, {:?}",
                draws[seconds - 1],
                server.meter
            ));
        }
    }
    times.sort_unstable();
    let (median, longest) = (times[times.len() / 2], times[times.len() - 1]);
    println!(
        "{name}: settles in {median} s (at most {longest}), then {least:.3} to {most:.3} shares"
    );
    assert!(failed.is_empty(), "{name}: {} failed\n{}", failed.len(), failed.join("\n"));
}

/// The meters themselves are up to 1% out.
const BAND: (f64, f64) = (0.9, 1.01);

#[test]
fn a_new_agent_settles_just_under_the_share_and_stays_there() {
    check("start", BAND, |server| server.run(400));
}

#[test]
fn a_load_that_comes_after_idling_is_held_to_the_share() {
    check("load up", BAND, |server| {
        server.load(&[0.3]);
        server.run(330);
        server.load(&[1.0]);
        server.run(330)
    });
}

#[test]
fn a_share_that_moves_is_followed() {
    for (name, factor) in [("share cut", 0.9), ("share raised", 1.05)] {
        check(name, BAND, |server| {
            server.run(30);
            server.share_watts *= factor;
            server.run(60)
        });
    }
}

#[test]
fn a_busy_socket_gets_what_idle_ones_leave_and_gives_it_back() {
    check("one busy socket", BAND, |server| {
        server.run(30);
        let (count, tdp_watts) = (server.sockets.len() as f64, server.sockets[0].tdp_watts);
        let packages = tdp_watts * (0.8 + 0.45 * (count - 1.0));
        server.share_watts = server.other_watts + server.slope * Server::rapl_watts(packages);
        server.load(&[1.4, 0.4]);
        server.run(60)
    });
    check("all busy again", BAND, |server| {
        server.run(5);
        server.load(&[1.8, 0.3]);
        server.run(60);
        server.load(&[1.2]);
        let draws = server.run(40);
        let limits = &server.agent.limits;
        assert!(limits.iter().all(|limit| (limit / limits[0] - 1.0).abs() < 0.02), "{limits:?}");
        draws
    });
}

#[test]
fn a_meter_that_falls_silent_or_hangs_leaves_the_offset_in_use() {
    for (name, is_stuck) in [("unknown", false), ("stuck", true)] {
        check(name, BAND, |server| {
            server.is_capped = false;
            server.run(20);
            (server.meter.is_unknown, server.meter.is_stuck) = (!is_stuck, is_stuck);
            server.is_capped = true;
            server.run(120)
        });
    }
}

#[test]
fn power_that_only_a_quick_meter_sees_is_made_up_for() {
    for (name, shares) in [("fans up", 0.06), ("fans down", -0.06)] {
        check(name, BAND, |server| {
            (server.meter.interval_seconds, server.meter.period_seconds) = (1, 1);
            server.run(30);
            server.other_watts += shares * server.share_watts;
            server.run(60)
        });
    }
}

#[test]
fn boosts_fill_the_share_and_are_cut_before_other_work_is_slowed() {
    check("boost", (0.0, 1.0), |server| {
        server.is_capped = false;
        server.run(2);
        server.load(&[0.5]);
        server.run(30);
        server.share_watts = server.wall_watts() / 0.85;
        let spare_watts = 0.15 * server.share_watts;
        server.boost_watts = Some(spare_watts * server.random.between(1.0, 2.0));
        let mut draws = server.run(30);
        let mut throttled_seconds = 0;
        for _ in 0..100 {
            draws.extend(server.run(1));
            let socket = server.sockets[0];
            let wanted = socket.wanted_watts + server.agent.boost * server.boost_watts.unwrap();
            throttled_seconds += u32::from(socket.watts < 0.95 * wanted);
        }
        assert!(throttled_seconds <= 10, "other work was slowed for {throttled_seconds} s");
        assert!(mean(draws.iter().copied()) > 0.9, "{draws:?}");
        draws
    });
}

#[test]
fn a_share_that_cannot_be_met_leaves_a_third_of_tdp() {
    let mut server = Server::new(1);
    server.share_watts = server.other_watts;
    server.run(20);
    let floors = Vec::from_iter(server.sockets.iter().map(|it| (it.tdp_watts / 3.0).round()));
    assert_eq!(Vec::from_iter(server.agent.limits.iter().map(|it| it.round())), floors);
    assert!(server.agent.limiter.is_exhausted());
}

#[test]
fn an_old_offset_gives_way_to_the_margin_or_to_no_reading() {
    let mut server = Server::new(1);
    server.run(330);
    server.meter.is_unknown = true;
    let basis = |server: &Server, margin_watts| {
        server.agent.estimator.estimate(server.now(), margin_watts).map(|(_, basis)| basis)
    };
    server.run(590);
    assert_eq!(basis(&server, Some(1.0)), Some(Basis::Meter));
    server.run(20);
    assert_eq!([basis(&server, Some(1.0)), basis(&server, None)], [Some(Basis::Margin), None]);
}

#[test]
fn without_rapl_a_boost_is_not_raised_again_while_a_slow_meter_hides_it() {
    let mut server = Server::new(1);
    (server.meter.interval_seconds, server.meter.names_interval) = (300, true);
    (server.load_noise, server.share_watts) = (0.0, server.wall_watts() + 50.0);
    server.boost_watts = Some(100.0 / (1.08 * server.slope));
    for _ in 0..900 {
        (0..STEPS_A_SECOND).for_each(|_| server.step_plant());
        server.poll_meter();
        server.govern();
        assert!(server.wall_watts() <= server.share_watts * 1.005, "at {} s", server.now());
    }
    assert!(server.agent.boost > 0.2);
}
