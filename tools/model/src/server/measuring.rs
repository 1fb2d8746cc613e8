//! What is measured between the end of the warm-up and the last measured arrival.

use hdrhistogram::Histogram;

use super::task::{PARTS, Part, Role, Task};
use crate::cpu::{Processor, TILED, TileSizes, probes};
use crate::figures::{Effort, Figures, Results};
use crate::numbers::{Picos, to_us, whole};
use crate::settings::{Orchestration, Partitioning, Settings};

const PERCENTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p90", 0.9), ("p95", 0.95), ("p99", 0.99), ("p99.9", 0.999)];
/// Arrivals go on by this share, so that the last measured requests still meet a load.
const COOL_DOWN: f64 = 0.1;
/// Refusing more than this share, or falling behind by it, is unstable.
const TOLERANCE: f64 = 0.01;
const SATURATED: f64 = 0.998;
const LEAST_GROWTH: f64 = 10.0;
/// A function has fallen behind if even its luckiest late request waits for this many of its own lengths.
const LEAST_WAIT: f64 = 5.0;
const WORK: [Part; 4] = [Part::Cpu, Part::Tax, Part::Accelerator, Part::Backend];

/// Spans are in picoseconds, summed over cores.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Window {
    length: f64,
    busy: f64,
    awake: f64,
    pub(super) lent: f64,
    /// The batch job's cores, and those of them that memory could feed.
    batch: f64,
    fed: f64,
    pub(super) batch_instructions: f64,
    instructions: f64,
    cycles: f64,
    replies: u64,
    pub(super) loans: u64,
    pub(super) overflows: u64,
    pub(super) accelerator_overflows: u64,
    pub(super) fallbacks: u64,
}

pub(super) struct Meter<'a> {
    settings: &'a Settings,
    /// The batch job's instructions a cycle on its own cores, and how many cores memory can feed.
    batch_speed: f64,
    fed_cores: f64,
    pub(super) busy_cores: f64,
    pub(super) awake_cores: f64,
    pub(super) batch_cores: f64,
    pub(super) window: Window,
    closed: Option<Window>,
    /// The numbers of the first measured request, and of the one after the last.
    first: u64,
    last: u64,
    arrived: u64,
    in_flight: u64,
    /// The least in flight at any arrival of each quarter.
    backlogs: [u64; 4],
    /// For each function, its least wait in each quarter, as a multiple of its request's work.
    waits: Vec<[f64; 4]>,
    finished: u64,
    refused: u64,
    late: u64,
    spent: [f64; PARTS.len()],
    /// In nanoseconds, for each service.
    latencies: Vec<Histogram<u32>>,
}

fn histogram() -> Histogram<u32> {
    Histogram::new(3).expect("three digits are allowed")
}

fn latency_us(histogram: &Histogram<u32>) -> Figures<f64> {
    let percentiles =
        PERCENTILES.map(|(name, share)| (name, histogram.value_at_quantile(share) as f64 / 1e3));
    [("mean", histogram.mean() / 1e3)].into_iter().chain(percentiles).collect()
}

impl<'a> Meter<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        functions: usize,
        batch_speed: f64,
        fed_cores: f64,
    ) -> Self {
        let first = whole(f64::from(settings.run.requests) * settings.run.warm_up);
        Self {
            settings,
            batch_speed,
            fed_cores,
            busy_cores: 0.0,
            awake_cores: 0.0,
            batch_cores: settings.harvest.cores.into(),
            waits: vec![[f64::NAN; 4]; functions],
            window: Window::default(),
            closed: None,
            first,
            last: first + u64::from(settings.run.requests),
            arrived: 0,
            in_flight: 0,
            backlogs: [u64::MAX; 4],
            finished: 0,
            refused: 0,
            late: 0,
            spent: Default::default(),
            latencies: vec![histogram(); settings.service.len()],
        }
    }

    pub(super) fn pass(&mut self, span: Picos) {
        self.window.batch += self.batch_cores * span as f64;
        self.window.fed += self.batch_cores.min(self.fed_cores) * span as f64;
        self.window.length += span as f64;
        self.window.busy += self.busy_cores * span as f64;
        self.window.awake += self.awake_cores * span as f64;
    }

    pub(super) fn count_work(&mut self, instructions: f64, cycles: f64) {
        self.window.instructions += instructions;
        self.window.cycles += cycles;
    }

    pub(super) fn wants_arrivals(&self) -> bool {
        self.arrived <= self.last + whole((self.last - self.first) as f64 * COOL_DOWN)
    }

    pub(super) fn is_done(&self) -> bool {
        self.closed.is_some() && self.finished == self.last - self.first
    }

    /// A burst's backlog drains, and one whose floor rises from quarter to quarter does not. That
    /// shows in the requests in flight, if they mostly wait, or in one function's waits.
    fn is_falling_behind(&self) -> bool {
        let growth = self.backlogs[3].saturating_sub(self.backlogs[1]) as f64;
        let least_growth = LEAST_GROWTH.max(TOLERANCE * (self.last - self.first) as f64 / 2.0);
        let work: f64 = WORK.iter().map(|&part| self.spent[part as usize]).sum();
        let is_swelling = self.backlogs.is_sorted_by(|earlier, later| earlier < later)
            && growth > least_growth
            && self.spent.iter().sum::<f64>() > 2.0 * work;
        let is_rising = |waits: &[f64; 4]| {
            waits.is_sorted_by(|earlier, later| earlier < later) && waits[2] > LEAST_WAIT
        };
        is_swelling || self.waits.iter().any(is_rising)
    }

    /// Whether the next arrival opens or closes the measured window.
    pub(super) fn is_at_edge(&self) -> bool {
        [self.first, self.last].contains(&self.arrived)
    }

    /// For a request that is measured, returns its quarter of the run.
    pub(super) fn count_arrival(&mut self, processor: &mut Processor<'_>) -> Option<usize> {
        let (number, first, last) = (self.arrived, self.first, self.last);
        if number == first {
            processor.start_measuring();
            self.window = Window::default();
        } else if number == last {
            self.closed = Some(self.window);
        }
        let is_measured = (first..last).contains(&number);
        let quarter = is_measured
            .then(|| usize::try_from((number - first) * 4 / (last - first)).unwrap_or(0));
        if let Some(quarter) = quarter {
            self.backlogs[quarter] = self.backlogs[quarter].min(self.in_flight);
        }
        (self.arrived, self.in_flight) = (number + 1, self.in_flight + 1);
        quarter
    }

    pub(super) fn count_reply(&mut self, task: &Task, now: Picos) {
        self.in_flight -= 1;
        self.window.replies += u64::from(!task.is_refused);
        let Role::Request { quarter: Some(quarter) } = task.role else { return };
        self.finished += 1;
        self.refused += u64::from(task.is_refused);
        if !task.is_refused {
            self.late += u64::from(now > task.deadline);
            self.spent.iter_mut().zip(task.spent).for_each(|(sum, span)| *sum += to_us(span));
            let nanoseconds = task.spent.iter().map(|&span| span as f64).sum::<f64>() / 1e3;
            let work = WORK.iter().map(|&part| task.spent[part as usize] as f64).sum::<f64>() / 1e3;
            let least = &mut self.waits[task.function][quarter];
            *least = least.min(nanoseconds / work.max(1.0) - 1.0);
            let recorded = self.latencies[task.service].record(whole(nanoseconds));
            recorded.expect("it grows to fit");
        }
    }

    /// Voltage follows frequency. A chunk that is not in use leaks less.
    fn watts(&self, window: &Window, working: f64) -> f64 {
        let (power, cores) = (&self.settings.power, f64::from(self.settings.machine.cores));
        let voltage = self.settings.machine.ghz / power.nominal_ghz;
        let asleep = match self.settings.tiles.mode {
            Partitioning::Chunks => cores - working + (window.busy - window.awake) / window.length,
            _ => 0.0,
        };
        let leaking = cores - asleep * power.tiled_leakage * (1.0 - power.low_voltage);
        power.core_watts
            * (power.leakage * leaking * voltage
                + (1.0 - power.leakage) * working * voltage.powi(3))
    }

    fn server_figures(&self, window: &Window, served: f64, is_stable: bool) -> Figures<f64> {
        let settings = self.settings;
        // Replies lag, so in a short run they understate what a stable server does.
        let replies = if is_stable { served } else { window.replies as f64 };
        let (seconds, own_cores) = (window.length / 1e12, f64::from(settings.harvest.cores));
        let (busy, batch_cores) =
            (window.busy / window.length, own_cores + window.lent / window.length);
        let own_work = own_cores * self.batch_speed * settings.machine.ghz;
        let (rate, watts) = (replies / seconds, self.watts(window, busy + batch_cores));
        let fed_share = if window.batch > 0.0 { window.fed / window.batch } else { 1.0 };
        let each = |count: u64| count as f64 / f64::from(settings.run.requests);
        let (has_batch, has_flow) =
            (settings.has_batch_job(), settings.accelerators.orchestration != Orchestration::None);
        let figures = [
            ("requests_per_second", true, rate),
            ("refused", true, each(self.refused)),
            ("late", true, self.late as f64 / served),
            ("service_cores", true, busy),
            ("utilisation", true, (busy + batch_cores) / f64::from(settings.machine.cores)),
            ("instructions_per_cycle", true, window.instructions / window.cycles.max(1.0)),
            ("watts", true, watts),
            ("joules_per_request", true, watts * seconds / replies.max(1.0)),
            ("overflows_per_request", settings.scheduler.hardware_queue, each(window.overflows)),
            ("batch_cores", has_batch, batch_cores),
            (
                "batch_gips",
                has_batch,
                (own_work + window.batch_instructions / seconds / 1e9) * fed_share,
            ),
            ("loans_per_second", has_batch, window.loans as f64 / seconds),
            ("accelerator_overflows_per_request", has_flow, each(window.accelerator_overflows)),
            ("fallbacks_per_request", has_flow, each(window.fallbacks)),
        ];
        figures
            .into_iter()
            .filter(|figure| figure.1)
            .map(|(name, _, value)| (name, value))
            .collect()
    }

    fn hit_rates(&self, processor: &Processor<'_>) -> Figures<f64> {
        let lookups = probes::lookups(&processor.counts).into_iter();
        let used = lookups
            .filter(|(name, counts)| counts.accesses > 0 && self.settings.has_structure(name));
        let rates =
            used.map(|(name, counts)| (name, 1.0 - counts.misses as f64 / counts.accesses as f64));
        rates.chain(processor.best_l2_hit_rate().map(|rate| ("l2_belady", rate))).collect()
    }

    /// `tiles` are by service. `is_full` says that the run was cut short at its limit of tasks.
    pub(super) fn results(
        &self,
        processor: &Processor<'_>,
        tiles: &[TileSizes],
        now: Picos,
        is_full: bool,
    ) -> Results<f64> {
        let mut window = self.closed.unwrap_or(self.window);
        window.length = window.length.max(1.0);
        let names = || self.settings.service.keys().cloned();
        let mut all = histogram();
        self.latencies.iter().for_each(|each| all.add(each).expect("it grows to fit"));
        let served = all.len().max(1) as f64;
        let unstable = match () {
            () if is_full => Some("its backlog reached the limit, and the run was cut short"),
            () if self.refused as f64 > TOLERANCE * self.finished as f64 => {
                Some("its queues are full, and refuse requests")
            }
            () if self.is_falling_behind() => Some("its backlog keeps growing"),
            () if window.busy / window.length
                > SATURATED * f64::from(self.settings.primary_cores()) =>
            {
                Some("its cores are never idle")
            }
            () if now == Picos::MAX => Some("its requests take months"),
            () => None,
        };
        let entered = names().zip(&self.latencies).filter(|(_, latencies)| !latencies.is_empty());
        let tiled = match self.settings.tiles.mode {
            Partitioning::None => 0,
            Partitioning::Cat => 2,
            Partitioning::Chunks => TILED.len(),
        };
        let named = |&sizes: &TileSizes| TILED.into_iter().zip(sizes).take(tiled).collect();
        Results {
            unstable,
            latency_us: latency_us(&all),
            breakdown_us: PARTS.into_iter().zip(self.spent.map(|sum| sum / served)).collect(),
            server: self.server_figures(&window, served, unstable.is_none()),
            hit_rates: self.hit_rates(processor),
            services: entered.map(|(name, latencies)| (name, latency_us(latencies))).collect(),
            tiles: names().zip(tiles.iter().map(named)).filter(|_| tiled > 0).collect(),
            effort: Effort {
                requests: self.arrived,
                cache_accesses: processor.accesses,
                simulated_seconds: to_us(now) / 1e6,
            },
        }
    }
}
