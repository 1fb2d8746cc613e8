//! Decides when the service's thread polls instead of sleeping. It does no I/O.
//!
//! Membership between a client and Redis doubles the wakes in a call, and waking a core can cost more
//! than the rest of the call. So the thread polls briefly for whatever has been coming quickly.

use std::time::Duration;

/// An offer of the core that took this long was taken by work that needs it.
const TAKEN: Duration = Duration::from_micros(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A core that is wanted again this soon after a pause gets a longer one.
const RELAPSE: Duration = Duration::from_millis(20);

/// What a link waits for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Awaited {
    Reply,
    Request,
}

#[derive(Debug)]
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
        Self {
            limit,
            awaited: Awaited::Request,
            since: Duration::ZERO,
            was_quick: [false; 2],
            pause: SHORTEST_PAUSE,
            paused_until: Duration::ZERO,
        }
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

    /// In a stream of requests every wait is repaid. After a pause, Redis's own wake takes longest.
    fn limit(&self) -> Duration {
        let is_lone = self.awaited == Awaited::Reply && !self.was_quick[Awaited::Request as usize];
        if is_lone { self.limit } else { self.limit * 3 }
    }

    /// Notes how long other threads kept the core when it was offered to them.
    pub(super) fn offered(&mut self, before: Duration, after: Duration) {
        if after >= before + TAKEN {
            let has_relapsed = before < self.paused_until + RELAPSE;
            self.pause =
                if has_relapsed { LONGEST_PAUSE.min(self.pause * 2) } else { SHORTEST_PAUSE };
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
        polling.offered(at(5440), at(7000));
        assert!(!polling.should_poll(Reply, at(7000)));
    }
}
