//! The work that a trial measures. It runs as `manx trial-load`, so that perf sees it alone.

use std::hint::black_box;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use manx_flow::{Flow, Request};
use manx_host::inventory::EnergyMeter;
use manx_types::{CoreId, CoreSet};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::functions;
use crate::commands::flow;

const REQUEST: Duration = Duration::from_micros(500);
/// A quarter of the time is work.
const REQUEST_GAP: Duration = Duration::from_millis(2);
const STAGE_BYTES: usize = 64 << 10;
const ENERGY_INTERVAL: Duration = Duration::from_millis(100);
const MIB_WORDS: usize = (1 << 20) / size_of::<u64>();
const LINE_WORDS: usize = 8;
/// Many times a core's share of the L3.
const STREAM_MIB: usize = 64;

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
    Service { table_kib: usize, steps: u32 },
    Functions { python: PathBuf },
    Stage { stage: String, device: Option<String> },
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Job {
    pub(super) cores: CoreSet,
    pub(super) streams: bool,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Task {
    pub(super) load: Load,
    pub(super) cores: CoreSet,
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

impl Load {
    /// Long enough for the agent to find the work, and for a server to divide its pools.
    pub(super) fn warm_up(&self) -> Duration {
        Duration::from_millis(match self {
            Self::Service { .. } => 1000,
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
    /// was due. With no gap it asks as soon as it is answered.
    pub(super) fn drive<C: FnMut() -> Result<()>>(
        &self,
        clients: usize,
        gap: Option<Duration>,
        client: impl Fn(usize) -> Result<C> + Sync,
    ) -> Result<Sample> {
        let from = Instant::now() + self.load.warm_up();
        let until = from + Duration::from_secs_f64(self.seconds);
        let latencies = |number: usize| {
            let (mut ask, mut chance) = (client(number)?, fastrand::Rng::with_seed(number as u64));
            let (mut due, mut latencies) = (Instant::now(), Vec::new());
            while latencies.is_empty() || Instant::now() < until {
                let wait = gap.map(|gap| gap.mul_f64(-(1.0 - chance.f64()).ln()));
                due = wait.map_or_else(Instant::now, |wait| due + wait);
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                ask()?;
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
            all.sort_unstable();
            let us = |percent: usize| all[all.len() * percent / 100].as_secs_f64() * 1e6;
            let per_second = all.len() as f64 / from.elapsed().as_secs_f64();
            Ok(Sample {
                p50_us: us(50),
                p99_us: us(99),
                per_second,
                watts: watts.map_err(Into::into),
            })
        })
    }

    fn measure(&self) -> Result<Sample> {
        match &self.load {
            &Load::Service { table_kib, steps } => {
                nix::sys::prctl::set_timerslack(1)?;
                let cores = Vec::from_iter(self.cores.iter());
                self.drive(cores.len(), Some(REQUEST_GAP), |number| {
                    pin(cores[number])?;
                    let mut table = Table::new(table_kib);
                    Ok(move || {
                        table.walk(steps);
                        Ok(())
                    })
                })
            }
            Load::Functions { python } => functions::measure(self, python),
            Load::Stage { stage, device } => self.measure_stage(stage, device.as_deref()),
        }
    }

    fn measure_stage(&self, stage: &str, device: Option<&str>) -> Result<Sample> {
        let setting = device.map_or("devices=none".into(), |it| format!("backend={it}"));
        let (flow, input) = (Flow::open(&[setting])?, flow::records(STAGE_BYTES));
        // IAA looks back no further.
        let words = if stage == "deflate" { &[stage, "window=4K"][..] } else { &[stage] };
        let trace = flow.define("trial", &[words])?;
        let input = &input;
        let sample = self.drive(1, None, |_| {
            Ok(move || Ok(trace.run(input, &Request::default()).map(drop)?))
        })?;
        ensure!(device.is_none() || flow::offloaded(&flow)? > 0, "the CPU did all of the work");
        Ok(sample)
    }
}

fn pin(core: CoreId) -> nix::Result<()> {
    let mut set = CpuSet::new();
    set.set(core.0)?;
    sched_setaffinity(Pid::from_raw(0), &set)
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

impl Job {
    /// Answers each line of input with how many MiB its loop has passed over.
    fn run(self) -> Result<()> {
        static DONE_MIB: AtomicU64 = AtomicU64::new(0);
        let mut allowed = CpuSet::new();
        self.cores.iter().try_for_each(|core| allowed.set(core.0))?;
        sched_setaffinity(Pid::from_raw(0), &allowed)?;
        let (words, stride) =
            if self.streams { (STREAM_MIB * MIB_WORDS, LINE_WORDS) } else { (LINE_WORDS, 0) };
        for _ in self.cores.iter() {
            std::thread::Builder::new().spawn(move || {
                let (mut memory, mut at) = (vec![0_u64; words], 0);
                loop {
                    for _ in 0..MIB_WORDS / LINE_WORDS {
                        memory[at] = black_box(memory[at] + 1);
                        at = (at + stride) & (words - 1);
                    }
                    DONE_MIB.fetch_add(1, Ordering::Relaxed);
                }
            })?;
        }
        io::stdin().lines().try_for_each(|line| {
            line?;
            crate::client::output::line(DONE_MIB.load(Ordering::Relaxed))
        })
    }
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
