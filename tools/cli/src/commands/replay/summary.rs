//! What became of a live replay's calls.

use std::time::Duration;

use hdrhistogram::Histogram;
use manx_report::{Page, number};
use serde::Serialize;

use super::POINTS;

pub(super) enum Outcome {
    Warm,
    Cold,
    Refused,
    Failed(String),
    Unsent,
}

/// Times are in microseconds.
struct Slice {
    calls: u64,
    cold_starts: u64,
    latencies: Histogram<u64>,
}

pub(super) struct Summary {
    slice_seconds: f64,
    slices: Vec<Slice>,
    lateness: Histogram<u64>,
    counts: Totals,
}

#[derive(Clone, Default, Serialize)]
pub(super) struct Totals {
    calls: u64,
    succeeded: u64,
    cold_starts: u64,
    refused: u64,
    failed: u64,
    unsent: u64,
    first_failure: Option<String>,
    /// Of calls that succeeded, from when each was due.
    p50_ms: f64,
    p99_ms: f64,
    max_ms: f64,
    /// How far behind the trace the sending ran.
    late_p99_ms: f64,
}

fn histogram() -> Histogram<u64> {
    Histogram::new(2).expect("two digits are allowed")
}

fn record(histogram: &mut Histogram<u64>, time: Duration) {
    // It grows to fit.
    let _ = histogram.record(time.as_micros().try_into().unwrap_or(u64::MAX));
}

fn ms(histogram: &Histogram<u64>, quantile: f64) -> f64 {
    histogram.value_at_quantile(quantile) as f64 / 1e3
}

impl Summary {
    pub(super) fn new(seconds: f64) -> Self {
        let slice_seconds = (seconds / f64::from(POINTS)).ceil().max(1.0);
        Self { slice_seconds, slices: Vec::new(), lateness: histogram(), counts: Totals::default() }
    }

    pub(super) fn add(
        &mut self,
        due: Duration,
        outcome: Outcome,
        late: Duration,
        latency: Duration,
    ) {
        while self.slices.len() as f64 * self.slice_seconds <= due.as_secs_f64() {
            self.slices.push(Slice { calls: 0, cold_starts: 0, latencies: histogram() });
        }
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
        let index = ((due.as_secs_f64() / self.slice_seconds) as usize).min(self.slices.len() - 1);
        let (slice, counts) = (&mut self.slices[index], &mut self.counts);
        slice.calls += 1;
        slice.cold_starts += u64::from(matches!(outcome, Outcome::Cold));
        match outcome {
            Outcome::Warm | Outcome::Cold => record(&mut slice.latencies, latency),
            Outcome::Refused => counts.refused += 1,
            Outcome::Failed(why) => {
                counts.failed += 1;
                counts.first_failure.get_or_insert(why);
            }
            Outcome::Unsent => return counts.unsent += 1,
        }
        record(&mut self.lateness, late);
    }

    pub(super) fn totals(&self) -> Totals {
        let mut all = histogram();
        self.slices.iter().for_each(|slice| all += &slice.latencies);
        Totals {
            calls: self.slices.iter().map(|it| it.calls).sum(),
            succeeded: all.len(),
            cold_starts: self.slices.iter().map(|it| it.cold_starts).sum(),
            p50_ms: ms(&all, 0.5),
            p99_ms: ms(&all, 0.99),
            max_ms: ms(&all, 1.0),
            late_p99_ms: ms(&self.lateness, 0.99),
            ..self.counts.clone()
        }
    }

    pub(super) fn page(&self) -> String {
        let mut page = Page::new("A replay on a live server");
        self.totals().lines().iter().for_each(|line| page.paragraph(line));
        let starts = (0..self.slices.len()).map(|index| index as f64 * self.slice_seconds);
        let ticks = Vec::from_iter(starts.map(|start| start.to_string()));
        let each = |pick: &dyn Fn(&Slice) -> f64| self.slices.iter().map(pick).collect();
        page.heading("Latency");
        let quantile = |share| each(&|slice| ms(&slice.latencies, share));
        let latencies = vec![("p50", quantile(0.5)), ("p99", quantile(0.99))];
        page.curves(("second", "ms"), &ticks, latencies);
        page.heading("Calls");
        let calls = each(&|slice| slice.calls as f64 / self.slice_seconds);
        let cold = each(&|slice| slice.cold_starts as f64 / self.slice_seconds);
        page.curves(("second", "/s"), &ticks, vec![("all", calls), ("cold starts", cold)]);
        page.finish()
    }
}

impl Totals {
    pub(super) fn lines(&self) -> Vec<String> {
        let Self { calls, succeeded, cold_starts, refused, failed, unsent, .. } = self;
        let [p50, p99, max, late] =
            [self.p50_ms, self.p99_ms, self.max_ms, self.late_p99_ms].map(number);
        let mut lines = vec![
            format!(
                "{calls} calls: {succeeded} succeeded, {refused} were refused and {failed} failed. {cold_starts} started cold."
            ),
            format!("From when each was due: p50 {p50} ms, p99 {p99} ms, slowest {max} ms."),
            format!("Sending ran {late} ms late at p99."),
        ];
        if *unsent > 0 {
            lines.push(format!("{unsent} were not sent, because too many were in flight."));
        }
        lines.extend(self.first_failure.iter().map(|why| format!("The first failure: {why}")));
        lines
    }
}
