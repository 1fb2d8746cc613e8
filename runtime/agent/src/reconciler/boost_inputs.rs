//! Connects the boost controller to the workloads and to the power controller.

use manx_protocol::messages::power::PowerStatus;

use super::Reconciler;
use crate::boost::{BoostInputs, Instance};
use crate::harvest::discovery::Source;
use crate::journal::Journal;
use crate::workloads::Workload;

impl Reconciler {
    fn instance(workload: &Workload) -> Instance {
        Instance {
            name: workload.name().into(),
            server: match *workload.source() {
                Source::Process { pid, .. } if workload.is_server() => Some(pid),
                _ => None,
            },
            cores: workload.cores,
            busy: (workload.meter.cores_used() / workload.cores.len().max(1) as f64).min(1.0),
        }
    }

    /// Decides and applies boosts. It reads nothing in /proc, so it can run after every command.
    pub fn decide_boosts(&mut self, journal: &Journal) {
        let mut inputs = BoostInputs::default();
        if self.config.boost.is_on() {
            let primaries = self.workloads.all.iter().filter(|it| it.is_primary());
            inputs.instances = primaries.map(Self::instance).collect();
            (inputs.units, inputs.top) = self.power.boostable(&self.topology);
        }
        let boosts = self.boost.round(&self.config.boost, inputs, journal);
        self.power.boost(&boosts);
        for workload in &mut self.workloads.all {
            workload.worn = self.boost.worn_for(workload.name());
        }
    }

    /// Samples RAPL, and steps the loop that holds the server to its share.
    pub fn tick_power(&mut self, journal: &Journal) {
        let sample = self.power.tick(&self.config.power, self.config.boost.is_on());
        let backstops = self.boost.tick(&self.config.boost, sample);
        self.power.set_backstops(&self.config.power, backstops, journal);
    }

    pub fn power_status(&self) -> PowerStatus {
        PowerStatus { boost: self.boost.status(&self.config.boost), ..self.power.status() }
    }
}
