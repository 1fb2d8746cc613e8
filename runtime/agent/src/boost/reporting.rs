//! Describes boosts, for `manx boost`, `manx power`, the dashboard and the rack.

use manx_host::clock::uptime_seconds;
use manx_policy::boost::calendar::WeekTime;
use manx_policy::boost::governor::BoostLimits;
use manx_policy::boost::shares::Forecast;
use manx_protocol::config::boost::Settings;
use manx_protocol::messages::boost::{BoostStatus, Budget, Lifetime};
use manx_types::CoreSet;

use super::controller::{BoostController, BoostInputs};

impl BoostController {
    pub fn notes(&self) -> Vec<String> {
        let Some((terms, _)) = &self.last else { return Vec::new() };
        let lacks = [
            (terms.steps().len() == 1).then_some("no core can be set above `boost.sustained_mhz`"),
            (self.reading.is_none() && !self.awaits_rapl).then_some(
                "there is no power reading; that takes a BMC's meter, `manx boost power`, or RAPL \
                 with `boost.margin_watts`",
            ),
            self.store_problem.as_deref(),
        ];
        let lacks = lacks.into_iter().flatten().map(|why| format!("nothing is boosted: {why}"));
        let rack = self.rack.as_ref().and_then(|rack| rack.problem.as_ref());
        lacks.chain(rack.map(|it| format!("rack: {it}"))).chain(self.favours.note()).collect()
    }

    fn lifetime(&self, settings: &Settings, terms: &BoostLimits, scene: &BoostInputs) -> Lifetime {
        let reserved = self.reservations(settings, scene, WeekTime::now(), None);
        let (ledger, mut budgets) = (&self.governor.ledger, Vec::<Budget>::new());
        for core in scene.units.iter().flat_map(|unit| unit.0.iter()) {
            let left = ledger.left_seconds(core, terms.allowance_seconds);
            let reserved = left - self.governor.spare_seconds(terms, core, &reserved);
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
            weekly_seconds: terms.allowance_seconds,
            renews_in_seconds: ledger.renews_in_seconds().ceil(),
            budgets,
        }
    }

    /// `None` while boosting is off.
    pub fn status(&self, settings: &Settings) -> Option<BoostStatus> {
        let ((terms, scene), now) = (self.last.as_ref()?, uptime_seconds());
        let forecast = self.governor.forecast(WeekTime::now()).filter(|_| self.reading.is_some());
        Some(BoostStatus {
            sustained_khz: terms.steps().first()?.0,
            max_khz: terms.steps().last()?.0,
            draw: self.reading.map(|(reading, sensor)| (reading.watts, sensor)),
            share: self.share(settings, now),
            extra_watts: self.governor.explorer.extra_watts(),
            forecast: forecast.map(Forecast::from),
            rack: self.rack.clone(),
            requests: self.desk.describe(settings, now),
            grants: self.outcomes.grants.clone(),
            refusals: self.outcomes.refusals(now),
            signals: self.outcomes.signals(),
            lifetime: self.store.is_some().then(|| self.lifetime(settings, terms, scene)),
            deployments: self.desk.deployments.clone(),
            totals: self.outcomes.totals.clone(),
            notes: self.notes(),
        })
    }
}
