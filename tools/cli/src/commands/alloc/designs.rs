//! Says from TCMalloc's statistics whether each of its four designs was at work.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use manx_host::scheduling;
use nix::libc;
use nix::unistd::Pid;
use serde::Serialize;

use super::reading::{self, Cpu, Reading};
use crate::client::output;
use crate::commands::tables;

/// TCMalloc moves capacity between CPUs in every fifth round of its background thread.
const SHUFFLE_ROUNDS: u64 = 5;
const EXERCISE: Duration = Duration::from_millis(1000 * SHUFFLE_ROUNDS + 1200);
const HUGEPAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
pub(super) const HEADINGS: [&str; 3] = ["DESIGN", "ACTIVE", "EVIDENCE"];

#[derive(Serialize)]
pub(super) struct Design {
    name: &'static str,
    is_active: bool,
    /// Or why there is none.
    evidence: String,
}

type Finding = Result<String, String>;

fn per_cpu(readings: &[Reading], last: &Reading) -> Finding {
    let range = |reading: &Reading| {
        let least = reading.cpus.iter().min_by_key(|cpu| cpu.capacity)?;
        let most = reading.cpus.iter().max_by_key(|cpu| cpu.capacity)?;
        let has = |cpu: &Cpu| format!("has {} KiB", cpu.capacity >> 10);
        let larger = format!("a CPU with {} misses {}", most.misses, has(most));
        let smaller = format!("one with {} {}", least.misses, has(least));
        (least.capacity < most.capacity).then(|| format!("{larger}, and {smaller}"))
    };
    readings.iter().rev().find_map(range).ok_or_else(|| {
        match last.cpus.len() {
            0 => "the kernel or the sandbox gave it no restartable sequences",
            1 => "the caches are on, but it used only one CPU",
            _ if last.rounds <= SHUFFLE_ROUNDS => {
                "the caches are on, but are first resized after 5 s"
            }
            _ => "the caches are on, but no CPU ran short while another could spare any",
        }
        .into()
    })
}

fn domains(last: &Reading) -> Finding {
    match *last {
        Reading { domains: ..2, .. } => {
            Err("this machine has one L3 domain, which the one transfer cache serves".into())
        }
        Reading { domain_caches: 0, .. } => {
            Err("no per-CPU cache has passed objects to one".into())
        }
        Reading { domains, domain_caches, domain_hits, .. } => {
            Ok(format!("{domain_caches} of {domains} domains have caches, with {domain_hits} hits"))
        }
    }
}

fn spans(readings: &[Reading]) -> Finding {
    let used = |reading: &&Reading| reading.span_lists.iter().filter(|&&count| count > 0).count();
    let best = readings.iter().max_by_key(used).filter(|it| used(it) > 1);
    let lists =
        best.map(|it| format!("partly used spans, from the fullest list: {:?}", it.span_lists));
    lists.ok_or("it had too few spans to sort".into())
}

fn filler(peak: &Reading, hugepage_percent: Option<f64>) -> Finding {
    let Reading { short_lived_hugepages: short, long_lived_hugepages: long, .. } = *peak;
    if std::fs::read_to_string(HUGEPAGES).map_or(true, |setting| setting.contains("[never]")) {
        return Err(format!("the kernel gives no hugepages; write madvise to {HUGEPAGES}"));
    }
    if short == 0 || long == 0 {
        return Err("it had spans of only one kind".into());
    }
    let covered = hugepage_percent.map(|it| format!("; {it:.0}% of its memory is in hugepages"));
    Ok(format!(
        "{short} hugepages hold short-lived spans, and {long} long-lived ones{}",
        covered.unwrap_or_default()
    ))
}

pub(super) fn judge(readings: &[Reading], hugepage_percent: Option<f64>) -> [Design; 4] {
    let last = readings.last().expect("there is at least one");
    [
        ("per-CPU caches sized by misses", per_cpu(readings, last)),
        ("a transfer cache for each L3", domains(last)),
        ("spans by occupancy", spans(readings)),
        ("hugepages by lifetime", filler(reading::at_peak(readings), hugepage_percent)),
    ]
    .map(|(name, finding)| Design {
        name,
        is_active: finding.is_ok(),
        evidence: finding.unwrap_or_else(|why| why),
    })
}

pub(super) fn rows(designs: &[Design]) -> impl Iterator<Item = Vec<String>> {
    let word = |is_active| if is_active { "yes" } else { "no" };
    designs
        .iter()
        .map(move |it| vec![it.name.into(), word(it.is_active).into(), it.evidence.clone()])
}

pub(super) fn status(json: bool) -> Result<()> {
    let words = [std::env::current_exe()?.into(), "alloc".into(), "exercise".into()];
    let recording = reading::record(&words, |_| ())?;
    let status = recording.watched.ended.status;
    ensure!(status.success(), "the exercise failed with {status}");
    let designs = judge(&recording.processes[0], recording.watched.hugepage_percent);
    output::either(json, &designs, || tables::align(&HEADINGS, rows(&designs)))
}

/// Makes objects of many sizes, and frees all but a few.
fn churn(count: usize) {
    let make = |index: usize| {
        // SAFETY: any size may be asked for.
        std::hint::black_box(unsafe { libc::calloc(1, 16 + index * 7919 % (16 << (index % 13))) })
    };
    for (index, object) in Vec::from_iter((0..count).map(make)).into_iter().enumerate() {
        if index % 997 != 0 {
            // SAFETY: it came from calloc, and is freed once.
            unsafe { libc::free(object) };
        }
    }
}

/// Touches the last CPU's cache lightly, and then keeps missing in the first's.
pub(super) fn exercise() -> Result<()> {
    let (own, began) = (Pid::from_raw(0), Instant::now());
    let mut cpus = scheduling::allowed_cores()?.iter();
    let (first, last) = (cpus.next(), cpus.next_back());
    for (cpu, count) in [(last, 200), (first, 10_000)] {
        cpu.map(|cpu| scheduling::confine(own, &[cpu])).transpose()?;
        churn(count);
    }
    while began.elapsed() < EXERCISE {
        churn(10_000);
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}
