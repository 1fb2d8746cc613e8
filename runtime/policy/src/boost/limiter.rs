//! Divides a server's share of power into a RAPL limit for each package.
//!
//! The packages' budget is the share less what the rest of the server draws. It is worked out
//! afresh at each step and never accumulated, so a late reading cannot wind the limits up or down.

/// The time between two steps. RAPL needs about this long to follow a new limit.
pub const PERIOD_SECONDS: f64 = 0.5;
/// The draw is held to this part of the share, which leaves room for noise.
const AIM: f64 = 0.98;
/// This part of the share is divided among the packages as room to grow. A package that uses its
/// room gets more at the next step, until it has as much as the others.
const ROOM: f64 = 0.03;
/// Of the watts that are spare, a package whose draw is rising gets this many times another's part.
const RISING_WEIGHT: f64 = 20.0;
/// No limit is set below this part of a package's TDP. A package idles at about that, and a lower
/// limit would stall its work and save little.
const FLOOR: f64 = 1.0 / 3.0;
/// The time constant with which a package's draw above its limit is learnt.
const EXCESS_SECONDS: f64 = 3.0;
/// RAPL may hold a package this far under its limit.
const ACCURACY: f64 = 0.015;
/// Boosts are cut once a limit has held a package back for this many steps in a row.
const THROTTLED_STEPS: u32 = 2;

/// A package whose limit can be set.
#[derive(Clone, Copy, Debug)]
pub struct Package {
    /// Its mean draw since the last step.
    pub watts: f64,
    pub tdp_watts: f64,
    /// The limit that it has otherwise, which is never exceeded.
    pub ceiling_watts: f64,
}

/// What RAPL's limits are doing for the share.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Backstop {
    /// No limit can be set.
    Absent,
    Ready,
    /// A limit is slowing a package, and so the work that has no boost too.
    Throttling,
}

#[derive(Clone, Debug, Default)]
pub struct Limiter {
    /// One for each package, while there are limits.
    records: Vec<Record>,
    has_packages: bool,
    stepped_at: f64,
    throttled_steps: u32,
    is_exhausted: bool,
}

/// A package as of the last step.
#[derive(Clone, Copy, Debug)]
struct Record {
    watts: f64,
    limit_watts: f64,
    /// What it has been drawing above its limit. RAPL is not exact, and without its clamp bit it
    /// slows no core below the base frequency.
    excess_watts: f64,
}

impl Package {
    fn floor_watts(&self) -> f64 {
        (FLOOR * self.tdp_watts).min(self.ceiling_watts)
    }
}

impl Record {
    fn is_reached(&self, package: &Package, room: f64) -> bool {
        let margin = (room / 4.0).max(ACCURACY * self.limit_watts);
        self.limit_watts < package.ceiling_watts && package.watts > self.limit_watts - margin
    }
}

/// The highest level at which `sum` is within the budget. `sum` must not fall as the level rises.
fn highest_level(budget: f64, sum: impl Fn(f64) -> f64) -> f64 {
    let (mut low, mut high) = (0.0, budget.max(0.0));
    for _ in 0..24 {
        let level = f64::midpoint(low, high);
        *(if sum(level) <= budget { &mut low } else { &mut high }) = level;
    }
    low
}

/// Returns each package's limit, and whether the budget is less than they want.
///
/// Every package may grow by `room`, but only one that is rising is expected to. So a busy package
/// gets all that an idle one leaves, and two busy ones get the same part of their TDP.
fn divide(budget: f64, room: f64, packages: &[(Package, bool)]) -> (Vec<f64>, bool) {
    let grown = |package: &Package, watts: f64| (package.watts + watts).min(package.ceiling_watts);
    let wanted = |(package, is_rising): &(Package, bool)| {
        grown(package, if *is_rising { room } else { 0.0 })
    };
    if packages.iter().map(wanted).sum::<f64>() > budget {
        let fair =
            |package: &Package, level: f64| (level * package.tdp_watts).max(package.floor_watts());
        let sum = |level| packages.iter().map(|it| fair(&it.0, level).min(wanted(it))).sum();
        let level = highest_level(budget, sum);
        return (
            packages.iter().map(|(it, _)| fair(it, level).min(grown(it, room))).collect(),
            true,
        );
    }
    let part = |(package, is_rising): &(Package, bool), level: f64| {
        grown(package, if *is_rising { room + RISING_WEIGHT * level } else { level })
    };
    let level = highest_level(budget, |level| packages.iter().map(|it| part(it, level)).sum());
    (packages.iter().map(|it| part(it, level).max(grown(&it.0, room))).collect(), false)
}

impl Limiter {
    /// Returns each package's limit. `watts` are the server's share and its draw, over the same
    /// time as the packages'. Without them there are no limits.
    pub fn step(&mut self, now: f64, watts: Option<(f64, f64)>, packages: &[Package]) -> Vec<f64> {
        if watts.is_none() || packages.len() != self.records.len() {
            *self = Self { has_packages: !packages.is_empty(), ..Self::default() };
        }
        let Some((share_watts, draw_watts)) = watts else { return Vec::new() };
        let unlimited =
            |it: &Package| Record { watts: it.watts, limit_watts: f64::MAX, excess_watts: 0.0 };
        if self.records.is_empty() {
            self.records = packages.iter().map(unlimited).collect();
        }
        let seconds = now - std::mem::replace(&mut self.stepped_at, now);
        for (package, record) in packages.iter().zip(&mut self.records) {
            let gap = package.watts - record.limit_watts - record.excess_watts;
            let step = gap * (1.0 - (-seconds / EXCESS_SECONDS).exp());
            record.excess_watts = (record.excess_watts + step).max(0.0);
        }

        let all = || packages.iter().zip(&self.records);
        let counted: f64 = all().map(|(package, record)| package.watts - record.excess_watts).sum();
        let budget = AIM * share_watts - (draw_watts - counted);
        let room = ROOM * share_watts / packages.len() as f64;
        let rising = all().map(|(package, record)| {
            (
                *package,
                record.is_reached(package, room) || package.watts > record.watts + room / 2.0,
            )
        });
        let (parts, is_short) = divide(budget, room, &Vec::from_iter(rising));

        let is_throttled = is_short && all().any(|(package, it)| it.is_reached(package, room));
        self.throttled_steps = if is_throttled { self.throttled_steps + 1 } else { 0 };
        self.is_exhausted = draw_watts > share_watts;
        for ((package, record), part) in packages.iter().zip(&mut self.records).zip(parts) {
            self.is_exhausted &= part <= package.floor_watts();
            (record.watts, record.limit_watts) = (package.watts, part.max(package.floor_watts()));
        }
        self.records.iter().map(|record| record.limit_watts).collect()
    }

    pub fn backstop(&self) -> Backstop {
        match () {
            () if !self.has_packages => Backstop::Absent,
            () if self.throttled_steps < THROTTLED_STEPS => Backstop::Ready,
            () => Backstop::Throttling,
        }
    }

    /// Whether the server is over its share though every limit is at its floor.
    pub fn is_exhausted(&self) -> bool {
        self.is_exhausted && self.backstop() == Backstop::Throttling
    }
}
