//! What a search found, as text and as a page.

use std::num::NonZeroU16;

use anyhow::{Context, Result};
use faas_invoke::trials::Allotments;
use faas_types::allotment::Allotment;
use manx_report::{Page, number};
use serde::Serialize;

use super::Options;
use super::search::Advice;
use crate::commands::tables;

const HEADINGS: [&str; 4] = ["STAGE", "CORES", "MiB", "HANDLERS"];
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(Clone, Serialize)]
pub(super) struct Tried {
    pub(super) stages: Allotments,
    /// In GiB-seconds for each invocation.
    pub(super) cost: f64,
    pub(super) latency_ms: f64,
    pub(super) error: Option<String>,
    pub(super) is_outlier: bool,
}

#[derive(Serialize)]
pub(super) struct Report {
    workflow: String,
    slo_ms: f64,
    parallel: u16,
    pub(super) meets_target: bool,
    pub(super) applied: bool,
    before: Tried,
    /// The quickest, if none meets the target.
    pub(super) best: Tried,
    samples: Vec<Tried>,
}

/// A bar for each sample, from the least value to the greatest.
fn sparkline(values: &[f64]) -> String {
    let good = || values.iter().copied().filter(|&it| it > 0.0);
    let (least, most) = (good().fold(f64::MAX, f64::min), good().fold(0.0, f64::max));
    let bar = |&value: &f64| {
        let level = (value / least).ln() / (most / least).ln() * BARS.len() as f64;
        let passed = (1..BARS.len()).filter(|&step| step as f64 <= level).count();
        if value > 0.0 { BARS[passed] } else { 'x' }
    };
    values.iter().map(bar).collect()
}

impl Report {
    pub(super) fn new(
        options: &Options,
        before: Tried,
        mut samples: Vec<Tried>,
        advice: Advice,
    ) -> Result<Self> {
        let why = samples.last().and_then(|it| it.error.as_deref()).unwrap_or("none was taken");
        let best =
            advice.best.with_context(|| format!("no sample succeeded: {}", why.escape_debug()))?;
        advice.outliers.iter().for_each(|&index| samples[index].is_outlier = true);
        Ok(Self {
            workflow: options.workflow.clone(),
            slo_ms: options.slo_ms,
            parallel: options.parallel,
            meets_target: best.is_feasible,
            applied: false,
            before,
            best: Tried {
                cost: best.cost,
                latency_ms: best.latency_ms,
                ..samples[best.sample].clone()
            },
            samples,
        })
    }

    fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        let cells = |Allotment { caps, memory_mib }: Allotment| {
            let cap = |cap: Option<NonZeroU16>| cap.map_or("any".into(), |it| it.to_string());
            [cap(caps.cores), memory_mib.to_string(), cap(caps.handlers)]
        };
        self.best.stages.iter().map(move |(name, &new)| {
            let old = cells(self.before.stages.get(name).copied().unwrap_or(new));
            let changes =
                old.into_iter().zip(cells(new)).map(|(old, new)| format!("{old} → {new}"));
            [name.clone()].into_iter().chain(changes).collect()
        })
    }

    fn remarks(&self) -> Vec<String> {
        let figures = |it: &Tried| {
            let (cost, latency) = (number(it.cost), number(it.latency_ms));
            format!("{cost} GiB-seconds an invocation, p99 {latency} ms")
        };
        let count = |fits: fn(&Tried) -> bool| self.samples.iter().filter(|it| fits(it)).count();
        let (outliers, failures) = (count(|it| it.is_outlier), count(|it| it.error.is_some()));
        let verdict = match (self.meets_target, self.applied) {
            (true, true) => "The stages now have these settings.",
            (true, false) => {
                "Nothing was changed. Pass --apply to keep the settings that are found."
            }
            (false, _) => "The target is out of reach, and nothing was changed.",
        };
        vec![
            format!("Before: {}.", figures(&self.before)),
            format!(
                "Found: {}, for a target of {} ms with {} at once.",
                figures(&self.best),
                self.slo_ms,
                self.parallel
            ),
            format!(
                "{} samples, of which {outliers} were left out as outliers and {failures} failed.",
                self.samples.len()
            ),
            verdict.into(),
        ]
    }

    /// Zero for a sample that failed.
    fn each(&self, pick: fn(&Tried) -> f64) -> Vec<f64> {
        self.samples.iter().map(|it| if it.error.is_some() { 0.0 } else { pick(it) }).collect()
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let plots = vec![
            format!("cost     {}", sparkline(&self.each(|it| it.cost))),
            format!("latency  {}", sparkline(&self.each(|it| it.latency_ms))),
        ];
        [tables::align(&HEADINGS, self.rows()), plots, self.remarks()].concat()
    }

    pub(super) fn page(&self) -> String {
        let mut page = Page::new(&format!("Tuning {}", self.workflow));
        page.table(&tables::headed(&HEADINGS, self.rows()));
        self.remarks().iter().for_each(|remark| page.paragraph(remark));
        let ticks = Vec::from_iter((1..=self.samples.len()).map(|it| it.to_string()));
        let level = |value| vec![value; ticks.len()];
        page.heading("Cost, in GiB-seconds an invocation");
        let (before, found) = (level(self.before.cost), level(self.best.cost));
        let costs = vec![("sample", self.each(|it| it.cost)), ("before", before), ("found", found)];
        page.curves(("sample", ""), &ticks, costs);
        page.heading("Latency");
        let times = vec![("p99", self.each(|it| it.latency_ms)), ("target", level(self.slo_ms))];
        page.curves(("sample", "ms"), &ticks, times);
        page.finish()
    }
}
