//! The ids of new threads and processes, from the kernel's counter of ids.
//!
//! The kernel gives out ids in order, skipping those in use, and starts again at `pid_max`. So the
//! ids between two readings of the counter include every thread that began between them.

use std::ops::RangeInclusive;

use crate::sysfs::read_value;
use crate::thread::Tid;

#[derive(Debug, Default)]
pub struct Births {
    /// The counter at the last two calls, the earlier first.
    marks: Option<[Tid; 2]>,
}

impl Births {
    /// The ids that were given out since the call before the last. Each id thus comes twice, because
    /// a new thread is not visible at once, and often goes on to change its name or its cgroup.
    pub fn recent(&mut self) -> Vec<RangeInclusive<Tid>> {
        let last_id = || read_value("/proc/loadavg")?.rsplit(' ').next()?.parse().ok();
        let Some(now) = last_id() else { return Vec::new() };
        let [earlier, last] = self.marks.unwrap_or([now; 2]);
        self.marks = Some([last, now]);
        after(earlier, now, || read_value("/proc/sys/kernel/pid_max")?.parse().ok())
    }
}

fn after(then: Tid, now: Tid, pid_max: impl Fn() -> Option<Tid>) -> Vec<RangeInclusive<Tid>> {
    let mut ranges = match then <= now {
        true => vec![then + 1..=now],
        false => vec![then + 1..=pid_max().unwrap_or(then) - 1, 1..=now],
    };
    ranges.retain(|range| !range.is_empty());
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_thread_is_reported_twice() {
        let mut births = Births::default();
        assert_eq!(births.recent(), []);
        let tid = std::thread::spawn(|| nix::unistd::gettid().as_raw()).join().unwrap();
        let is_reported = [(); 3].map(|()| births.recent().iter().any(|ids| ids.contains(&tid)));
        assert_eq!(is_reported, [true, true, false]);
    }

    #[test]
    fn ids_start_again_at_the_limit() {
        assert_eq!(after(32_760, 305, || Some(32_768)), [32_761..=32_767, 1..=305]);
        assert_eq!(after(32_767, 305, || Some(32_768)), [1..=305]);
    }
}
