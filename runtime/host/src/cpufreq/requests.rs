//! Finds what the operator wrote to a policy's files, which reading them does not show.
//!
//! A write to `scaling_max_freq` sets one of several requests. The firmware, a thermal driver and
//! intel_pstate's percentages make others, and a read gives the lowest of them all. Writing that
//! back would keep a passing cap for good. `scaling_min_freq` and `scaling_setspeed` are alike.

use std::io;

use manx_types::Khz;

use super::{GOVERNOR, MAX, MIN, Policy, SPEED, STEP_KHZ, read_khz};
use crate::sysfs::{FileValue, name_of, read_value, write_value};

/// The kernel's `FREQ_QOS_MAX_DEFAULT_VALUE`.
const UNLIMITED: Khz = Khz(i32::MAX.unsigned_abs());

/// The values that the operator wrote, or ones that have the same effect.
#[derive(Clone, Copy, Debug)]
pub struct Requests {
    pub(super) min: Khz,
    pub(super) max: Khz,
    pub(super) speed: Option<Khz>,
}

/// Writes a file. If it is a frequency limit, the limit is in force on return.
///
/// The kernel leaves a new limit to a work item. Writing the governor's own name back does the same
/// work at once, and changes nothing else.
pub fn write_now(write: &FileValue) -> io::Result<()> {
    write.write()?;
    if ![MIN, MAX].contains(&name_of(&write.path)) || write.holds() {
        return Ok(());
    }
    let governor = write.path.with_file_name(GOVERNOR);
    write_value(&governor, &read_value(&governor).ok_or(io::ErrorKind::NotFound)?)
}

impl Policy {
    /// The writes that restore the policy.
    pub fn originals(&self) -> Vec<FileValue> {
        let max = self.value(MAX, self.requests.max);
        match self.requests.speed {
            None => vec![max, self.value(MIN, self.requests.min)],
            Some(speed) if self.needs_max_probed() => vec![max, self.value(SPEED, speed)],
            Some(speed) => vec![self.value(SPEED, speed)],
        }
    }

    /// While turbo is off, `cpuinfo_max_freq` leaves it out, and as a request would keep it off.
    pub(super) fn no_upper_limit(&self) -> Khz {
        if self.is_turbo_off { UNLIMITED } else { self.highest }
    }

    /// The hardware's next frequency above the upper limit.
    pub(super) fn step_above(&self) -> Option<Khz> {
        let next = match self.table.is_empty() {
            true => Khz(self.max.0.saturating_add(STEP_KHZ)),
            false => self.table.iter().copied().filter(|&it| it > self.max).min()?,
        };
        Some(next.min(self.highest)).filter(|&it| it > self.max)
    }

    fn step_below(&self) -> Option<Khz> {
        let next = match self.table.is_empty() {
            true => Khz(self.min.0.saturating_sub(STEP_KHZ)),
            false => self.table.iter().copied().filter(|&it| it < self.min).max()?,
        };
        Some(next.max(self.lowest)).filter(|&it| it < self.min)
    }

    /// Under the userspace governor Manx sets no limit, and one matters only if it hides the speed.
    fn needs_max_probed(&self) -> bool {
        self.step_above().is_some()
            && (self.speed.is_none_or(|it| it >= self.max) || self.requests.speed != self.speed)
    }

    /// Whether a limit stays put when the operator's request is moved one step outwards.
    fn is_platforms(&self, file: &str, found: Khz, step: Option<Khz>) -> io::Result<bool> {
        let Some(step) = step else { return Ok(false) };
        let probe = self.value(file, step);
        let shown = write_now(&probe).map(|()| read_khz(probe.path.clone()));
        write_now(&self.value(file, found))?;
        Ok(shown? == Some(found))
    }

    /// Tells the operator's limits from the platform's, and sets [`Self::requests`]. It writes to
    /// the policy only if a limit is inside the hardware's range, so journal the originals first.
    ///
    /// A request that the platform's limit hides cannot be read in any way. It is taken from
    /// `earlier`, the result of the last probe, or else taken to be no limit.
    pub fn probe(&mut self, earlier: Option<Requests>) -> io::Result<()> {
        let above = self.step_above().filter(|_| self.needs_max_probed());
        let below = self.step_below().filter(|_| self.speed.is_none());
        let is_capped = self.is_platforms(MAX, self.max, above)?;
        if is_capped {
            let hidden = |request: Option<Khz>| request.filter(|&it| it >= self.max);
            let max = hidden(earlier.map(|it| it.max)).unwrap_or(self.no_upper_limit());
            self.requests.max = max;
            // The cap also drags down a speed or a lower limit that was above it.
            let top = max.min(self.highest);
            self.requests.speed =
                self.speed.map(|_| hidden(earlier.and_then(|it| it.speed)).unwrap_or(top));
            if self.speed.is_none() && self.min == self.max {
                let unknown = if below.is_some() { top } else { self.min };
                self.requests.min = earlier.map_or(unknown, |it| it.min.max(self.min));
            }
            write_now(&self.value(MAX, max))?;
        }
        let is_raised = self.is_platforms(MIN, self.min, below)?;
        if is_raised {
            let hidden = earlier.map(|it| it.min).filter(|&it| it <= self.min);
            self.requests.min = hidden.unwrap_or(self.lowest);
        }
        if self.speed.is_none() && self.requests.min != self.min {
            write_now(&self.value(MIN, self.requests.min))?;
        }
        Ok(())
    }

    /// Whether the platform keeps it under the frequency that the operator allows.
    pub fn is_capped(&self) -> bool {
        self.step_above().is_some_and(|next| next <= self.requests.max)
    }

    pub fn has_platform_limit(&self) -> bool {
        self.is_capped() || self.requests.min < self.min
    }

    /// Restores the policy, and reads the platform's limits again.
    pub fn refresh(&mut self) -> io::Result<()> {
        self.originals().iter().try_for_each(write_now)?;
        let found = Self::read(self.folder.clone(), self.is_turbo_off);
        *self = Self { requests: self.requests, ..found.ok_or(io::ErrorKind::InvalidData)? };
        Ok(())
    }
}
