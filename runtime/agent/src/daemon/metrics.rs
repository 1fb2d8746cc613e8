//! The agent's status as Prometheus metrics. docs/reference/guard.md lists them.

use std::collections::BTreeMap;

use manx_protocol::messages::guard::{GuardStatus, RestraintStatus};
use manx_protocol::messages::{Role, Status};
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// A metric's name and its help. A name that ends in `_total` is a counter's.
type Name = (&'static str, &'static str);
type Labels<'a> = &'a [(&'a str, &'a str)];

const CPU: Name = ("manx_workload_cpu_seconds_total", "CPU time used. Harvest's is harvested.");
const PRESSURE: Name = ("manx_pressure_ratio", "A Primary's measure of a resource over its limit.");
const STEP: Name = ("manx_guard_step", "The guard's step on a resource. Zero restrains nothing.");
const EPISODES: Name = ("manx_guard_episodes_total", "Episodes of interference that have begun.");
const REPORTED: Name = ("manx_reported_latency_seconds", "A Primary's last report of its tail.");
const TARGET: Name = ("manx_latency_target_seconds", "The limit for a Primary's reports.");
const RESTRAINED: Name = ("manx_harvest_restrained_seconds_total", "Time slowed or frozen.");
const CAP: Name =
    ("manx_harvest_cap_bytes_per_second", "The guard's cap on a disk or the network.");
const MEMORY: Name = ("manx_harvest_memory_limit_bytes", "The memory that Harvest work may use.");
const CORES: Name = ("manx_busy_cores", "Cores in use by Primary, Harvest and other work.");
const NOTES: Name = ("manx_agent_notes", "Problems that `manx status` describes.");

#[derive(Default)]
struct Families(BTreeMap<&'static str, MetricFamily>);

pub(super) fn render(status: &Status) -> String {
    let mut all = Families::default();
    for workload in &status.workloads {
        let name = workload.name.as_str();
        let role = if workload.role == Role::Harvest { "harvest" } else { "primary" };
        all.add(CPU, &[("workload", name), ("role", role)], workload.cpu_seconds);
        workload.guard.iter().for_each(|guard| all.add_primary(name, guard));
        workload.restraint.iter().for_each(|restraint| all.add_harvest(name, restraint));
    }
    for (index, role) in ["primary", "harvest", "other"].into_iter().enumerate() {
        let cores = status.cores.iter();
        let percents = cores.map(|it| [it.primary_percent, it.harvest_percent, it.other_percent]);
        all.add(CORES, &[("role", role)], percents.map(|all| all[index] / 100.0).sum());
    }
    all.add(NOTES, &[], status.notes.len() as f64);
    let families = Vec::from_iter(all.0.into_values());
    prometheus::TextEncoder::new().encode_to_string(&families).expect("each family has a metric")
}

impl Families {
    fn add_primary(&mut self, name: &str, guard: &GuardStatus) {
        let workload = ("workload", name);
        for pressure in &guard.pressures {
            let disk = pressure.disk.as_deref().unwrap_or_default();
            let labels = [workload, ("resource", &pressure.resource), ("disk", disk)];
            self.add(PRESSURE, &labels, pressure.measured.pressure());
            self.add(STEP, &labels, pressure.step as f64);
        }
        for (resource, &count) in &guard.episodes {
            self.add(EPISODES, &[workload, ("resource", resource)], count as f64);
        }
        let target_us = guard.latency_target_us.map(u64::from);
        for (metric, us) in [(REPORTED, guard.reported_latency_us), (TARGET, target_us)] {
            us.into_iter().for_each(|us| self.add(metric, &[workload], us as f64 / 1e6));
        }
    }

    fn add_harvest(&mut self, name: &str, restraint: &RestraintStatus) {
        let workload = ("workload", name);
        self.add(RESTRAINED, &[workload, ("state", "slowed")], restraint.slowed_seconds);
        self.add(RESTRAINED, &[workload, ("state", "frozen")], restraint.frozen_seconds);
        let on_disks = restraint.disk_caps.iter().map(|(disk, &cap)| ("disk", disk.as_str(), cap));
        let on_network = restraint.network_cap.map(|cap| ("network", "", cap));
        for (resource, disk, cap) in on_disks.chain(on_network) {
            self.add(CAP, &[workload, ("resource", resource), ("disk", disk)], cap as f64);
        }
        restraint.memory_limit.into_iter().for_each(|it| self.add(MEMORY, &[workload], it as f64));
    }

    fn add(&mut self, (name, help): Name, labels: Labels, value: f64) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().map(pair).collect());
        let family = self.0.entry(name).or_default();
        family.set_name(name.into());
        family.set_help(help.into());
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            family.set_field_type(MetricType::COUNTER);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            family.set_field_type(MetricType::GAUGE);
        }
        family.mut_metric().push(metric);
    }
}
