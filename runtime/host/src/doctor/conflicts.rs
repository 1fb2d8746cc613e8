//! Finds other programs that manage the same settings as the agent, and would conflict with it.

use std::collections::BTreeSet;
use std::path::Path;

use super::Diagnosis;
use crate::sysfs::{folders_in, name_of, read_value};

const POWER: &str = "sets governors and frequency limits";

/// Process names, as the kernel cuts them to 15 bytes, and what each does.
const LENDING: &[(&str, &str)] = &[
    ("tuned", "may set affinities and scheduling policies; turn its scheduler plug-in off"),
    ("kubelet", "rewrites its pods' cpusets and weights; name no pod's cgroup in a rule"),
    ("k3s-server", "runs a kubelet, which rewrites its pods' cpusets and weights"),
    ("k3s-agent", "runs a kubelet, which rewrites its pods' cpusets and weights"),
    ("koordlet", "lends cores through the same cgroup files; run only one of the two"),
    ("numad", "moves processes between NUMA nodes; exclude those that Manx manages"),
    ("ananicy-cpp", "changes scheduling policies; exclude the work that Manx manages"),
    ("system76-schedu", "changes scheduling policies; exclude the work that Manx manages"),
    ("cgrulesengd", "moves processes between cgroups; exclude those that Manx manages"),
    (
        "irqbalance",
        "puts interrupts on Primaries' cores, and the agent leaves them to it; stop it, or set \
         IRQBALANCE_BANNED_CPULIST to those cores in /etc/default/irqbalance or \
         /etc/sysconfig/irqbalance",
    ),
    ("stalld", "boosts starved threads, and so would give Harvest work a Primary's time"),
];
const CACHE: &[(&str, &str)] =
    &[("pqos", "may be setting cache masks"), ("koordlet", "sets cache masks")];
const FREQUENCY: &[(&str, &str)] =
    &[("tuned", POWER), ("thermald", POWER), ("power-profiles-", POWER), ("auto-cpufreq", POWER)];

pub(super) fn warn(sysroot: &Path, diagnosis: &mut Diagnosis) {
    let mut processes = folders_in(&sysroot.join("proc"));
    processes.retain(|folder| name_of(folder).parse::<u32>().is_ok());
    let running: BTreeSet<_> =
        processes.iter().filter_map(|process| read_value(process.join("comm"))).collect();
    let Diagnosis { lending, cache, frequency, .. } = diagnosis;
    for (finding, rivals) in [(&mut *lending, LENDING), (cache, CACHE), (frequency, FREQUENCY)] {
        let found = rivals.iter().filter(|(name, _)| running.contains(*name));
        finding
            .warnings
            .extend(found.map(|(name, effect)| format!("{name} is running: it {effect}")));
    }
    if read_value(sysroot.join("sys/kernel/sched_ext/state"))
        .is_some_and(|state| state == "enabled")
    {
        lending
            .warnings
            .push("a sched_ext scheduler is loaded, and may ignore the idle class".into());
    }
}
