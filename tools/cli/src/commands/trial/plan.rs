//! Which experiments a machine allows, and what each would change.

use std::time::Duration;

use clap::ValueEnum;
use manx_host::doctor::{Diagnosis, Finding};
use manx_host::inventory::Inventory;
use manx_host::memory;
use manx_protocol::messages::Status;
use manx_report::aligned;
use manx_types::{CoreSet, Tier};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::statvfs::statvfs;
use serde::Serialize;

use super::Options;
use super::groups::Home;
use super::jobs::{CALM, FLOOD_FILE_MIB, HOG_MIB, Job};
use super::loads::{self, Load};
use crate::commands::flow;

/// What a run takes beside its warm-up and measuring.
const SET_UP_SECONDS: f64 = 1.0;
const IN_L2_KIB: usize = 256;
const IN_L3_KIB: usize = 4096;
/// The memory that a service and a hog share is this much more than the service holds.
pub(super) const ROOM_MIB: u64 = HOG_MIB as u64 / 2;
/// The machine must have this much memory to spare for a hog, and as much disk for a flood.
const SPARE_MIB: u64 = 1024;
/// How long the guard is given to find its cap on a flood.
const SETTLING: Duration = Duration::from_secs(3);
pub(super) const SERVICE_NAME: &str = "trial-service";

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub(super) enum Mechanism {
    Lending,
    Memory,
    Disk,
    Regions,
    Tiles,
    Frequency,
    Boost,
    Accelerators,
}

pub(super) struct Case {
    pub(super) name: &'static str,
    pub(super) load: Load,
    pub(super) job: Option<Job>,
    /// The agent's configuration, if there is one.
    pub(super) agent: Option<String>,
}

pub(super) struct Experiment {
    pub(super) name: String,
    pub(super) tier: Tier,
    pub(super) method: String,
    changes: String,
    /// The last two are off and on.
    pub(super) cases: Vec<Case>,
    pub(super) cores: CoreSet,
    /// Whether the agent really has it on.
    pub(super) is_in_force: fn(&Status) -> bool,
}

#[derive(Debug, Serialize)]
pub(super) struct Skipped {
    pub(super) name: String,
    pub(super) reason: String,
}

#[derive(Default)]
pub(super) struct Plan {
    pub(super) experiments: Vec<Experiment>,
    pub(super) skipped: Vec<Skipped>,
}

impl Case {
    pub(super) fn warm_up(&self) -> Duration {
        match self.job {
            Some(Job::Flood { .. }) => CALM + SETTLING,
            _ => self.load.warm_up(),
        }
    }
}

impl Experiment {
    pub(super) fn has_hog(&self) -> bool {
        self.cases.iter().any(|case| matches!(case.job, Some(Job::Hog { .. })))
    }

    pub(super) fn needs_groups(&self) -> bool {
        self.has_hog() || matches!(self.cases[0].load, Load::Log { .. } | Load::Own { .. })
    }
}

type Planned = Result<Vec<Experiment>, String>;

fn needs(finding: &Finding) -> Result<Tier, String> {
    let lack = || format!("{}; {}", finding.reason, finding.fix);
    (finding.tier != Tier::Model).then_some(finding.tier).ok_or_else(lack)
}

fn off_and_on(load: &Load, job: Option<Job>, configs: [&str; 2]) -> Vec<Case> {
    let case = |(name, config): (_, &str)| Case {
        name,
        load: load.clone(),
        job: job.clone(),
        agent: Some(config.into()),
    };
    ["off", "on"].into_iter().zip(configs).map(case).collect()
}

/// The load alone, then beside the job with plain sharing, and then with the agent's defaults.
fn alone_off_and_on(load: Load, job: Option<Job>) -> Vec<Case> {
    let mut cases = off_and_on(&load, job, ["", ""]);
    cases[0].agent = None;
    cases.insert(0, Case { name: "alone", load, job: None, agent: None });
    cases
}

fn has_both(status: &Status) -> bool {
    status.workloads.iter().filter(|it| it.threads > 0).count() == 2
}

fn has_class(status: &Status) -> bool {
    let is_taken = |threads: Option<usize>| threads.is_some_and(|it| it > 0);
    status.cache.iter().flat_map(|it| &it.classes).any(|class| is_taken(class.threads))
}

struct Planner<'a> {
    options: &'a Options,
    diagnosis: &'a Diagnosis,
    survey: &'a Inventory,
}

impl Planner<'_> {
    fn own_service(&self) -> Option<Load> {
        let (service, load) = self.options.service.clone().zip(self.options.load.clone())?;
        Some(Load::Own { service, load })
    }

    fn service(&self, table_kib: usize) -> Load {
        let built_in = || Load::Service { table_kib, steps: loads::steps_of_a_request(table_kib) };
        self.own_service().unwrap_or_else(built_in)
    }

    /// How a method names the service.
    fn subject<'a>(&self, built_in: &'a str) -> &'a str {
        if self.options.service.is_some() { "Your service" } else { built_in }
    }

    fn functions(&self) -> Load {
        Load::Functions { python: self.options.python.clone() }
    }

    fn job(&self, streams: bool) -> Option<Job> {
        Some(Job::Loop { cores: self.survey.node_cores, streams })
    }

    fn lending(&self) -> Planned {
        let service = self.subject("A 500 µs service at 25% load");
        Ok(vec![Experiment {
            name: "lending".into(),
            tier: needs(&self.diagnosis.lending)?,
            method: format!("{service}, beside a job that spins on every core."),
            changes: "a cgroup, and its own processes' scheduling".into(),
            cases: alone_off_and_on(self.service(IN_L2_KIB), self.job(false)),
            cores: self.survey.service_cores,
            is_in_force: has_both,
        }])
    }

    fn memory(&self) -> Planned {
        let (size, held) = memory::of_machine("/".as_ref()).ok_or("cannot read /proc/meminfo")?;
        let spare_mib = (size + held.inactive_file).saturating_sub(held.used) >> 20;
        if spare_mib < SPARE_MIB {
            return Err(format!("it needs {SPARE_MIB} MiB of memory, and {spare_mib} are spare"));
        }
        let built_in = format!("A 500 µs service that holds {HOG_MIB} MiB");
        let service = self.subject(&built_in);
        let hog =
            Job::Hog { after: CALM, over: Duration::from_secs_f64(self.options.seconds / 2.0) };
        Ok(vec![Experiment {
            name: "memory".into(),
            tier: Tier::Software,
            method: format!(
                "{service}, with {ROOM_MIB} MiB to spare, beside a job that grows to {HOG_MIB} MiB."
            ),
            changes: "its own cgroups, in which the kernel kills its service or its job".into(),
            cases: alone_off_and_on(self.service(IN_L2_KIB), Some(hog)),
            cores: self.survey.service_cores,
            is_in_force: |status| {
                let mut restraints = status.workloads.iter().flat_map(|it| &it.restraint);
                restraints.any(|it| it.memory_limit.is_some())
            },
        }])
    }

    fn disk(&self) -> Planned {
        let (folder, shown) = (&self.options.disk, self.options.disk.display());
        let unusable = |why: &str| format!("{shown} {why}; give --disk a folder on a disk");
        let space = statvfs(folder).ok().filter(|_| folder.is_dir());
        let space = space.ok_or_else(|| unusable("is not a folder"))?;
        if statfs(folder).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC) {
            return Err(unusable("is in memory"));
        }
        if (space.blocks_available() * space.fragment_size()) >> 20 < SPARE_MIB {
            return Err(unusable(&format!("has less than {SPARE_MIB} MiB free")));
        }
        let service = self.subject("A service that syncs 500 requests a second");
        let load = self.own_service().unwrap_or(Load::Log { folder: folder.clone() });
        Ok(vec![Experiment {
            name: "disk".into(),
            tier: Tier::Software,
            method: format!("{service}, beside a job that floods the disk of {shown}."),
            changes: format!("its own cgroups; floods {shown}, in a file of {FLOOD_FILE_MIB} MiB"),
            cases: alone_off_and_on(load, Some(Job::Flood { folder: folder.clone() })),
            cores: self.survey.service_cores,
            is_in_force: has_both,
        }])
    }

    fn regions(&self) -> Planned {
        Ok(vec![Experiment {
            name: "regions".into(),
            tier: needs(&self.diagnosis.cache)?,
            method: format!(
                "{}, whose cores are lent to a job that streams memory.",
                self.subject("A service with 4 MiB a core")
            ),
            changes: "a cgroup, and a resctrl group".into(),
            cases: off_and_on(
                &self.service(IN_L3_KIB),
                self.job(true),
                ["", "cache.regions = true"],
            ),
            cores: self.survey.service_cores,
            is_in_force: has_class,
        }])
    }

    fn tiles(&self) -> Planned {
        Ok(vec![Experiment {
            name: "tiles".into(),
            tier: needs(&self.diagnosis.cache)?,
            method: "Four Python functions at random times, with four ways each.".into(),
            changes: "four resctrl groups".into(),
            cases: off_and_on(&self.functions(), None, ["", "cache.tiles = true"]),
            cores: self.survey.service_cores,
            is_in_force: has_class,
        }])
    }

    fn frequency(&self) -> Planned {
        Ok(vec![Experiment {
            name: "frequency".into(),
            tier: needs(&self.diagnosis.frequency)?,
            method: "Four Python functions at random times, with a target of 50 ms.".into(),
            changes: "the service cores' frequency limits".into(),
            cases: off_and_on(&self.functions(), None, ["", "power.frequency = true"]),
            cores: self.survey.service_cores,
            is_in_force: |status| status.power.iter().any(|power| !power.pools.is_empty()),
        }])
    }

    fn boost(&self) -> Planned {
        let tier = needs(&self.diagnosis.frequency)?;
        let base = self.survey.base.map(|khz| khz.0 / 1000);
        let mhz = self.options.sustained_mhz.map(u32::from).or(base);
        let mhz = mhz.ok_or("cpufreq names no base frequency; give --sustained-mhz")?;
        let given = self.options.share_watts.map(|watts| f64::from(watts.get()));
        let watts = given.or(self.survey.limit_watts);
        let watts = watts.ok_or("RAPL shows no power limit; give --share-watts")?;
        let off =
            format!("[boost]\nsustained_mhz = {mhz}\nshare_watts = {watts:.0}\nmargin_watts = 0");
        let request = "metric = 'utilisation', start = 2, stop = 1";
        let on = format!("{off}\nrequest = [{{ workload = '{SERVICE_NAME}', {request} }}]");
        let service = self.subject("A 500 µs service");
        Ok(vec![Experiment {
            name: "boost".into(),
            tier,
            method: format!("{service} at {mhz} MHz, and boosted within {watts:.0} W."),
            changes: "every core's frequency limits, and RAPL's limits".into(),
            cases: off_and_on(&self.service(IN_L2_KIB), None, [&off, &on]),
            cores: self.survey.service_cores,
            is_in_force: |status| {
                status.power.iter().flat_map(|it| &it.boost).any(|it| !it.grants.is_empty())
            },
        }])
    }

    fn accelerators(&self) -> Planned {
        let experiment = |(device, tier, stage): (String, Tier, String)| {
            let case = |name, device| {
                let load = Load::Stage { stage: stage.clone(), device };
                Case { name, load, job: None, agent: None }
            };
            Experiment {
                name: format!("{stage} on {device}"),
                tier,
                method: format!("One {stage} of 64 KiB at a time, on the CPU and on the back end."),
                changes: "nothing".into(),
                cases: vec![case("off", None), case("on", Some(device))],
                cores: self.survey.service_cores,
                is_in_force: |_| true,
            }
        };
        let found = flow::devices().map_err(|error| format!("{error:#}"))?;
        let Diagnosis { dsa, iaa, .. } = self.diagnosis;
        if found.is_empty() {
            return Err(format!("no back end opens: {}, and {}", dsa.reason, iaa.reason));
        }
        Ok(found.into_iter().map(experiment).collect())
    }
}

impl Plan {
    pub(super) fn new(options: &Options, diagnosis: &Diagnosis, survey: &Inventory) -> Self {
        let (planner, mut plan) = (Planner { options, diagnosis, survey }, Self::default());
        let is_wanted = |it: &&Mechanism| options.only.is_empty() || options.only.contains(it);
        for mechanism in Mechanism::value_variants().iter().filter(is_wanted) {
            let planned = match mechanism {
                Mechanism::Lending => planner.lending(),
                Mechanism::Memory => planner.memory(),
                Mechanism::Disk => planner.disk(),
                Mechanism::Regions => planner.regions(),
                Mechanism::Tiles => planner.tiles(),
                Mechanism::Frequency => planner.frequency(),
                Mechanism::Boost => planner.boost(),
                Mechanism::Accelerators => planner.accelerators(),
            };
            let name = format!("{mechanism:?}").to_lowercase();
            let planned = planned.and_then(|all| match Home::find(&options.sysroot) {
                Err(lack) if all.iter().any(Experiment::needs_groups) => Err(lack.to_string()),
                _ => Ok(all),
            });
            match planned {
                Ok(experiments) => plan.experiments.extend(experiments),
                Err(reason) => plan.skipped.push(Skipped { name, reason }),
            }
        }
        plan
    }

    /// What the operator is asked to agree to.
    pub(super) fn describe(&self, options: &Options, diagnosis: &Diagnosis) -> Vec<String> {
        let Some(first) = self.experiments.first() else { return Vec::new() };
        let row = |it: &Experiment| vec![it.name.clone(), it.tier.to_string(), it.changes.clone()];
        let header = ["MEASURES", "TIER", "CHANGES"].map(String::from).into();
        let mut lines = aligned(
            &Vec::from_iter([header].into_iter().chain(self.experiments.iter().map(row))),
            3,
        );
        let warnings = diagnosis.findings().into_iter().flat_map(|(_, it)| &it.warnings);
        lines.extend(warnings.map(|warning| format!("Warning: {warning}")));
        let starts = |it| format!("It starts `{it}` for each run, and may kill it.");
        lines.extend(options.service.as_ref().map(starts));
        let cases = self.experiments.iter().flat_map(|it| &it.cases);
        let run = |case: &Case| SET_UP_SECONDS + case.warm_up().as_secs_f64() + options.seconds;
        let minutes = cases.map(run).sum::<f64>() * f64::from(options.rounds) / 60.0;
        lines.push(format!(
            "It takes about {} min, serves on cores {}, and loads their neighbours. \
             Other work here will be slowed, and will disturb it. Each setting is put back.",
            minutes.ceil(),
            first.cores
        ));
        lines
    }
}
