//! Runs functions under other settings than their own, in pools of their own, and measures them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use faas_types::action::MIB;
use faas_types::activation::{Outcome, Status};
use faas_types::allotment::Allotment;
use faas_types::clock;
use faas_types::deployed::Deployed;
use faas_types::source::Instance;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// Functions are named in full, as in `/guest/resize`.
pub type Allotments = BTreeMap<String, Allotment>;

#[derive(Debug)]
pub struct Trial {
    allotments: Allotments,
    /// The trial's copy of each action, by the instance of the original.
    copies: Mutex<FxHashMap<Instance, Arc<Deployed>>>,
    stages: Mutex<BTreeMap<String, Stage>>,
}

#[derive(Debug)]
struct Stage {
    usage: Usage,
    /// The start and end of each call.
    spans: Vec<(Duration, Duration)>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Usage {
    /// The settings that the function ran with.
    pub allotment: Allotment,
    /// The time for which it had a call in progress.
    pub busy_ms: f64,
    pub peak_mib: usize,
    /// A call of it crashed, or passed a limit.
    pub has_failed: bool,
}

impl Trial {
    pub fn new(allotments: Allotments) -> Self {
        Self { allotments, copies: Mutex::default(), stages: Mutex::default() }
    }

    pub(super) fn copy_of(&self, action: &Deployed) -> Arc<Deployed> {
        let make = || {
            let given = self.allotments.get(&action.action.full_name().to_string());
            action.allotted(given.copied().unwrap_or_else(|| action.allotment())).into()
        };
        Arc::clone(self.copies.lock().entry(action.instance()).or_insert_with(make))
    }

    fn update(&self, action: &Deployed, change: impl FnOnce(&mut Stage)) {
        let allotment = action.allotment();
        let usage = Usage { allotment, busy_ms: 0.0, peak_mib: 0, has_failed: false };
        let name = action.action.full_name().to_string();
        change(self.stages.lock().entry(name).or_insert(Stage { usage, spans: Vec::new() }));
    }

    pub(super) fn note_outcome(&self, action: &Deployed, outcome: &Outcome) {
        let end = clock::monotonic();
        self.update(action, |stage| {
            let run = outcome.duration.saturating_sub(outcome.init.unwrap_or_default());
            stage.spans.push((end.saturating_sub(run), end));
            stage.usage.has_failed |= outcome.status == Status::DeveloperError;
        });
    }

    pub(super) fn note_memory(&self, action: &Deployed, bytes: usize) {
        self.update(action, |it| it.usage.peak_mib = it.usage.peak_mib.max(bytes.div_ceil(MIB)));
    }

    /// Each function's usage, with its busy time since this was last called.
    pub fn take_usage(&self) -> BTreeMap<String, Usage> {
        let usage = |(name, Stage { usage, spans }): (&String, &mut Stage)| {
            spans.sort_unstable();
            let (mut busy, mut covered) = (Duration::ZERO, Duration::ZERO);
            for (start, end) in spans.drain(..) {
                busy += end.saturating_sub(start.max(covered));
                covered = covered.max(end);
            }
            (name.clone(), Usage { busy_ms: busy.as_secs_f64() * 1e3, ..usage.clone() })
        };
        self.stages.lock().iter_mut().map(usage).collect()
    }
}

impl Drop for Trial {
    /// Superseding the copies makes the engine unload their pools.
    fn drop(&mut self) {
        self.copies.get_mut().values().for_each(|copy| copy.source.supersede());
    }
}
