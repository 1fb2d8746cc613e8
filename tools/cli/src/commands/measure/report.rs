//! What was measured, as JSON, as text and as a page.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use manx_report::{Page, aligned, number};
use manx_types::Tier;
use manx_types::caches::CacheLevel;
use serde::Serialize;

use super::Figure;
use super::perf::Counts;
use crate::commands::tables::paragraphs;

const UNAVAILABLE: &str = "unavailable";
const SLOWDOWN: f64 = 0.1;
const BAR_WIDTH: f64 = 40.0;

/// Each figure's key and heading.
const FIGURES: [(&str, &str); 9] = [
    ("cpu_seconds", "CPU seconds"),
    ("instructions", "instructions"),
    ("ipc", "IPC"),
    ("l2_mpki", "L2 MPKI"),
    ("l3_mpki", "L3 MPKI"),
    ("branch_mpki", "branch MPKI"),
    ("l3_occupancy_kib", "most KiB in L3"),
    ("bandwidth_mb_per_second", "memory MB/s"),
    ("local_bandwidth_mb_per_second", "local MB/s"),
];

#[derive(Debug, Serialize)]
pub(crate) struct Run {
    pub(crate) exit_status: u8,
    pub(super) seconds: f64,
    #[serde(flatten)]
    figures: BTreeMap<&'static str, Option<f64>>,
    /// Why each null is so.
    unavailable: BTreeMap<&'static str, String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Point {
    pub(super) ways: u32,
    #[serde(flatten)]
    pub(super) run: Run,
}

#[derive(Debug, Serialize)]
pub(super) struct Swept {
    cache: CacheLevel,
    /// The last has all the ways.
    points: Vec<Point>,
    /// From here up, every point is within a tenth of the last one's time.
    enough_ways: u32,
}

#[derive(Debug, Serialize)]
pub(super) struct Report {
    command: Vec<String>,
    tier: &'static str,
    #[serde(flatten)]
    whole: Run,
    sweep: Option<Swept>,
}

fn ratio(above: &Figure, below: &Figure, scale: f64) -> Figure {
    let (above, below) = (above.clone()?, below.clone()?);
    if below > 0.0 { Ok(scale * above / below) } else { Err("perf counted nothing".into()) }
}

impl Run {
    pub(super) fn new(
        exit_status: u8,
        elapsed: Duration,
        pqos: [Figure; 3],
        perf: &Counts,
    ) -> Self {
        let [cpu_ms, cycles, instructions, references, misses, branch_misses] = perf;
        let mpki = |count| ratio(count, instructions, 1000.0);
        let counted = [
            cpu_ms.clone().map(|ms| ms / 1000.0),
            instructions.clone(),
            ratio(instructions, cycles, 1.0),
            mpki(references),
            mpki(misses),
            mpki(branch_misses),
        ];
        let (mut figures, mut unavailable) = (BTreeMap::new(), BTreeMap::new());
        for ((key, _), figure) in FIGURES.into_iter().zip(counted.into_iter().chain(pqos)) {
            figures.insert(key, figure.map_err(|reason| unavailable.insert(key, reason)).ok());
        }
        Self { exit_status, seconds: elapsed.as_secs_f64(), figures, unavailable }
    }

    /// Each figure's heading, tier and value. Only the first needs no hardware.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&'static str, Tier, Figure)> {
        FIGURES.into_iter().enumerate().map(|(place, (key, name))| {
            let tier = if place == 0 { Tier::Software } else { Tier::Hardware };
            (name, tier, self.figures[key].ok_or_else(|| self.unavailable[key].clone()))
        })
    }

    fn cell(&self, key: &str) -> String {
        self.figures[key].map_or(UNAVAILABLE.into(), number)
    }
}

impl Swept {
    pub(super) fn new(cache: CacheLevel, points: Vec<Point>) -> Self {
        let limit = points.last().map_or(0.0, |point| point.run.seconds) * (1.0 + SLOWDOWN);
        let enough = points.iter().rev().take_while(|point| point.run.seconds <= limit).last();
        Self { cache, enough_ways: enough.map_or(0, |point| point.ways), points }
    }

    /// A figure that no run has is left out.
    fn rows(&self) -> Vec<Vec<String>> {
        let is_known = |key: &str| self.points.iter().any(|point| point.run.figures[key].is_some());
        let shown = || FIGURES.into_iter().skip(2).filter(|(key, _)| is_known(key));
        let header = [format!("{:?} ways", self.cache), "seconds".into()];
        let row = |Point { ways, run }: &Point| {
            let first = [ways.to_string(), number(run.seconds)];
            first.into_iter().chain(shown().map(|(key, _)| run.cell(key))).collect()
        };
        let header = header.into_iter().chain(shown().map(|(_, name)| name.into())).collect();
        [header].into_iter().chain(self.points.iter().map(row)).collect()
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "at most a bar")]
    fn text(&self) -> Vec<String> {
        let longest = self.points.iter().map(|point| point.run.seconds).fold(0.0, f64::max);
        let bar = |point: &Point| "#".repeat((BAR_WIDTH * point.run.seconds / longest) as usize);
        let bars = ["time".into()].into_iter().chain(self.points.iter().map(bar));
        let lines = aligned(&self.rows(), 0).into_iter().zip(bars);
        lines.map(|(line, bar)| format!("{line}  {bar}")).chain([self.verdict()]).collect()
    }

    fn verdict(&self) -> String {
        let (cache, ways) = (self.cache, self.enough_ways);
        format!("With {ways} ways of the {cache:?} it runs within 10% of its time with all.")
    }
}

impl Report {
    pub(super) fn new(
        words: &[OsString],
        mut whole: Run,
        swept: Option<anyhow::Result<Swept>>,
    ) -> Self {
        let sweep = swept.and_then(|swept| {
            swept.map_err(|error| whole.unavailable.insert("sweep", format!("{error:#}"))).ok()
        });
        let command = words.iter().map(|word| word.to_string_lossy().into()).collect();
        let has_counters = FIGURES[1..].iter().any(|(key, _)| whole.figures[key].is_some());
        let tier = if has_counters || sweep.is_some() { "hardware" } else { "software" };
        Self { command, tier, whole, sweep }
    }

    pub(super) fn exit_status(&self) -> u8 {
        self.whole.exit_status
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let first = [
            ("tier", self.tier.to_owned()),
            ("exit status", self.whole.exit_status.to_string()),
            ("seconds", number(self.whole.seconds)),
        ];
        let rest = FIGURES.map(|(key, name)| (name, self.whole.cell(key)));
        first.into_iter().chain(rest).map(|(name, cell)| vec![name.into(), cell]).collect()
    }

    /// Each reason once.
    fn reasons(&self) -> Vec<String> {
        let mut names = Vec::<(&String, Vec<&str>)>::new();
        for (key, name) in FIGURES.into_iter().chain([("sweep", "the sweep")]) {
            let Some(reason) = self.whole.unavailable.get(key) else { continue };
            match names.iter_mut().find(|(known, _)| *known == reason) {
                Some((_, names)) => names.push(name),
                None => names.push((reason, vec![name])),
            }
        }
        let line =
            |(reason, names): (_, Vec<_>)| format!("Unavailable: {}: {reason}.", names.join(", "));
        names.into_iter().map(line).collect()
    }

    pub(super) fn text(&self) -> Vec<String> {
        let sweep = self.sweep.as_ref().map(Swept::text).unwrap_or_default();
        paragraphs([aligned(&self.rows(), 1), sweep, self.reasons()])
    }

    pub(super) fn page(&self) -> String {
        let mut page = Page::new(&format!("manx measure: {}", self.command.join(" ")));
        page.table(&self.rows());
        self.reasons().iter().for_each(|reason| page.paragraph(reason));
        if let Some(sweep) = &self.sweep {
            let times = sweep.points.iter().map(|it| (it.ways.to_string(), it.run.seconds));
            page.heading("Time by ways");
            page.curve(&format!("ways of the {:?}", sweep.cache), ("time", "s"), times.collect());
            page.paragraph(&sweep.verdict());
            page.table(&sweep.rows());
        }
        page.finish()
    }
}
