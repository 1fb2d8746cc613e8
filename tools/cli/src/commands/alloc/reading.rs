//! What runtime/alloc/reporting.cpp writes.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use faas_types::allocator::Allocator;
use serde::{Deserialize, Serialize};

use super::preload::Preload;
use super::running::{self, Watched};
use crate::interruption;

const VERSION: u32 = 1;

/// One process at one moment.
#[derive(Deserialize)]
pub(super) struct Reading {
    pub(super) ms: u64,
    /// Of the background thread, which makes one a second.
    pub(super) rounds: u64,
    pub(super) tiers: Tiers,
    /// Those whose caches it has used.
    pub(super) cpus: Vec<Cpu>,
    pub(super) domains: u32,
    pub(super) domain_caches: u32,
    pub(super) domain_hits: u64,
    /// Spans that are partly used, from the fullest list to the emptiest.
    pub(super) span_lists: Vec<u64>,
    pub(super) short_lived_hugepages: u64,
    pub(super) long_lived_hugepages: u64,
    pub(super) sizes: Vec<Size>,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

/// In bytes.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Tiers {
    /// With its rounding up to size classes.
    pub(super) in_use: u64,
    pub(super) rounding: u64,
    pub(super) per_cpu: u64,
    pub(super) transfer: u64,
    pub(super) central: u64,
    pub(super) page_heap: u64,
    pub(super) metadata: u64,
}

#[derive(Deserialize)]
pub(super) struct Cpu {
    pub(super) capacity: u64,
    pub(super) misses: u64,
}

/// Objects since the process began, estimated from samples.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Size {
    #[serde(rename(deserialize = "up_to"))]
    pub(super) up_to_bytes: u64,
    pub(super) samples: u64,
    pub(super) objects: u64,
    pub(super) bytes: u64,
    /// Objects by lifetime: under 1 µs, under 10, and so on.
    pub(super) freed: Vec<u64>,
}

pub(super) struct Recording {
    pub(super) watched: Watched,
    /// Each has at least one. The process with the largest heap is first.
    pub(super) processes: Vec<Vec<Reading>>,
}

pub(super) fn at_peak(readings: &[Reading]) -> &Reading {
    readings.iter().max_by_key(|it| it.tiers.in_use).expect("there is at least one")
}

fn read(text: &str) -> Result<Vec<Reading>> {
    // A process that was killed may have left half a line.
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let reading = |line: &str| {
        let Header { version } = serde_json::from_str(line)?;
        ensure!(version == VERSION, "it has format {version}, and this Manx knows {VERSION}");
        Ok(serde_json::from_str(line)?)
    };
    whole.map(reading).collect()
}

/// Runs a command on TCMalloc, with its reports on.
pub(super) fn record(words: &[OsString], prepare: impl FnOnce(&mut Command)) -> Result<Recording> {
    let (preload, folder) = (Preload::find(Allocator::Tcmalloc)?, tempfile::tempdir()?);
    interruption::catch()?;
    let watched = running::watched(&preload, words, |command| {
        prepare(command.env("MANX_ALLOC_REPORT", folder.path()));
    })?;
    let mut processes = Vec::new();
    for entry in fs::read_dir(folder.path())? {
        let readings = read(&fs::read_to_string(entry?.path())?);
        processes.push(readings.context("cannot read TCMalloc's report")?);
    }
    processes.retain(|readings| !readings.is_empty());
    ensure!(
        !processes.is_empty(),
        "TCMalloc made no report: the command ended abruptly within 50 ms, or changed its user"
    );
    processes.sort_by_key(|readings| std::cmp::Reverse(at_peak(readings).tiers.in_use));
    Ok(Recording { watched, processes })
}
