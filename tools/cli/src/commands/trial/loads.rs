//! The work that a trial measures. It runs as `manx trial-load`, so that perf sees it alone.

use std::hint::black_box;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use manx_flow::{Flow, Request};
use manx_host::inventory::EnergyMeter;
use manx_host::thread::set_affinity;
use manx_types::CoreSet;
use serde::{Deserialize, Serialize};

use super::jobs::Job;
use super::{functions, service};
use crate::commands::flow;

const REQUEST: Duration = Duration::from_micros(500);
/// A quarter of the time is work.
const REQUEST_GAP: Duration = Duration::from_millis(2);
const STAGE_BYTES: usize = 64 << 10;
const ENERGY_INTERVAL: Duration = Duration::from_millis(100);
const LOG_ENTRY_BYTES: usize = 128;

#[derive(Debug, clap::Args)]
pub struct Options {
    order: String,
}

#[derive(Deserialize, Serialize)]
pub(super) enum Order {
    Measure(Task),
    Job(Job),
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) enum Load {
    Service {
        table_kib: usize,
        steps: u32,
    },
    /// A service that syncs each request to a log in that folder.
    Log {
        folder: PathBuf,
    },
    /// The operator's two commands.
    Own {
        service: String,
        load: String,
    },
    Functions {
        python: PathBuf,
    },
    Stage {
        stage: String,
        device: Option<String>,
    },
}

#[derive(Deserialize, Serialize)]
pub(super) struct Task {
    pub(super) load: Load,
    pub(super) cores: CoreSet,
    pub(super) warm_up: Duration,
    pub(super) seconds: f64,
    pub(super) sysroot: PathBuf,
    pub(super) folder: PathBuf,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Sample {
    pub(super) p50_us: f64,
    pub(super) p99_us: f64,
    pub(super) per_second: f64,
    pub(super) watts: Result<f64, String>,
}

impl Order {
    /// The arguments that make `manx` carry it out.
    pub(super) fn words(&self) -> Result<[String; 2]> {
        Ok(["trial-load".into(), serde_json::to_string(self)?])
    }
}

impl Sample {
    fn of(mut latencies: Vec<Duration>, time: Duration, watts: Result<f64, String>) -> Self {
        latencies.sort_unstable();
        let us = |percent: usize| latencies[latencies.len() * percent / 100].as_secs_f64() * 1e6;
        let per_second = latencies.len() as f64 / time.as_secs_f64();
        Self { p50_us: us(50), p99_us: us(99), per_second, watts }
    }
}

impl Load {
    /// Long enough for the agent to find the work, and for a server to divide its pools.
    pub(super) fn warm_up(&self) -> Duration {
        Duration::from_millis(match self {
            Self::Service { .. } | Self::Log { .. } | Self::Own { .. } => 1000,
            Self::Functions { .. } => 2500,
            Self::Stage { .. } => 100,
        })
    }
}

impl Task {
    pub(super) fn result_file(&self) -> PathBuf {
        self.folder.join("result.json")
    }

    pub(super) fn agent_socket(&self) -> PathBuf {
        self.folder.join("agent.sock")
    }

    /// Each client asks at random times with that mean gap, and latency counts from when a request
    /// was due. With no gap it asks as soon as it is answered. A client is given that due time.
    pub(super) fn drive<C: FnMut(Instant) -> Result<()>>(
        &self,
        clients: usize,
        gap: Option<Duration>,
        client: impl Fn(usize) -> Result<C> + Sync,
    ) -> Result<Sample> {
        let from = Instant::now() + self.warm_up;
        let until = from + Duration::from_secs_f64(self.seconds);
        let latencies = |number: usize| {
            let (mut ask, mut chance) = (client(number)?, fastrand::Rng::with_seed(number as u64));
            let (mut due, mut latencies) = (Instant::now(), Vec::new());
            while latencies.is_empty() || Instant::now() < until {
                let wait = gap.map(|gap| gap.mul_f64(-(1.0 - chance.f64()).ln()));
                due = wait.map_or_else(Instant::now, |wait| due + wait);
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                ask(due)?;
                latencies.extend((Instant::now() >= from).then(|| due.elapsed()));
            }
            anyhow::Ok(latencies)
        };
        std::thread::scope(|scope| {
            let latencies = &latencies;
            let threads = Vec::from_iter((0..clients).map(|it| scope.spawn(move || latencies(it))));
            std::thread::sleep(from.saturating_duration_since(Instant::now()));
            let (mut meter, began) = (EnergyMeter::start(&self.sysroot), Instant::now());
            while let Some(left) = until.checked_duration_since(Instant::now()) {
                std::thread::sleep(left.min(ENERGY_INTERVAL));
                meter.sample();
            }
            let watts = meter.joules().map(|joules| joules / began.elapsed().as_secs_f64());
            let mut all = Vec::new();
            for thread in threads {
                all.extend(thread.join().map_err(|_| anyhow!("a client failed"))??);
            }
            Ok(Sample::of(all, from.elapsed(), watts.map_err(Into::into)))
        })
    }

    fn measure(&self) -> Result<Sample> {
        match &self.load {
            &Load::Service { table_kib, steps } => {
                nix::sys::prctl::set_timerslack(1)?;
                let cores = Vec::from_iter(self.cores.iter());
                self.drive(cores.len(), Some(REQUEST_GAP), |number| {
                    set_affinity(0, CoreSet::of(cores[number]))?;
                    let mut table = Table::new(table_kib);
                    Ok(move |_| {
                        table.walk(steps);
                        Ok(())
                    })
                })
            }
            Load::Log { folder } => self.measure_log(folder),
            Load::Own { load, .. } => self.measure_own(load),
            Load::Functions { python } => functions::measure(self, python),
            Load::Stage { stage, device } => self.measure_stage(stage, device.as_deref()),
        }
    }

    /// As in a database, one sync serves every request that came before it began.
    fn measure_log(&self, folder: &Path) -> Result<Sample> {
        nix::sys::prctl::set_timerslack(1)?;
        set_affinity(0, self.cores)?;
        self.drive(1, Some(REQUEST_GAP), |_| {
            let failure = move || format!("cannot keep a log in {}", folder.display());
            let mut log = tempfile::tempfile_in(folder).with_context(failure)?;
            let mut sync_began = Instant::now();
            Ok(move |due| {
                if due > sync_began {
                    sync_began = Instant::now();
                    let written = log.write_all(&[1; LOG_ENTRY_BYTES]);
                    written.and_then(|()| log.sync_data()).with_context(failure)?;
                }
                Ok(())
            })
        })
    }

    /// Each run of the load is one request, unless it prints its requests' latencies.
    fn measure_own(&self, load: &str) -> Result<Sample> {
        let from = Instant::now() + self.warm_up;
        let (sender, runs) = mpsc::channel();
        let sender = &sender;
        let timed = self.drive(1, None, |_| {
            Ok(move |began| Ok(sender.send((began, service::apply_load(load)?, Instant::now()))?))
        })?;
        let runs = Vec::from_iter(runs.try_iter().filter(|&(_, _, ended)| ended >= from));
        let time = runs.iter().map(|&(began, _, ended)| ended - began).sum();
        let printed = Vec::from_iter(runs.into_iter().flat_map(|(_, latencies, _)| latencies));
        Ok(if printed.is_empty() { timed } else { Sample::of(printed, time, timed.watts) })
    }

    fn measure_stage(&self, stage: &str, device: Option<&str>) -> Result<Sample> {
        let setting = device.map_or("devices=none".into(), |it| format!("backend={it}"));
        let (flow, input) = (Flow::open(&[setting])?, flow::records(STAGE_BYTES));
        // IAA looks back no further.
        let words = if stage == "deflate" { &[stage, "window=4K"][..] } else { &[stage] };
        let trace = flow.define("trial", &[words])?;
        let input = &input;
        let sample = self.drive(1, None, |_| {
            Ok(move |_| Ok(trace.run(input, &Request::default()).map(drop)?))
        })?;
        ensure!(device.is_none() || flow::offloaded(&flow)? > 0, "the CPU did all of the work");
        Ok(sample)
    }
}

/// A request is a walk in which each step depends on the last.
struct Table {
    entries: Vec<u32>,
    value: u32,
}

impl Table {
    fn new(kib: usize) -> Self {
        let mut chance = fastrand::Rng::with_seed(1);
        Self {
            entries: (0..kib * 1024 / size_of::<u32>()).map(|_| chance.u32(..)).collect(),
            value: 0,
        }
    }

    fn walk(&mut self, steps: u32) {
        for step in 0..steps {
            let entry = self.entries[self.value as usize % self.entries.len()];
            self.value =
                black_box((self.value ^ entry).wrapping_mul(0x2c1b_3c6d).rotate_left(9) ^ step);
        }
    }
}

/// It is timed after sleeps, as it will run.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "saturation is meant")]
pub(super) fn steps_of_a_request(table_kib: usize) -> u32 {
    let (mut table, mut steps) = (Table::new(table_kib), 1000);
    for _ in 0..3 {
        let mut times = [(); 15].map(|()| {
            std::thread::sleep(REQUEST_GAP);
            let began = Instant::now();
            table.walk(steps);
            began.elapsed()
        });
        times.sort_unstable();
        steps = (f64::from(steps) * REQUEST.div_duration_f64(times[7])).clamp(1.0, 1e7) as u32;
    }
    steps
}

pub fn run(options: &Options) -> Result<()> {
    match serde_json::from_str(&options.order)? {
        Order::Job(job) => job.run(),
        Order::Measure(task) => {
            let sample = task.measure().map_err(|error| format!("{error:#}"));
            Ok(std::fs::write(task.result_file(), serde_json::to_vec(&sample)?)?)
        }
    }
}
