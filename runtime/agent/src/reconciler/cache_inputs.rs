//! What the cache's controller needs to know of the workloads.

use std::collections::BTreeSet;

use manx_protocol::messages::cache::{FunctionReport, Tiling};

use crate::cache::{CacheInputs, Function};
use crate::harvest::discovery::{self, Source};
use crate::workloads::{Workload, WorkloadTable};

/// A server could report any pid, so only processes that are in its own workload are accepted.
fn functions(server: &Workload, reports: &[FunctionReport]) -> Vec<Function> {
    let (Source::Process { pid, .. }, own) = (server.source(), &server.tracker.threads) else {
        return Vec::new();
    };
    let (mut ids, mut taken) = (BTreeSet::new(), BTreeSet::new());
    let function = |report: &FunctionReport| {
        let roots =
            Vec::from_iter(report.pids.iter().filter(|&it| it != pid).filter_map(|it| own.get(it)));
        let family =
            discovery::threads_under(roots.iter().map(|root| (root.tid, root.start_ticks)));
        let threads = family.into_iter().filter(|&tid| taken.insert(tid));
        Function {
            id: Tiling::first_function_of(*pid) + u64::from(report.id),
            report: FunctionReport {
                tile: report.tile.filter(|it| it.is_valid()),
                ..report.clone()
            },
            pids: roots.iter().map(|root| root.tid).collect(),
            threads: threads.filter_map(|tid| own.get(&tid).cloned()).collect(),
        }
    };
    reports.iter().filter(|report| ids.insert(report.id)).map(function).collect()
}

impl WorkloadTable {
    pub fn cache_inputs(&self) -> CacheInputs {
        let harvests = self.all.iter().filter(|it| it.is_harvest());
        let mut inputs = CacheInputs {
            listed_ns: self.listed_ns(Workload::is_server),
            harvest_threads: harvests.flat_map(|it| it.tracker.threads.keys()).copied().collect(),
            ..CacheInputs::default()
        };
        for workload in self.all.iter().filter(|it| !it.is_harvest()) {
            inputs.primaries.push((workload.all_cores(), workload.throttle.region_step));
            if workload.is_server() {
                inputs.server_cores |= workload.cores;
                let mut connections =
                    self.servers.iter().filter(|(_, (it, _))| it == workload.source());
                let reports =
                    connections.find_map(|(connection, _)| self.functions.get(connection));
                inputs.functions.extend(functions(workload, reports.map_or(&[], Vec::as_slice)));
            }
        }
        inputs
    }
}
