//! A trial's figures, as JSON, as text and as a page.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use manx_host::doctor::Diagnosis;
use manx_protocol::messages::guard::Episode;
use manx_report::{Page, aligned, number};
use manx_types::Tier;
use serde::Serialize;

use super::Options;
use super::plan::{Experiment, Skipped};
use super::running::Run;

const P50: &str = "p50 µs";
const P99: &str = "p99 µs";

/// Over a case's rounds.
#[derive(Clone, Copy, Debug, Serialize)]
struct Spread {
    median: f64,
    least: f64,
    most: f64,
}

#[derive(Debug, Serialize)]
struct Figure {
    name: &'static str,
    tier: Tier,
    /// By case.
    values: BTreeMap<&'static str, Spread>,
    /// On, over off.
    ratio: Option<f64>,
    /// No round with it on lies among those with it off.
    is_clear: bool,
}

#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    name: String,
    tier: Tier,
    method: String,
    cases: Vec<&'static str>,
    figures: Vec<Figure>,
    /// The figures that could not be had, by reason.
    unavailable: BTreeMap<String, Vec<&'static str>>,
    notes: BTreeSet<String>,
    /// In how many rounds the kernel killed a process of the service, for each case where it did.
    service_kills: BTreeMap<&'static str, usize>,
    /// What `manx why` said of the last round.
    episodes: Vec<Episode>,
    /// Why there are no figures.
    failure: Option<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Report {
    version: u32,
    method: String,
    machine: Diagnosis,
    mechanisms: Vec<Outcome>,
    skipped: Vec<Skipped>,
    /// Settings that are not as they were found.
    not_restored: Vec<String>,
}

/// A figure's name, its tier if that is not the mechanism's, and its value if the case has one.
type Reading = (&'static str, Option<Tier>, Option<Result<f64, String>>);

fn readings(run: &Run) -> Vec<Reading> {
    let sample = run.sample.as_ref();
    let own = [
        (P50, None, sample.map(|it| Ok(it.p50_us))),
        (P99, None, sample.map(|it| Ok(it.p99_us))),
        ("requests/s", None, sample.map(|it| Ok(it.per_second))),
        ("job's MiB/s", None, run.job_rate.map(Ok)),
        ("watts", Some(Tier::Hardware), sample.map(|it| it.watts.clone())),
    ];
    let counted = run.counted.iter().flat_map(|it| it.all());
    let counted = counted.map(|(name, tier, value)| (name, Some(tier), Some(value)));
    own.into_iter().chain(counted).collect()
}

impl Spread {
    fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        Some(Self {
            least: *values.first()?,
            most: *values.last()?,
            median: values[values.len() / 2],
        })
    }
}

impl Outcome {
    pub(super) fn new(experiment: &Experiment, runs: Result<Vec<Vec<Run>>>) -> Self {
        let mut outcome = Self {
            name: experiment.name.clone(),
            tier: experiment.tier,
            method: experiment.method.clone(),
            cases: experiment.cases.iter().map(|case| case.name).collect(),
            figures: Vec::new(),
            unavailable: BTreeMap::new(),
            notes: BTreeSet::new(),
            service_kills: BTreeMap::new(),
            episodes: Vec::new(),
            failure: None,
        };
        let added = runs.and_then(|runs| outcome.add(experiment, &runs));
        Self { failure: added.err().map(|error| format!("{error:#}")), ..outcome }
    }

    fn add(&mut self, experiment: &Experiment, runs: &[Vec<Run>]) -> Result<()> {
        self.notes.extend(runs.iter().flatten().flat_map(|run| run.seen.notes.clone()));
        let (on, case) = (&runs[runs.len() - 1], &experiment.cases[runs.len() - 1]);
        let was_on = case.agent.is_none() || on.iter().all(|run| run.seen.was_in_force);
        ensure!(was_on, "the agent did not have it in force in every round");
        if self.name == "lending" {
            self.tier = on[0].seen.lending_tier.unwrap_or(self.tier);
        }
        self.episodes.extend(on.last().into_iter().flat_map(|run| run.seen.episodes.clone()));
        for (case, runs) in self.cases.iter().zip(runs) {
            let kills = runs.iter().filter(|run| run.was_service_killed).count();
            self.service_kills.extend((kills > 0).then_some((*case, kills)));
        }
        let read = |runs: &Vec<Run>| Vec::from_iter(runs.iter().map(readings));
        let cases = Vec::from_iter(runs.iter().map(read));
        for (index, &(name, tier, _)) in cases[0][0].iter().enumerate() {
            let spread = |rounds: &Vec<Vec<Reading>>| {
                let values = rounds.iter().filter_map(|round| round[index].2.clone());
                values.collect::<Result<_, _>>().map(Spread::of)
            };
            match cases.iter().map(spread).collect::<Result<Vec<_>, _>>() {
                Ok(spreads) => self.add_figure(name, tier, &spreads, on.len()),
                Err(reason) => self.unavailable.entry(reason).or_default().push(name),
            }
        }
        Ok(())
    }

    fn add_figure(
        &mut self,
        name: &'static str,
        tier: Option<Tier>,
        spreads: &[Option<Spread>],
        rounds: usize,
    ) {
        let [.., off, Some(on)] = spreads else { return };
        self.figures.push(Figure {
            name,
            tier: tier.unwrap_or(self.tier),
            values: self
                .cases
                .iter()
                .zip(spreads)
                .filter_map(|(&case, it)| Some((case, (*it)?)))
                .collect(),
            ratio: off.filter(|off| off.median > 0.0).map(|off| on.median / off.median),
            is_clear: rounds >= 3
                && off.is_some_and(|off| on.most < off.least || on.least > off.most),
        });
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let header = ["figure", "tier"].iter().chain(&self.cases).chain(&["on / off"]);
        let row = |figure: &Figure| {
            let cell =
                |case| figure.values.get(case).map(|it| number(it.median)).unwrap_or_default();
            let doubt = if figure.is_clear { "" } else { "~" };
            let ratio = figure.ratio.map(|it| format!("{doubt}{it:.2}×")).unwrap_or_default();
            let first = [figure.name.into(), figure.tier.to_string()];
            first.into_iter().chain(self.cases.iter().map(cell)).chain([ratio]).collect()
        };
        let header = header.map(|&it| it.into()).collect();
        let rows = [header].into_iter().chain(self.figures.iter().map(row));
        rows.filter(|_| self.failure.is_none()).collect()
    }

    fn remarks(&self) -> Vec<String> {
        let lack =
            |(reason, names): (_, &Vec<_>)| format!("Unavailable: {}: {reason}.", names.join(", "));
        let failure = self.failure.iter().map(|why| format!("Failed: {why}."));
        let notes = self.notes.iter().map(|note| format!("The agent says: {note}"));
        let kills = self.service_kills.iter().map(|(case, &rounds)| {
            let plural = if rounds == 1 { "" } else { "s" };
            format!(
                "The kernel killed the service in {rounds} round{plural} of the case \"{case}\"."
            )
        });
        let episodes = self.episodes.iter().map(|episode| format!("The guard says: {episode}"));
        failure
            .chain(kills)
            .chain(episodes)
            .chain(notes)
            .chain(self.unavailable.iter().map(lack))
            .collect()
    }
}

impl Report {
    pub(super) fn new(
        options: &Options,
        machine: Diagnosis,
        mechanisms: Vec<Outcome>,
        skipped: Vec<Skipped>,
        not_restored: Vec<String>,
    ) -> Self {
        let Options { rounds, seconds, sysroot, .. } = options;
        let mut method = format!(
            "Figures are medians of {rounds} × {seconds} s. A ~ marks a ratio that may be noise."
        );
        if sysroot != Path::new("/") {
            let files = sysroot.display();
            method +=
                &format!(" Tiers are those of the files in {files}, and not of this machine.");
        }
        Self { version: 1, method, machine, mechanisms, skipped, not_restored }
    }

    fn ending(&self) -> Vec<String> {
        let skipped =
            self.skipped.iter().map(|it| format!("Not tried: {}: {}.", it.name, it.reason));
        let left = self.not_restored.iter().map(|it| format!("Not as it was found: {it}."));
        let restored =
            "Frequency limits, power limits and resctrl's groups are as they were found.";
        skipped.chain(left).chain(self.not_restored.is_empty().then(|| restored.into())).collect()
    }

    pub(super) fn text(&self) -> Vec<String> {
        let section = |it: &Outcome| {
            let heading = format!("{} ({} tier). {}", it.name, it.tier, it.method);
            [vec![heading], aligned(&it.rows(), 2), it.remarks(), vec![String::new()]].concat()
        };
        let sections = self.mechanisms.iter().flat_map(section);
        sections.chain([self.method.clone()]).chain(self.ending()).collect()
    }

    pub(super) fn page(&self) -> String {
        let mut page = Page::new("manx trial");
        page.paragraph(&self.method);
        self.ending().iter().for_each(|line| page.paragraph(line));
        for outcome in &self.mechanisms {
            page.heading(&format!("{} ({} tier)", outcome.name, outcome.tier));
            page.paragraph(&outcome.method);
            let median = |name, case| {
                let figure = outcome.figures.iter().find(|figure| figure.name == name)?;
                Some(figure.values.get(case)?.median)
            };
            let bar = |&case: &&'static str| {
                let (p50, p99) = (median(P50, case)?, median(P99, case)?);
                Some((case.into(), vec![p50, (p99 - p50).max(0.0)]))
            };
            if !outcome.figures.is_empty() {
                let bars = Vec::from_iter(outcome.cases.iter().filter_map(bar));
                page.stacks(&["p50", "up to p99"], "µs", &bars);
                page.table(&outcome.rows());
            }
            outcome.remarks().iter().for_each(|remark| page.paragraph(remark));
        }
        page.heading("The machine");
        let mut rows = vec![["", "tier"].map(String::from).into()];
        let findings = self.machine.findings();
        rows.extend(findings.map(|(name, it)| vec![name.into(), it.tier.to_string()]));
        page.table(&rows);
        for (name, finding) in findings {
            let fix = (!finding.fix.is_empty()).then(|| format!("To improve it, {}", finding.fix));
            let parts =
                [finding.reason.clone()].into_iter().chain(fix).chain(finding.warnings.clone());
            page.paragraph(&format!("{name}: {}.", Vec::from_iter(parts).join(". ")));
        }
        page.finish()
    }

    pub(super) fn verdict(&self) -> Result<()> {
        ensure!(self.not_restored.is_empty(), "some settings have changed; see `manx restore`");
        let failed = self.mechanisms.iter().filter(|it| it.failure.is_some());
        let failed = Vec::from_iter(failed.map(|it| it.name.as_str()));
        ensure!(failed.is_empty(), "these could not be measured: {}", failed.join(", "));
        Ok(())
    }
}
