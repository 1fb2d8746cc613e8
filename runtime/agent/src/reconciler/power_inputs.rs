//! What the power controller needs to know of the workloads.

use manx_types::{CoreSet, Topology};

use crate::harvest::discovery::Source;
use crate::power::{PowerInputs, WorkloadUsage};
use crate::workloads::{Workload, WorkloadTable};

impl WorkloadTable {
    /// Meters are current only if the workloads were followed in this round.
    pub fn power_scene<'a>(&'a self, topology: &'a Topology, is_metered: bool) -> PowerInputs<'a> {
        let server = |workload: &Workload| {
            let Source::Process { pid, .. } = *workload.source() else { return None };
            let others =
                self.workloads.iter().filter(|it| it.is_primary() && !std::ptr::eq(*it, workload));
            Some((pid, workload.cores - others.map(|it| it.cores).collect::<CoreSet>()))
        };
        let spender = |workload: &'a Workload| WorkloadUsage {
            name: workload.name(),
            role: workload.role(),
            running_ns: &workload.meter.running_ns,
        };
        PowerInputs {
            topology,
            servers: self.workloads.iter().filter(|it| it.is_tenant()).filter_map(server).collect(),
            spenders: self.workloads.iter().filter(|_| is_metered).map(spender).collect(),
            sustained: None,
            slack_watts: None,
        }
    }
}
