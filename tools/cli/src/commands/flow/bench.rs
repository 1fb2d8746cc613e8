//! `manx flow bench`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use manx_flow::{Flow, Request, Trace};
use serde::Serialize;

use super::show::{Report, offloaded};
use super::{Choice, Opening, input_for};
use crate::client::output;
use crate::commands::tables::align;

const IN_FLIGHT: usize = 16;
const SOFTWARE: &str = "software";
/// Each stage, and the one that makes its input.
const STAGES: [(&[&str], &[&str]); 10] = [
    (&["copy"], &["copy"]),
    (&["crc"], &["copy"]),
    (&["encrypt"], &["copy"]),
    (&["decrypt"], &["encrypt"]),
    (&["deflate"], &["copy"]),
    (&["inflate", "window=4K"], &["deflate", "window=4K"]),
    (&["zstd"], &["copy"]),
    (&["unzstd"], &["zstd"]),
    (&["parse", "json"], &["copy"]),
    (&["serialize", "json"], &["parse", "json"]),
];

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    opening: Opening,
    /// The sizes of the made-up JSON that it uses, in KB
    #[arg(long, value_name = "KB", value_delimiter = ',', default_value = "2,64", value_parser = clap::value_parser!(u32).range(1..=65536))]
    sizes: Vec<u32>,
    /// The trace's input, in place of that
    #[arg(long, value_name = "FILE", requires = "trace", conflicts_with = "sizes")]
    input: Option<PathBuf>,
    /// How long each measurement takes
    #[arg(long, value_name = "MS", default_value_t = 100)]
    time_ms: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    trace: String,
    backend: String,
    tier: String,
    /// Of the plain data, for a single stage.
    bytes: usize,
    /// The median, one request at a time.
    latency_us: f64,
    /// With several in flight.
    megabytes_per_second: f64,
    /// The stages that a device finished, for each request.
    offloaded: f64,
}

pub(crate) fn records(size: usize) -> Vec<u8> {
    let (mut text, mut state) = (String::from("["), 1_u32);
    while text.len() + 64 < size {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        text += &format!(r#"{{"id":{},"name":"user {state:x}","active":true}},"#, state >> 16);
    }
    format!("{text}{:>1$}]", 0, size - text.len() - 1).into()
}

struct Bench<'a> {
    flow: &'a Flow,
    time: Duration,
    progress: ProgressBar,
}

impl Bench<'_> {
    fn measure(&self, trace: Trace<'_>, input: &[u8], bytes: usize) -> Result<Row> {
        self.progress.set_message(trace.name().to_owned());
        let request = Request { is_message: trace.takes_message(), ..Request::default() };
        let (input, before) = (Arc::<[u8]>::from(input), offloaded(self.flow)?);
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < 3 || start.elapsed() < self.time {
            let began = Instant::now();
            trace.run(&input, &request)?;
            times.push(began.elapsed());
        }
        times.sort_unstable();
        let (start, mut sent, mut finished) = (Instant::now(), 0, 0);
        while sent == 0 || finished < sent || start.elapsed() < self.time {
            while sent == finished || (sent - finished < IN_FLIGHT && start.elapsed() < self.time) {
                trace.submit(Arc::clone(&input), &request, 0)?;
                sent += 1;
            }
            self.flow.wait(0, None).context("a request was lost")?.check()?;
            finished += 1;
        }
        Ok(Row {
            trace: trace.name().into(),
            backend: "auto".into(),
            tier: SOFTWARE.into(),
            bytes,
            latency_us: times[times.len() / 2].as_secs_f64() * 1e6,
            megabytes_per_second: (bytes * sent) as f64 / start.elapsed().as_secs_f64() / 1e6,
            offloaded: (offloaded(self.flow)? - before) as f64 / (sent + times.len()) as f64,
        })
    }

    fn stages(&self, plain: &[u8]) -> Result<Vec<Row>> {
        let (report, mut rows) = (Report::of(self.flow)?, Vec::new());
        let define = |words: &[&str]| {
            let name = format!("{} ", words.join(" "));
            self.flow.find(&name).or_else(|_| self.flow.define(&name, &[words]))
        };
        for (stage, maker) in STAGES {
            let input = define(maker)?.run(plain, &Request::default())?;
            let able = report.devices.iter().filter(|(_, it)| it.from_bytes.contains_key(stage[0]));
            let devices = able.filter_map(|(name, it)| Some((name.as_str(), it.tier.as_deref()?)));
            for (backend, tier) in [(SOFTWARE, SOFTWARE)].into_iter().chain(devices) {
                let on = format!("on={backend}");
                let place = (!stage.contains(&"json")).then_some(on.as_str());
                let words: Vec<_> = stage.iter().copied().chain(place).collect();
                let row = self.measure(define(&words)?, input.data(), plain.len())?;
                rows.push(Row {
                    trace: stage.join(" "),
                    backend: backend.into(),
                    tier: tier.into(),
                    ..row
                });
            }
        }
        Ok(rows)
    }

    fn whole(&self, trace: Trace<'_>, input: Vec<u8>) -> Result<Row> {
        let bytes = input.len();
        let row = self.measure(trace, &input_for(self.flow, trace, input)?, bytes)?;
        let devices = Report::of(self.flow)?.devices.into_values();
        let used = devices.filter(|it| it.done > 0).filter_map(|it| it.tier).min();
        Ok(Row { tier: used.unwrap_or(row.tier), ..row })
    }
}

fn cells(row: &Row) -> Vec<String> {
    vec![
        row.trace.clone(),
        row.bytes.to_string(),
        row.backend.clone(),
        row.tier.clone(),
        format!("{:.2} µs", row.latency_us),
        format!("{:.0}", row.megabytes_per_second),
        format!("{:.2}", row.offloaded),
    ]
}

pub(super) fn run(options: &Options) -> Result<()> {
    let flow = options.opening.open(&[])?;
    anyhow::ensure!(Report::of(&flow)?.workers == 1, super::ONE_WORKER);
    if options.opening.keys.is_empty() {
        flow.set_key(None, "default", &[0; 32])?;
    }
    let progress = ProgressBar::new_spinner();
    let bench =
        Bench { flow: &flow, time: Duration::from_millis(options.time_ms.into()), progress };
    let inputs = match &options.input {
        Some(path) => {
            vec![std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?]
        }
        None => options.sizes.iter().map(|&size| records(size as usize * 1024)).collect(),
    };
    let (trace, mut rows) = (options.choice.find(&flow)?, Vec::new());
    for input in inputs {
        match trace {
            Some(trace) if options.input.is_some() => rows.push(bench.whole(trace, input)?),
            Some(trace) => rows.push(
                bench.whole(trace, input).context("made-up JSON does not suit it; see --input")?,
            ),
            None => rows.extend(bench.stages(&input)?),
        }
    }
    bench.progress.finish_and_clear();
    let header = ["TRACE", "BYTES", "BACK END", "TIER", "LATENCY", "MB/S", "OFFLOADED"];
    if options.json {
        return output::line(serde_json::to_string(&rows)?);
    }
    output::line(align(&header, rows.iter().map(cells)).join("\n"))
}
