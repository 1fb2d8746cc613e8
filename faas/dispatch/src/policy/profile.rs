//! What a pool's calls usually cost, and what follows from that.

use std::time::Duration;

/// Ready time, as a share of execution time, above which a pool needs more cores.
pub(super) const HIGH_READY: f64 = 0.4;
/// The share below which it can spare some.
pub(super) const LOW_READY: f64 = 0.1;

/// Waking a handler costs about this much, so shorter calls are queued behind running ones.
const BRIEF: Duration = Duration::from_micros(150);
/// Shorter work is never held: holding and resuming a call idles a core for nearly half of this.
pub const BRIEF_STRETCH: Duration = Duration::from_micros(500);
/// One slow call among brief ones counts as no longer than this.
const OUTLIER: Duration = Duration::from_millis(2);
const STRETCHES: usize = u32::BITS as usize;
const MAX_BRIEFNESS: u8 = 7;

#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub running: Duration,
    pub blocked: Duration,
    pub stretches: Stretches,
}

/// A call's blocks divide it into stretches of running, numbered from zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stretches {
    pub blocks: u32,
    /// Bit n is set if stretch n passed [`BRIEF_STRETCH`]. The last bit stands for later ones too.
    pub long: u32,
}

#[derive(Debug, Default)]
pub(super) struct Profile {
    pub(super) has_run: bool,
    estimate: Option<Estimate>,
    /// For each stretch, a saturating count of how often it has lately been brief.
    briefness: [u8; STRETCHES],
    /// A bit for each count that is in its upper half.
    brief_stretches: u32,
}

/// Moving averages, in seconds.
#[derive(Clone, Copy, Debug)]
struct Estimate {
    running: f64,
    blocked: f64,
    clipped_running: f64,
    clipped_total: f64,
}

impl Profile {
    pub(super) fn learn(&mut self, sample: Sample) {
        // A pool's first call pays for lazy imports and says little about the rest.
        if !std::mem::replace(&mut self.has_run, true) {
            return;
        }
        let seen =
            self.briefness.iter_mut().enumerate().take(stretch_index(sample.stretches.blocks) + 1);
        for (stretch, count) in seen {
            let is_long = sample.stretches.long & (1 << stretch) != 0;
            *count = if is_long { count.saturating_sub(1) } else { MAX_BRIEFNESS.min(*count + 1) };
            self.brief_stretches &= !(1 << stretch);
            self.brief_stretches |= u32::from(*count > MAX_BRIEFNESS / 2) << stretch;
        }
        let (running, blocked) = (sample.running.as_secs_f64(), sample.blocked.as_secs_f64());
        let clipped_total = (running + blocked).min(OUTLIER.as_secs_f64());
        let clipped_running = running.min(clipped_total);
        let first = Estimate { running, blocked, clipped_running, clipped_total };
        let mean = self.estimate.get_or_insert(first);
        // Too low a bound idles cores and too high a one only costs memory, so both averages move
        // faster in the direction that raises it.
        let weight = |raises_bound| if raises_bound { 0.25 } else { 0.125 };
        mean.running += (running - mean.running) * weight(running < mean.running);
        mean.blocked += (blocked - mean.blocked) * weight(blocked > mean.blocked);
        mean.clipped_running += (clipped_running - mean.clipped_running) * 0.125;
        mean.clipped_total += (clipped_total - mean.clipped_total) * 0.125;
    }

    /// Whether a call that has blocked this often will probably block again, or end, very soon.
    pub(super) fn is_brief_after(&self, blocks: u32) -> bool {
        self.brief_stretches & (1 << stretch_index(blocks)) != 0
    }

    pub(super) fn brief_stretches(&self) -> u32 {
        self.brief_stretches
    }

    /// Whether calls begin their first wait almost at once, and do their longer work after it.
    pub(super) fn blocks_first(&self) -> bool {
        self.is_brief_after(0)
            && self.estimate.is_some_and(|mean| mean.blocked > mean.running / 2.0)
    }

    /// Calls run long enough for it to matter which core they are on.
    pub(super) fn computes(&self) -> bool {
        self.estimate.is_none_or(|mean| mean.clipped_running > BRIEF.as_secs_f64())
    }

    /// How many calls one handler should hold at once: 1 unless they are brief.
    pub(super) fn depth(&self) -> usize {
        let fits = |mean: Estimate| whole(BRIEF.as_secs_f64() / mean.clipped_total);
        self.estimate.map_or(1, fits).max(1)
    }

    /// The most calls worth having in progress on `cores` cores: N (1 + I/B) (1 + HighReady).
    ///
    /// While one call is blocked for I, a core can do the busy part B of I/B others. More than
    /// that, plus the allowed ready time, would only wait while holding a handler's memory.
    pub(super) fn admission_bound(&self, cores: usize) -> usize {
        self.estimate.map_or(usize::MAX, |mean| {
            let per_core = 1.0 + mean.blocked / mean.running.max(f64::MIN_POSITIVE);
            whole((cores as f64 * per_core * (1.0 + HIGH_READY)).ceil())
        })
    }

    pub(super) fn mean_running(&self) -> Duration {
        Duration::from_secs_f64(self.estimate.map_or(0.0, |mean| mean.running))
    }

    /// The ready time that counts as overload for one call.
    pub(super) fn high_ready(&self) -> Duration {
        let total = self.estimate.map_or(0.0, |mean| mean.running + mean.blocked);
        Duration::from_secs_f64(total * HIGH_READY)
    }
}

fn stretch_index(blocks: u32) -> usize {
    (blocks as usize).min(STRETCHES - 1)
}

/// Rounds down, saturating at both ends.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "saturation is meant")]
pub(super) fn whole(value: f64) -> usize {
    value as usize
}
