//! Describes boosts, for `manx boost`, `manx power`, the dashboard and the rack.

use manx_host::clock::uptime_seconds;
use manx_policy::boost::governor::BoostLimits;
use manx_policy::boost::shares::Forecast;
use manx_protocol::config::boost::Settings;
use manx_protocol::messages::boost::{BoostStatus, Budget, Lifetime};
use manx_types::CoreSet;

use super::controller::{BoostController, BoostInputs};
use super::week_time;

impl BoostController {
    pub fn notes(&self) -> Vec<String> {
        let Some((limits, _)) = &self.last else { return Vec::new() };
        let lacks = [
            (limits.steps().len() == 1).then_some("no core can be set above `boost.sustained_mhz`"),
            (self.sensors.reading.is_none() && !self.sensors.awaits_rapl).then_some(
                "there is no power reading; that takes a BMC's meter, `manx boost power`, or RAPL \
                 with `boost.margin_watts`",
            ),
            self.store_problem.as_deref(),
        ];
        let lacks = lacks.into_iter().flatten().map(|why| format!("nothing is boosted: {why}"));
        let rack = self.share.rack.as_ref().and_then(|rack| rack.problem.as_ref());
        let others = [
            rack.map(|it| format!("rack: {it}")),
            self.sensors.note(uptime_seconds()),
            self.share.note(),
            self.speed_select.note(),
        ];
        lacks.chain(others.into_iter().flatten()).collect()
    }

    fn lifetime(
        &self,
        settings: &Settings,
        limits: &BoostLimits,
        machine: &BoostInputs,
    ) -> Lifetime {
        let reserved = self.reservations(settings, machine, week_time(), None);
        let (ledger, mut budgets) = (&self.governor.ledger, Vec::<Budget>::new());
        for core in machine.units.iter().flat_map(|unit| unit.0.iter()) {
            let left = ledger.left_seconds(core, limits.allowance_seconds);
            let reserved = left - self.governor.spare_seconds(limits, core, &reserved);
            let (left_seconds, reserved_seconds) = (left.floor(), reserved.round());
            let is_equal = |it: &&mut Budget| {
                (it.left_seconds, it.reserved_seconds) == (left_seconds, reserved_seconds)
            };
            let cores = CoreSet::of(core);
            match budgets.iter_mut().find(is_equal) {
                Some(budget) => budget.cores |= cores,
                None => budgets.push(Budget { cores, left_seconds, reserved_seconds }),
            }
        }
        budgets.sort_by(|one, other| one.left_seconds.total_cmp(&other.left_seconds));
        Lifetime {
            weekly_seconds: limits.allowance_seconds,
            renews_in_seconds: ledger.renews_in_seconds().ceil(),
            budgets,
        }
    }

    /// `None` while boosting is off.
    pub fn status(&self, settings: &Settings) -> Option<BoostStatus> {
        let ((limits, machine), now) = (self.last.as_ref()?, uptime_seconds());
        let forecast =
            self.governor.forecast(week_time()).filter(|_| self.sensors.reading.is_some());
        Some(BoostStatus {
            sustained_khz: limits.steps().first()?.0,
            max_khz: limits.steps().last()?.0,
            draw: self.sensors.reading.map(|(reading, sensor)| (reading.watts, sensor)),
            share: self.share.watts(settings, now),
            extra_watts: self.governor.explorer.extra_watts(),
            forecast: forecast.map(Forecast::from),
            rack: self.share.rack.clone(),
            requests: self.requests.describe(settings, now),
            grants: self.outcomes.grants.clone(),
            refusals: self.outcomes.refusals(now),
            signals: self.outcomes.signals(),
            lifetime: self.store.is_some().then(|| self.lifetime(settings, limits, machine)),
            deployments: self.requests.deployments.clone(),
            totals: self.outcomes.totals.clone(),
            notes: self.notes(),
        })
    }
}
