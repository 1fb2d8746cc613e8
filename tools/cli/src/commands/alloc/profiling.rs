//! `manx alloc profile`

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use manx_report::{Page, number};
use serde::Serialize;

use super::designs::{self, Design};
use super::reading::{self, Reading, Recording, Size, Tiers};
use super::{Words, program};
use crate::client::output;
use crate::commands::draft::Draft;
use crate::commands::tables::{self, headed};

const MIB: f64 = (1 << 20) as f64;
/// Each takes in the library's finer ones up to its own, and the last is for what was never freed.
const LIFETIMES: [(&str, usize); 6] = [
    ("< 10 µs", 1),
    ("< 1 ms", 3),
    ("< 100 ms", 5),
    ("< 10 s", 7),
    ("LONGER", usize::MAX),
    ("NOT FREED", 0),
];
const FEW_SAMPLES: u64 = 100;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Write a report with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON. The command's output then goes to standard error
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    words: Words,
}

#[derive(Serialize)]
struct Profile {
    seconds: f64,
    processes: usize,
    /// Over all processes.
    sizes: Vec<Size>,
    /// This and the rest are of the process with the largest heap.
    at_peak: Tiers,
    /// Over the run.
    mean: Tiers,
    hugepage_percent: Option<f64>,
    designs: [Design; 4],
}

type Tier = (&'static str, fn(&Tiers) -> u64);

const TIERS: [Tier; 7] = [
    ("in use", |it| it.in_use.saturating_sub(it.rounding)),
    ("rounding to size classes", |it| it.rounding),
    ("per-CPU caches", |it| it.per_cpu),
    ("transfer caches", |it| it.transfer),
    ("central free lists", |it| it.central),
    ("page heap", |it| it.page_heap),
    ("metadata", |it| it.metadata),
];

fn size_name(bytes: u64) -> String {
    let unit = (bytes.max(1).ilog2() / 10).min(4);
    format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB", "TiB"][unit as usize])
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

/// Each reading counts for the time since the one before.
fn mean(readings: &[Reading]) -> Tiers {
    let starts = [0].into_iter().chain(readings.iter().map(|it| it.ms));
    let weights = Vec::from_iter(
        readings.iter().zip(starts).map(|(it, start)| it.ms.saturating_sub(start).max(1)),
    );
    let of = |pick: fn(&Tiers) -> u64| {
        let values = readings.iter().map(|it| u128::from(pick(&it.tiers)));
        let sum: u128 = values.zip(&weights).map(|(value, &ms)| value * u128::from(ms)).sum();
        (sum / u128::from(weights.iter().sum::<u64>())).try_into().unwrap_or(u64::MAX)
    };
    let [_, rounding, per_cpu, transfer, central, page_heap, metadata] =
        TIERS.map(|(_, pick)| of(pick));
    Tiers { in_use: of(|it| it.in_use), rounding, per_cpu, transfer, central, page_heap, metadata }
}

impl Size {
    /// The percentage of its objects in each of [`LIFETIMES`].
    fn lifetimes(&self) -> [f64; 6] {
        let mut counts = [0; 6];
        for (power, &count) in self.freed.iter().enumerate() {
            counts[LIFETIMES.iter().position(|&(_, last)| power <= last).unwrap_or(0)] += count;
        }
        let freed = counts.iter().sum();
        counts[5] = self.objects.saturating_sub(freed);
        counts.map(|count| percent(count, self.objects.max(freed)))
    }
}

impl Profile {
    fn new(Recording { watched, processes }: &Recording) -> Self {
        let mut sizes = BTreeMap::<u64, Size>::new();
        for part in processes.iter().filter_map(|readings| readings.last()).flat_map(|it| &it.sizes)
        {
            let size = sizes.entry(part.up_to_bytes).or_default();
            size.up_to_bytes = part.up_to_bytes;
            size.samples += part.samples;
            size.objects += part.objects;
            size.bytes += part.bytes;
            size.freed.resize(part.freed.len(), 0);
            size.freed.iter_mut().zip(&part.freed).for_each(|(sum, count)| *sum += count);
        }
        Self {
            seconds: watched.ended.seconds,
            processes: processes.len(),
            sizes: sizes.into_values().collect(),
            at_peak: reading::at_peak(&processes[0]).tiers,
            mean: mean(&processes[0]),
            hugepage_percent: watched.hugepage_percent,
            designs: designs::judge(&processes[0], watched.hugepage_percent),
        }
    }

    fn total(&self, pick: fn(&Size) -> u64) -> u64 {
        self.sizes.iter().map(pick).sum()
    }

    /// Each with its headings first.
    fn tables(&self) -> [(&'static str, Vec<Vec<String>>); 3] {
        let size = |it: &Size| {
            let shares = [
                percent(it.objects, self.total(|it| it.objects)),
                percent(it.bytes, self.total(|it| it.bytes)),
            ];
            let cells =
                shares.into_iter().chain(it.lifetimes()).map(|share| format!("{share:.1}%"));
            [size_name(it.up_to_bytes), it.samples.to_string()].into_iter().chain(cells).collect()
        };
        let tier = |(name, pick): Tier| {
            let cells = |tiers: &Tiers| {
                let share = percent(pick(tiers), TIERS[0].1(tiers));
                [number(pick(tiers) as f64 / MIB), format!("{share:.1}%")]
            };
            [name.into()].into_iter().chain(cells(&self.at_peak)).chain(cells(&self.mean)).collect()
        };
        let by_size =
            [&["UP TO", "SAMPLES", "OBJECTS", "BYTES"][..], &LIFETIMES.map(|it| it.0)].concat();
        let by_tier = ["MEMORY", "MiB AT THE PEAK", "OF IN USE", "MEAN MiB", "OF IN USE"];
        [
            ("Sizes and lifetimes", headed(&by_size, self.sizes.iter().map(size))),
            ("Fragmentation by tier", headed(&by_tier, TIERS.into_iter().map(tier))),
            ("TCMalloc's designs", headed(&designs::HEADINGS, designs::rows(&self.designs))),
        ]
    }

    fn summary(&self) -> String {
        let (samples, objects) = (self.total(|it| it.samples), self.total(|it| it.objects));
        let (mib, seconds) = (number(self.total(|it| it.bytes) as f64 / MIB), number(self.seconds));
        let caveat = " That is too few to go by: it hardly uses malloc, or has pools of its own.";
        let caveat = if samples < FEW_SAMPLES { caveat } else { "" };
        format!(
            "About {objects} objects and {mib} MiB were allocated in {seconds} s, by {samples} samples.{caveat}"
        )
    }

    fn lines(&self) -> Vec<String> {
        let table = |(_, rows): (_, Vec<Vec<String>>)| {
            let headings = Vec::from_iter(rows[0].iter().map(String::as_str));
            [vec![String::new()], tables::align(&headings, rows[1..].iter().cloned())].concat()
        };
        [self.summary()].into_iter().chain(self.tables().into_iter().flat_map(table)).collect()
    }

    fn page(&self, readings: &[Reading]) -> String {
        let (mut page, [sizes, tiers, designs]) =
            (Page::new("Allocations under TCMalloc"), self.tables());
        page.paragraph(&self.summary());
        let names = Vec::from_iter(self.sizes.iter().map(|it| size_name(it.up_to_bytes)));
        let so_far = |pick: fn(&Size) -> u64| {
            let up_to = |index| self.sizes[..=index].iter().map(pick).sum();
            (0..names.len()).map(|index| percent(up_to(index), self.total(pick))).collect()
        };
        page.heading("The share of objects and of bytes up to each size");
        let shares = vec![("objects", so_far(|it| it.objects)), ("bytes", so_far(|it| it.bytes))];
        page.curves(("size", "%"), &names, shares);
        page.heading(sizes.0);
        let bars = Vec::from_iter(
            names.into_iter().zip(self.sizes.iter().map(|it| it.lifetimes().into())),
        );
        page.stacks(&LIFETIMES.map(|it| it.0), "%", &bars);
        page.table(&sizes.1);
        page.heading(tiers.0);
        let ticks = Vec::from_iter(readings.iter().map(|it| number(it.ms as f64 / 1e3)));
        let series = |(name, pick): Tier| {
            (name, readings.iter().map(|it| pick(&it.tiers) as f64 / MIB).collect())
        };
        page.curves(("second", "MiB"), &ticks, TIERS.map(series).into());
        page.table(&tiers.1);
        page.heading(designs.0);
        page.table(&designs.1);
        page.finish()
    }
}

pub(super) fn run(Options { html, json, words }: &Options) -> Result<()> {
    let draft = html.as_deref().map(Draft::new).transpose()?;
    program::check(&words.command[0])?;
    let recording = reading::record(&words.command, |command| {
        if *json {
            command.stdout(std::io::stderr());
        }
    })?;
    let (profile, status) = (Profile::new(&recording), recording.watched.ended.status);
    draft.map(|it| it.keep_text(&profile.page(&recording.processes[0]))).transpose()?;
    output::either(*json, &profile, || profile.lines())?;
    ensure!(status.success(), "the command ended with {status}");
    Ok(())
}
