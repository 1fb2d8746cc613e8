//! A rack's synthetic load: virtual machines of a few services, with daily and weekly rhythms.

use std::f64::consts::TAU;

use manx_policy::boost::calendar::{DAY_SECONDS, WeekTime};
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use super::{SERVERS, TICK_SECONDS};
use crate::numbers::Random;

pub(super) const VMS: usize = 8;
pub(super) const VM_CORES: usize = 8;
const IDLE_WATTS: f64 = 150.0;
const BUSY_CORE_WATTS: f64 = 5.0;
const SERVICES: usize = 20;
/// So 45% of the cores ask for boosts, as in the paper's fleet.
const BOOSTED_SERVICES: usize = 9;
const WEEKEND_SHARE: f64 = 0.4;
/// A service asks because its load has jumped by this.
const SURGE: f64 = 0.2;
/// The spread of the noise in utilisation, and how many seconds it takes to fade.
const SERVICE_NOISE: (f64, f64) = (0.06, 3600.0);
const VM_NOISE: (f64, f64) = (0.08, 300.0);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Vm {
    pub busy: f64,
    pub wants_boost: bool,
}

#[derive(Clone, Copy)]
enum BoostPattern {
    Never,
    /// For this many hours round its peak, each weekday.
    Hours(f64),
    /// For five minutes on the hour and the half hour, through the working day.
    Minutes,
}

struct Service {
    least: f64,
    swing: f64,
    peak_hour: f64,
    pattern: BoostPattern,
    noise: f64,
}

pub(super) struct Load {
    random: Random,
    services: Vec<Service>,
    /// Each machine's service and noise.
    placed: [[(usize, f64); VMS]; SERVERS],
    pub servers: [[Vm; VMS]; SERVERS],
}

pub(super) fn regular_watts(vms: &[Vm; VMS]) -> f64 {
    IDLE_WATTS + BUSY_CORE_WATTS * VM_CORES as f64 * vms.iter().map(|vm| vm.busy).sum::<f64>()
}

/// What is left of noise after a tick, and the spread of what is added to it.
fn drift((spread, fading_seconds): (f64, f64)) -> (f64, f64) {
    let kept = (-f64::from(TICK_SECONDS) / fading_seconds).exp();
    (kept, spread * (1.0 - kept * kept).sqrt())
}

impl Service {
    fn at(&self, at: WeekTime) -> Vm {
        let (day, second) = (at.seconds() / DAY_SECONDS, at.seconds() % DAY_SECONDS);
        let (is_weekday, from_peak) = (day < 5, f64::from(second) / 3600.0 - self.peak_hour);
        let wants_boost = is_weekday
            && match self.pattern {
                BoostPattern::Never => false,
                BoostPattern::Hours(hours) => from_peak.abs() < hours / 2.0,
                BoostPattern::Minutes => from_peak.abs() < 5.0 && second % 1800 < 300,
            };
        let wave = (1.0 + (TAU * from_peak / 24.0).cos()) / 2.0;
        let swing = self.swing * if is_weekday { 1.0 } else { WEEKEND_SHARE };
        let surge = if wants_boost { SURGE } else { 0.0 };
        Vm { busy: self.least + swing * wave + surge + self.noise, wants_boost }
    }
}

impl Load {
    pub fn new(seed: u64) -> Self {
        let mut random = Random::seed_from_u64(seed);
        let service = |index| Service {
            least: random.random_range(0.1..0.3),
            swing: random.random_range(0.2..0.5),
            peak_hour: random.random_range(10.0..16.0),
            pattern: match index {
                BOOSTED_SERVICES.. => BoostPattern::Never,
                _ if index % 2 == 0 => BoostPattern::Hours(random.random_range(1.0..3.0)),
                _ => BoostPattern::Minutes,
            },
            noise: 0.0,
        };
        let services = (0..SERVICES).map(service).collect();
        let place = |_| std::array::from_fn(|_| (random.random_range(0..SERVICES), 0.0));
        let placed = std::array::from_fn(place);
        Self { random, services, placed, servers: Default::default() }
    }

    /// Moves on by a tick, to `at`.
    pub fn advance(&mut self, at: WeekTime) {
        let mut perturb = |noise: &mut f64, (kept, added): (f64, f64)| {
            *noise = *noise * kept + added * self.random.sample::<f64, _>(StandardNormal);
        };
        let (slow, fast) = (drift(SERVICE_NOISE), drift(VM_NOISE));
        self.services.iter_mut().for_each(|service| perturb(&mut service.noise, slow));
        let usual: [Vm; SERVICES] = std::array::from_fn(|index| self.services[index].at(at));
        let placed = self.placed.as_flattened_mut().iter_mut();
        for (vm, (service, noise)) in self.servers.as_flattened_mut().iter_mut().zip(placed) {
            perturb(noise, fast);
            *vm = Vm { busy: (usual[*service].busy + *noise).clamp(0.0, 1.0), ..usual[*service] };
        }
    }
}
