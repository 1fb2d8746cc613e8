//! When each stage of a run began and ended, squashed ones included. Only the latest are kept.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use faas_speculation::Fate;
use faas_types::activation::ActivationId;
use faas_types::clock;
use faas_types::source::Source;
use parking_lot::Mutex;

use super::report::{RunReport, SpanReport};

const KEPT_RUNS: usize = 256;
const MAX_SPANS: usize = 256;

/// Times are on the monotonic clock.
#[derive(Debug)]
pub struct Span {
    pub of: Arc<Source>,
    /// None for a call that a function made.
    pub place: Option<Arc<str>>,
    pub start: Duration,
    pub end: Duration,
    /// When it ceased to be speculative, if it began so.
    pub turn: Option<Duration>,
    pub fate: Fate,
}

#[derive(Debug)]
pub struct Timeline {
    pub id: ActivationId,
    pub of: Arc<Source>,
    start: Duration,
    start_epoch_ms: u64,
    spans: Mutex<Vec<Span>>,
}

impl Timeline {
    pub fn new(id: ActivationId, of: &Arc<Source>) -> Arc<Self> {
        let (start, start_epoch_ms) = (clock::monotonic(), clock::epoch_ms());
        Self { id, of: Arc::clone(of), start, start_epoch_ms, spans: Mutex::default() }.into()
    }

    pub fn add(&self, span: Span) {
        let mut spans = self.spans.lock();
        if spans.len() < MAX_SPANS {
            spans.push(span);
        }
    }

    pub fn report(&self) -> RunReport {
        let micros = |time: Duration| {
            time.saturating_sub(self.start).as_micros().try_into().unwrap_or(u64::MAX)
        };
        let report = |span: &Span| SpanReport {
            action: span.of.name.clone(),
            place: span.place.as_deref().map(String::from),
            start_us: micros(span.start),
            end_us: micros(span.end),
            turn_us: span.turn.map(micros),
            fate: span.fate,
        };
        let mut stages: Vec<_> = self.spans.lock().iter().map(report).collect();
        stages.sort_by_key(|stage| stage.start_us);
        RunReport {
            id: self.id.to_string(),
            name: self.of.name.clone(),
            start_epoch_ms: self.start_epoch_ms,
            stages,
        }
    }
}

#[derive(Debug, Default)]
pub struct Timelines(Mutex<VecDeque<Arc<Timeline>>>);

impl Timelines {
    pub fn keep(&self, timeline: Arc<Timeline>) {
        let mut kept = self.0.lock();
        kept.truncate(KEPT_RUNS - 1);
        kept.push_front(timeline);
    }

    /// The latest first.
    pub fn of(&self, namespace: &str) -> Vec<Arc<Timeline>> {
        self.0.lock().iter().filter(|it| it.of.namespace == namespace).cloned().collect()
    }
}
