//! Carries out the boost commands that arrive on the agent's socket.

use manx_host::clock::uptime_seconds;
use manx_host::thread::Tid;
use manx_policy::boost::explorer::Alert;
use manx_policy::boost::history::SLOT_SECONDS;
use manx_policy::boost::request::{BoostRequest, Metric};
use manx_protocol::config::boost::Settings;
use manx_protocol::messages::boost::{ActionReading, Command, RackUpdate};

use super::controller::BoostController;
use super::week_time;

const MAX_WATTS: f64 = 100_000.0;

impl BoostController {
    /// A command only changes the controller's state. The next round acts on it.
    pub fn handle(
        &mut self,
        settings: &Settings,
        from: Tid,
        command: Command,
    ) -> Result<(), String> {
        let Some((_, machine)) = &self.last else {
            return Err("boosting is off; set `boost.sustained_mhz` for the agent".into());
        };
        let now = uptime_seconds();
        match command {
            Command::Status {} => {}
            Command::Ask { ask: request, seconds } => {
                self.requests.validate(settings, &request, seconds)?;
                if !machine.instances.iter().any(|it| request.matches(&it.name)) {
                    return Err(format!("no Primary named {:?} is running", request.workload));
                }
                self.validate_schedule(settings, &request, now)?;
                self.requests.lease(request, now + seconds);
            }
            Command::Release { name } => {
                if settings.requests().any(|request| request.label() == name) {
                    return Err(format!("{name:?} is in the configuration; remove it there"));
                }
                if !self.requests.release(&name) {
                    return Err(format!("there is no request named {name:?}"));
                }
            }
            Command::Report { workload, metric, value } => {
                if metric == Metric::Utilisation {
                    return Err("the agent measures utilisation itself".into());
                }
                if !(0.0..f64::INFINITY).contains(&value) {
                    return Err("a metric is a number, and at least 0".into());
                }
                if machine.instances.iter().all(|it| it.name != workload) {
                    return Err(format!("no Primary named {workload:?} is running"));
                }
                let reading = ActionReading { action: None, metric, value };
                if !self.requests.report(settings, &workload, reading, now) {
                    return Err(format!("no request follows {workload}'s {metric}"));
                }
            }
            Command::Power { watts } if (1.0..=MAX_WATTS).contains(&watts) => {
                self.sensors.feed(watts, now);
            }
            Command::Power { .. } => return Err(format!("a server draws 1 to {MAX_WATTS} watts")),
            Command::Warning {} => {
                self.outcomes.totals.warnings += 1;
                self.on_alert(Alert::Warning, now);
            }
            Command::Capping {} => {
                self.outcomes.totals.cappings += 1;
                self.on_alert(Alert::Capping, now);
            }
            Command::Serving { is_at_risk, readings } => {
                let server = machine.instances.iter().find(|it| it.server == Some(from));
                let name = &server.ok_or("ask for cores first")?.name;
                if is_at_risk && settings.deadlines {
                    self.requests.note_risk(name, now);
                }
                for reading in readings {
                    self.requests.report(settings, name, reading, now);
                }
            }
            Command::Rack { news } if from == nix::unistd::Pid::this().as_raw() => {
                self.apply_rack_update(news, now);
            }
            Command::Rack { .. } => return Err("only the agent hears from its rack".into()),
        }
        Ok(())
    }

    /// Passes on what `manx report` says. True if a request follows it.
    pub fn report_latency(&mut self, settings: &Settings, workload: &str, us: u64) -> bool {
        let reading = ActionReading { action: None, metric: Metric::LatencyUs, value: us as f64 };
        self.requests.report(settings, workload, reading, uptime_seconds())
    }

    fn on_alert(&mut self, alert: Alert, now: f64) {
        self.governor.explorer.on_alert(now, alert);
        self.share.capped_at = (alert == Alert::Capping).then_some(now).or(self.share.capped_at);
    }

    fn apply_rack_update(
        &mut self,
        RackUpdate { status, offer, alert, deployments }: RackUpdate,
        now: f64,
    ) {
        if let Some((lease, (watts, asked_at))) = self.share.lease.as_mut().zip(offer) {
            lease.renew(watts, asked_at);
        }
        alert.into_iter().for_each(|alert| self.on_alert(alert, now));
        self.requests.set_remote_metrics(deployments, now);
        self.share.rack = Some(status);
    }

    /// Refuses a schedule that the budgets could not keep, so that its author learns of it in time.
    fn validate_schedule(
        &self,
        settings: &Settings,
        request: &BoostRequest,
        now: f64,
    ) -> Result<(), String> {
        let Some((schedule, (limits, machine))) = request.schedule.as_ref().zip(self.last.as_ref())
        else {
            return Ok(());
        };
        let (governor, at) = (&self.governor, week_time());
        let own = machine.instances.iter().filter(|it| request.matches(&it.name));
        let (cores, physical_cores) = machine.affected(own.map(|it| it.cores).collect());
        let needed = f64::from(schedule.seconds_within(at, governor.ledger.whole_seconds_left()));
        let reserved = self.reservations(settings, machine, at, Some(request.label()));
        let spare = |core| governor.spare_seconds(limits, core, &reserved).max(0.0);
        if let Some(core) = cores.iter().find(|&core| spare(core) < needed) {
            return Err(format!(
                "the schedule needs {needed} s before the budget is renewed, and core {core} has \
                 {:.0} s to spare",
                spare(core)
            ));
        }
        let least_watts = physical_cores * limits.steps().get(1).map_or(0.0, |step| step.1);
        let Some((share, _)) = self.share.watts(settings, now) else { return Ok(()) };
        for at in schedule.times(SLOT_SECONDS as usize) {
            let usual = governor.history.predict(at).map_or(0.0, |draw| draw.regular_watts);
            if usual + least_watts > f64::from(share) {
                return Err(format!(
                    "at {at} the server usually draws {usual:.0} W, which leaves no boost in its \
                     share of {share} W"
                ));
            }
        }
        Ok(())
    }
}
