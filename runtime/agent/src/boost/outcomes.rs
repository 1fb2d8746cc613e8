//! What became of each active request: grants, refusals, and signals to scale out.

use std::collections::{BTreeMap, VecDeque};

use manx_policy::boost::governor::{Candidate, Decision};
use manx_protocol::messages::boost::{BoostGrant, Refusal, Signal, Totals};

use super::requests::ActiveRequest;

const RECENT_REFUSALS: usize = 16;
/// A shorter shortage raises no signal. It is noise, or ends when the workload moves to other
/// cores.
const DEBOUNCE_SECONDS: f64 = 1.0;
/// A signal outlasts its shortage by this much. Scaling out ends the shortage, and must not be
/// undone at once for that reason.
const LINGER_SECONDS: f64 = 10.0;

#[derive(Debug, Default)]
pub(super) struct Outcomes {
    pub grants: Vec<BoostGrant>,
    pub totals: Totals,
    current: Vec<Refusal>,
    /// Latest first, with the time at which each ended.
    ended: VecDeque<(Refusal, f64)>,
    /// By workload: when its present shortage began.
    shortages: BTreeMap<String, f64>,
    /// By workload, with the time at which it was last short.
    signals: BTreeMap<String, (Signal, f64)>,
}

impl Outcomes {
    pub fn record(
        &mut self,
        active_requests: &[ActiveRequest],
        candidates: &[Candidate],
        decisions: &[Decision],
        now: f64,
    ) {
        let granted = std::mem::take(&mut self.grants);
        let mut refused = std::mem::take(&mut self.current);
        let shortages = std::mem::take(&mut self.shortages);
        for ((active, candidate), decision) in active_requests.iter().zip(candidates).zip(decisions)
        {
            let (workload, request) = (active.instance.name.clone(), active.request.clone());
            if let Some((reason, in_seconds)) = decision.shortage {
                let since = shortages.get(&workload).copied().unwrap_or(now);
                self.shortages.insert(workload.clone(), since);
                if now >= since + DEBOUNCE_SECONDS {
                    let (workload, in_seconds) = (workload.clone(), in_seconds.ceil());
                    self.raise(Signal { workload, reason, in_seconds }, now);
                }
            }
            match (decision.khz, decision.shortage) {
                (Some(khz), _) => {
                    self.totals.grants +=
                        u64::from(granted.iter().all(|it| it.workload != workload));
                    let (priority, cores) = (active.priority, candidate.cores);
                    self.grants.push(BoostGrant { workload, request, priority, cores, khz });
                }
                (None, Some((reason, _))) if active.starts_in_seconds == 0 => {
                    let is_same = |it: &Refusal| it.workload == workload && it.reason == reason;
                    match refused.iter().position(is_same) {
                        Some(index) => drop(refused.remove(index)),
                        None => *self.totals.refusals.entry(reason).or_default() += 1,
                    }
                    let (why, ended_seconds_ago) = (reason.to_string(), None);
                    self.current.push(Refusal {
                        workload,
                        request,
                        reason,
                        why,
                        ended_seconds_ago,
                    });
                }
                _ => {}
            }
        }
        refused.into_iter().for_each(|refusal| self.ended.push_front((refusal, now)));
        self.ended.truncate(RECENT_REFUSALS);
        self.signals.retain(|_, &mut (_, then)| now < then + LINGER_SECONDS);
    }

    fn raise(&mut self, signal: Signal, now: f64) {
        let Signal { workload, reason, in_seconds } = &signal;
        if !self.signals.contains_key(workload) {
            self.totals.signals += 1;
            tracing::info!("{workload} should scale out, since in {in_seconds} s {reason}");
        }
        self.signals.insert(workload.clone(), (signal, now));
    }

    pub fn refusals(&self, now: f64) -> Vec<Refusal> {
        let ended = self.ended.iter().map(|(refusal, then)| Refusal {
            ended_seconds_ago: Some((now - then).round()),
            ..refusal.clone()
        });
        self.current.iter().cloned().chain(ended).collect()
    }

    pub fn signals(&self) -> Vec<Signal> {
        self.signals.values().map(|(signal, _)| signal.clone()).collect()
    }
}
