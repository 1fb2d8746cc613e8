//! Decides when the service's thread polls instead of sleeping. It does no I/O.
//!
//! A proxy between a client and Redis doubles the wake-ups in a call, and waking a core can cost
//! more than the rest of the call. So the thread polls briefly for a reply or a request if the last
//! one came quickly. It yields between polls, and pauses polling when other work wants the core.

use std::time::Duration;

/// A yield that lasts this long means that other work needs the core.
const CONTENDED_YIELD: Duration = Duration::from_micros(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// If the core is contended again this soon after a pause, the next pause is twice as long.
const BACK_OFF_WINDOW: Duration = Duration::from_millis(20);

/// What a link waits for.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) enum Awaited {
    Reply,
    #[default]
    Request,
}

#[derive(Debug, Default)]
pub(super) struct Polling {
    limit: Duration,
    awaited: Awaited,
    since: Duration,
    /// Whether the last wait of each kind was short.
    was_quick: [bool; 2],
    pause: Duration,
    paused_until: Duration,
}

impl Polling {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, pause: SHORTEST_PAUSE, ..Self::default() }
    }

    pub(super) fn should_poll(&mut self, awaited: Awaited, now: Duration) -> bool {
        if awaited != self.awaited {
            // Sleeping itself lengthens a wait.
            self.was_quick[self.awaited as usize] = now < self.since + self.limit() * 3 / 2;
            (self.awaited, self.since) = (awaited, now);
        }
        self.was_quick[awaited as usize]
            && (self.paused_until..self.since + self.limit()).contains(&now)
    }

    /// Polls for longer during a stream of requests, where each poll saves a wake-up. A lone reply
    /// gets less, as Redis itself must first wake up.
    fn limit(&self) -> Duration {
        let is_lone = self.awaited == Awaited::Reply && !self.was_quick[Awaited::Request as usize];
        if is_lone { self.limit } else { self.limit * 3 }
    }

    /// Notes how long other threads kept the core during a yield.
    pub(super) fn note_yield(&mut self, before: Duration, after: Duration) {
        if after >= before + CONTENDED_YIELD {
            let is_repeated = before < self.paused_until + BACK_OFF_WINDOW;
            self.pause =
                if is_repeated { LONGEST_PAUSE.min(self.pause * 2) } else { SHORTEST_PAUSE };
            self.paused_until = after + self.pause;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Awaited::{Reply, Request};
    use super::*;

    fn at(microseconds: u64) -> Duration {
        Duration::from_secs(10) + Duration::from_micros(microseconds)
    }

    #[test]
    fn it_polls_briefly_for_what_came_quickly_unless_the_core_is_wanted() {
        let mut polling = Polling::new(Duration::from_micros(100));
        assert!(!polling.should_poll(Reply, at(0)));
        assert!(!polling.should_poll(Request, at(40)));
        assert!(polling.should_poll(Reply, at(5000)));
        assert!(!polling.should_poll(Request, at(5040)));
        assert!(polling.should_poll(Reply, at(5100)));
        assert!(polling.should_poll(Request, at(5140)));
        assert!(!polling.should_poll(Request, at(5440)));
        polling.note_yield(at(5440), at(7000));
        assert!(!polling.should_poll(Reply, at(7000)));
    }
}
