//! `manx alloc compare`

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};

use anyhow::{Result, bail, ensure};
use faas_types::allocator::Allocator;
use manx_report::{Estimate, number};
use serde::Serialize;

use super::preload::Preload;
use super::running::{self, Ended};
use super::{Words, program};
use crate::client::output;
use crate::commands::{progress, tables};
use crate::interruption;

/// Three allocators are each compared with glibc's, so a gain must pass about the 99% interval.
const CAUTION: f64 = 1.5;
/// A smaller gain is not worth a change, however sure it is.
const LEAST_GAIN: f64 = 0.02;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Timed runs under each allocator, after one that checks it
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = clap::value_parser!(u16).range(3..=1000))]
    repeats: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    words: Words,
}

struct Candidate {
    preload: Preload,
    hugepage_percent: Option<f64>,
    runs: Vec<Ended>,
}

#[derive(Serialize)]
struct Row {
    allocator: Allocator,
    seconds: f64,
    /// Half of the 95% confidence interval.
    seconds_ci95: f64,
    peak_rss_mib: f64,
    peak_rss_mib_ci95: f64,
    hugepage_percent: Option<f64>,
    /// Whether it beats glibc's allocator by more than the noise.
    is_faster: bool,
    is_smaller: bool,
    is_recommended: bool,
}

/// `values` are from the same rounds as `others`, so what slowed a whole round cancels out.
fn is_lower(values: &[f64], others: &[f64]) -> bool {
    let gains =
        Vec::from_iter(values.iter().zip(others).map(|(value, other)| (other / value).ln()));
    let Estimate { mean, ci95 } = Estimate::of(&gains);
    mean >= LEAST_GAIN && ci95.is_some_and(|half| mean > CAUTION * half)
}

/// Gives a command no input, and keeps only its errors.
struct Silencer(File);

impl Silencer {
    fn apply(&self, command: &mut Command) {
        let errors = self.0.try_clone().map_or(Stdio::null(), Stdio::from);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors);
    }

    /// If the command failed, the error has the last line that it wrote.
    fn check(mut self, ended: Ended) -> Result<Ended> {
        if ended.status.success() {
            return Ok(ended);
        }
        let mut bytes = Vec::new();
        self.0.rewind().and_then(|()| self.0.read_to_end(&mut bytes))?;
        let text = String::from_utf8_lossy(&bytes);
        let last = text.lines().last().map(|it| format!(": {}", output::printable(it)));
        bail!("the command failed with {}{}", ended.status, last.unwrap_or_default())
    }
}

/// Runs the command once, to check that the allocator serves it.
fn qualify(preload: Preload, words: &Words) -> Result<Candidate> {
    let silencer = Silencer(tempfile::tempfile()?);
    let watched = running::watched(&preload, &words.command, |command| silencer.apply(command))?;
    silencer.check(watched.ended)?;
    Ok(Candidate { preload, hugepage_percent: watched.hugepage_percent, runs: Vec::new() })
}

fn time(preload: &Preload, words: &Words) -> Result<Ended> {
    let (silencer, mut command) =
        (Silencer(tempfile::tempfile()?), preload.command(&words.command));
    silencer.apply(&mut command);
    silencer.check(running::timed(&mut command)?)
}

fn time_all(Options { repeats, words, .. }: &Options) -> Result<Vec<Candidate>> {
    let leave_out =
        |allocator, why: &anyhow::Error| eprintln!("manx alloc: {allocator} is left out: {why:#}");
    let found = Allocator::ALL.map(|it| Preload::find(it).inspect_err(|why| leave_out(it, why)));
    interruption::catch()?;
    let (preloads, mut candidates) = (Vec::from_iter(found.into_iter().flatten()), Vec::new());
    let bar = progress(preloads.len() as u64 * u64::from(repeats + 1), "runs");
    for preload in bar.wrap_iter(preloads.into_iter()) {
        let (allocator, qualified) = (preload.allocator, qualify(preload, words));
        ensure!(interruption::status().is_none(), "it was interrupted");
        match qualified {
            Ok(candidate) => candidates.push(candidate),
            Err(why) if allocator == Allocator::Glibc => return Err(why),
            Err(why) => bar.suspend(|| leave_out(allocator, &why)),
        }
    }
    let count = candidates.len();
    ensure!(count > 1, "nothing could be compared with glibc's allocator");
    // Each round begins with another allocator.
    for turn in 0..usize::from(*repeats) * count {
        let Candidate { preload, runs, .. } = &mut candidates[(turn + turn / count) % count];
        let ended = time(preload, words);
        ensure!(interruption::status().is_none(), "it was interrupted");
        runs.push(ended.map_err(|why| why.context(format!("under {}", preload.allocator)))?);
        bar.inc(1);
    }
    bar.finish_and_clear();
    Ok(candidates)
}

/// The first candidate is glibc's.
fn judge(candidates: &[Candidate]) -> Vec<Row> {
    let figures = |candidate: &Candidate| -> (Vec<_>, Vec<_>) {
        candidate.runs.iter().map(|it| (it.seconds, it.peak_rss_mib)).unzip()
    };
    let (base_seconds, base_mib) = figures(&candidates[0]);
    let row = |candidate: &Candidate| {
        let (seconds, mib) = figures(candidate);
        let (time, memory) = (Estimate::of(&seconds), Estimate::of(&mib));
        Row {
            allocator: candidate.preload.allocator,
            seconds: time.mean,
            seconds_ci95: time.ci95.unwrap_or_default(),
            peak_rss_mib: memory.mean,
            peak_rss_mib_ci95: memory.ci95.unwrap_or_default(),
            hugepage_percent: candidate.hugepage_percent,
            is_faster: is_lower(&seconds, &base_seconds),
            is_smaller: is_lower(&mib, &base_mib),
            is_recommended: false,
        }
    };
    let mut rows = Vec::from_iter(candidates.iter().map(row));
    let faster = rows.iter_mut().filter(|it| it.is_faster);
    if let Some(best) = faster.min_by(|one, other| one.seconds.total_cmp(&other.seconds)) {
        best.is_recommended = true;
    }
    rows
}

fn lines(rows: &[Row]) -> Vec<String> {
    let against = |it: &Row| (it.seconds / rows[0].seconds, it.peak_rss_mib / rows[0].peak_rss_mib);
    let cells = |it: &Row| {
        let ratio = |ratio: f64, is_real| format!("{ratio:.2}{}", if is_real { " *" } else { "" });
        vec![
            it.allocator.to_string(),
            format!("{} ± {}", number(it.seconds), number(it.seconds_ci95)),
            ratio(against(it).0, it.is_faster),
            format!("{:.1} ± {:.1}", it.peak_rss_mib, it.peak_rss_mib_ci95),
            ratio(against(it).1, it.is_smaller),
            it.hugepage_percent.map_or(tables::NOTHING.into(), |it| format!("{it:.0}%")),
        ]
    };
    let header = ["ALLOCATOR", "SECONDS", "RATIO", "PEAK MiB", "RATIO", "HUGEPAGES"];
    let advice = match rows.iter().find(|it| it.is_recommended) {
        Some(best) => {
            let (time, memory) = against(best);
            format!(
                "Use {}: it takes {time:.2} of glibc's time, and {memory:.2} of its memory.",
                best.allocator
            )
        }
        None => "No recommendation: none is faster than glibc's beyond the noise.".into(),
    };
    let key = "± is the 95% confidence interval, and * marks a gain that is beyond the noise.";
    [tables::align(&header, rows.iter().map(cells)), vec![key.into(), advice]].concat()
}

pub(super) fn run(options: &Options) -> Result<()> {
    program::check(&options.words.command[0])?;
    let rows = judge(&time_all(options)?);
    output::either(options.json, &rows, || lines(&rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gain_counts_only_if_it_is_steady_and_worth_having() {
        let base = [1.0, 2.0, 1.0, 3.0, 1.0];
        assert!(is_lower(&[0.9, 1.81, 0.89, 2.7, 0.91], &base));
        assert!(!is_lower(&[0.6, 2.2, 0.7, 3.1, 0.9], &base));
        assert!(!is_lower(&base.map(|it| it * 0.99), &base));
        assert!(!is_lower(&base.map(|it| it * 1.2), &base));
    }
}
