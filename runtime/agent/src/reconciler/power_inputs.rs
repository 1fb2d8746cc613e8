//! What the power controller needs to know of the workloads.

use manx_types::{CoreSet, Topology};

use crate::harvest::discovery::Source;
use crate::power::{PowerInputs, WorkloadUsage};
use crate::workloads::{Workload, WorkloadTable};

impl WorkloadTable {
    /// `is_metered` says that the workloads' meters were read in this round and the one before.
    pub fn power_inputs<'a>(&'a self, topology: &'a Topology, is_metered: bool) -> PowerInputs<'a> {
        let server = |workload: &Workload| {
            let Source::Process { pid, .. } = *workload.source() else { return None };
            let others =
                self.all.iter().filter(|it| it.is_primary() && !std::ptr::eq(*it, workload));
            Some((pid, workload.cores - others.map(Workload::all_cores).collect::<CoreSet>()))
        };
        let usage = |workload: &'a Workload| WorkloadUsage {
            name: workload.name(),
            role: workload.role(),
            shares: workload.meter.shares().collect(),
        };
        PowerInputs {
            topology,
            servers: self.all.iter().filter(|it| it.is_server()).filter_map(server).collect(),
            workloads: self.all.iter().filter(|_| is_metered).map(usage).collect(),
            sustained: None,
        }
    }
}
