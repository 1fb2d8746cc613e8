//! Who is boosted in a tick, under each policy.

use manx_policy::boost::calendar::{WEEK_SECONDS, WeekTime};
use manx_policy::boost::explorer::Alert;
use manx_policy::boost::governor::{
    BoostLimits, Candidate, Decision, Governor, Inputs, Priority, Reading,
};
use manx_policy::boost::limiter::Backstop;
use manx_policy::boost::shares::{Coordinator, Forecast, Member, RackLimits};
use manx_protocol::config::boost::Settings;
use manx_types::{CoreId, CoreSet, Khz};

use super::load::{Load, VM_CORES, VMS};
use super::{Policy, SERVERS, TICK_SECONDS};
use crate::numbers::{small, whole};

const SUSTAINED: Khz = Khz(3_300_000);
const TOP: Khz = Khz(4_000_000);
const BOOSTED_CORE_WATTS: f64 = 2.5;

/// Each machine's step above the sustained frequency.
pub(super) type Steps = [[usize; VMS]; SERVERS];

pub(super) struct Granter {
    policy: Policy,
    pub limits: BoostLimits,
    rack: RackLimits,
    coordinator: Coordinator,
    governors: Vec<Governor>,
    cores: [CoreSet; VMS],
    candidates: Vec<Candidate>,
    decisions: Vec<Decision>,
}

impl Granter {
    pub fn new(policy: Policy, limit_watts: f64) -> Self {
        let allowance = f64::from(WEEK_SECONDS) * Settings::default().lifetime_percent / 100.0;
        let mut limits = BoostLimits::new(SUSTAINED, TOP, BOOSTED_CORE_WATTS, allowance);
        (limits.horizon_seconds, limits.explores) =
            (TICK_SECONDS.into(), policy != Policy::NoFeedback);
        let (limit_watts, servers) = (small(whole(limit_watts)), small(SERVERS));
        Self {
            policy,
            limits,
            rack: RackLimits { limit_watts, servers, lease_seconds: TICK_SECONDS.into() },
            coordinator: Coordinator::default(),
            governors: vec![Governor::default(); SERVERS],
            cores: std::array::from_fn(|vm| {
                (0..VM_CORES).map(|it| CoreId(vm * VM_CORES + it)).collect()
            }),
            candidates: Vec::new(),
            decisions: Vec::new(),
        }
    }

    /// What a step adds to a machine that is always busy.
    pub fn watts(&self, step: usize) -> f64 {
        VM_CORES as f64 * self.limits.steps()[step].1
    }

    pub fn on_alert(&mut self, now: u32, alert: Alert) {
        if alert == Alert::Capping || self.policy != Policy::NoWarning {
            self.governors.iter_mut().for_each(|it| it.explorer.on_alert(now.into(), alert));
        }
    }

    /// `drawn` is each server's last reading, and `room` what the rack has left for boosts now.
    pub fn grant(&mut self, now: u32, load: &Load, drawn: &[f64], room: f64, steps: &mut Steps) {
        let (top, vms) = (self.limits.steps().len() - 1, load.servers.as_flattened());
        match self.policy {
            Policy::Naive => {
                let all = steps.as_flattened_mut().iter_mut().zip(vms);
                all.for_each(|(step, vm)| *step = if vm.wants_boost { top } else { 0 });
            }
            // Those that have a boost keep it first.
            Policy::Central => {
                let (held, mut room) = (std::mem::take(steps), room);
                for has_boost in [true, false] {
                    let all = steps.as_flattened_mut().iter_mut().zip(vms).zip(held.as_flattened());
                    for ((step, vm), _) in all.filter(|&(_, &held)| (held > 0) == has_boost) {
                        let watts = self.watts(top) * vm.busy;
                        if vm.wants_boost && watts <= room {
                            (*step, room) = (top, room - watts);
                        }
                    }
                }
            }
            _ => self.govern(now, load, drawn, steps),
        }
    }

    fn govern(&mut self, now: u32, load: &Load, drawn: &[f64], steps: &mut Steps) {
        let at = WeekTime::new(now);
        let members = Vec::from_iter((0..).zip(&self.governors).map(|(id, governor)| Member {
            id,
            forecast: governor.forecast(at).map(Forecast::from),
            watts: self.rack.safe_watts(),
            has_confirmed: true,
        }));
        // The cuts are confirmed within seconds, and the rises follow.
        self.coordinator.advance(&self.rack, &members);
        let shares = self.coordinator.advance(&self.rack, &members).into_values();
        for (server, (governor, share)) in self.governors.iter_mut().zip(shares).enumerate() {
            let wanting = load.servers[server].iter().enumerate().filter(|it| it.1.wants_boost);
            self.candidates.clear();
            self.candidates.extend(wanting.clone().map(|(index, vm)| Candidate {
                key: index as u64,
                priority: Priority::Metric,
                cores: self.cores[index],
                physical_cores: VM_CORES as f64,
                busy: vm.busy,
                starts_in_seconds: 0,
            }));
            let inputs = Inputs {
                now: now.into(),
                at,
                reading: Some(Reading { watts: drawn[server], lag_seconds: 0.0 }),
                share_watts: Some(share.into()),
                backstop: Backstop::Absent,
                candidates: &self.candidates,
                reserved: &[],
            };
            governor.decide(&self.limits, &inputs, &mut self.decisions);
            steps[server] = [0; VMS];
            for ((index, _), decision) in wanting.zip(&self.decisions) {
                let found = self.limits.steps().iter().position(|it| Some(it.0) == decision.khz);
                steps[server][index] = found.unwrap_or(0);
            }
        }
    }
}
