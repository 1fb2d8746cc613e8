//! Turns the round trips of a Primary's TCP connections into one delay.
//!
//! Peers are at different distances. So each connection's delay is what its round trip has above
//! the least that its peer has had, which is queueing, plus the nearest peer's round trip. That
//! last term matters if a flood came first: the least round trips then include the queue, and the
//! delay would otherwise be zero, and give the guard no reason to measure a baseline.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::survey::Connection;

/// How often it reads while no Harvest work sends. It also ignores connections idle for this long.
const QUIET_INTERVAL: Duration = Duration::from_millis(900);
/// A new job sends for up to this long before the agent has found it and counts what it sends.
const DISCOVERY_TIME: Duration = Duration::from_secs(2);
/// A route may get longer, so a peer's least round trip is forgotten after this long.
const PEER_LIFE: Duration = Duration::from_secs(300);
const MAX_PEERS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct DelaySensor {
    sample: Vec<Connection>,
    /// The sample has not been read since the survey.
    is_fresh: bool,
    read_at: Option<Instant>,
    peers: Peers,
    quiet: QuietReadings,
}

impl DelaySensor {
    pub fn follow(&mut self, sample: Vec<Connection>) {
        (self.sample, self.is_fresh) = (sample, true);
    }

    pub fn read(&mut self, is_harvest_sending: bool) -> Option<Duration> {
        let delay = self.measure(is_harvest_sending);
        self.quiet.confirm(delay, is_harvest_sending, Instant::now())
    }

    /// The median delay of the connections that have sent since the last reading.
    fn measure(&mut self, is_harvest_sending: bool) -> Option<Duration> {
        let interval = self.read_at.map_or(QUIET_INTERVAL, |it| it.elapsed().min(QUIET_INTERVAL));
        if self.sample.is_empty() || !is_harvest_sending && interval < QUIET_INTERVAL {
            return None;
        }
        let now = *self.read_at.insert(Instant::now());
        let is_fresh = std::mem::take(&mut self.is_fresh);
        let mut delays = Vec::new();
        self.sample.retain(|Connection { table, socket }| {
            let current = table.reread(socket);
            // A server whose connections are all short is known only by what the survey saw.
            let known = current.or(is_fresh.then_some(*socket));
            delays.extend(known.filter(|it| it.last_sent_ago <= interval).and_then(|it| {
                let least = it.min_rtt?;
                let usual = standing_rtt(it.smoothed_rtt, it.rtt_deviation, least);
                Some(self.peers.delay(it.peer, usual, least, now))
            }));
            current.is_some()
        });
        delays.sort_unstable();
        delays.get(delays.len() / 2).copied()
    }
}

/// Readings that will become the baseline, unless it turns out that a new job was sending.
#[derive(Debug, Default)]
struct QuietReadings(VecDeque<(Instant, Duration)>);

impl QuietReadings {
    /// Takes the latest reading, if there is one, and returns one that can be trusted.
    fn confirm(
        &mut self,
        delay: Option<Duration>,
        is_harvest_sending: bool,
        now: Instant,
    ) -> Option<Duration> {
        if is_harvest_sending {
            self.0.clear();
            return delay;
        }
        self.0.extend(delay.map(|delay| (now, delay)));
        self.0.front().filter(|(at, _)| now - *at >= DISCOVERY_TIME)?;
        self.0.pop_front().map(|(_, delay)| delay)
    }
}

/// The low end of a connection's recent round trips. A queue lengthens all of them. A peer that
/// holds its acknowledgement back until its next request lengthens only some.
fn standing_rtt(smoothed: Duration, deviation: Duration, least: Duration) -> Duration {
    smoothed.saturating_sub(deviation * 3).max(least)
}

#[derive(Debug, Default)]
struct Peers {
    /// Each one's least round trip, over all of its connections, and when that was measured.
    least: BTreeMap<IpAddr, (Duration, Instant)>,
    nearest: Option<Duration>,
}

impl Peers {
    fn delay(&mut self, peer: IpAddr, rtt: Duration, least: Duration, now: Instant) -> Duration {
        if self.least.len() >= MAX_PEERS && !self.least.contains_key(&peer) {
            let oldest = self.least.iter().min_by_key(|(_, (_, at))| *at).map(|(peer, _)| *peer);
            self.least.retain(|peer, _| Some(*peer) != oldest);
        }
        let known = self.least.entry(peer).or_insert((least, now));
        if least <= known.0 || now - known.1 >= PEER_LIFE {
            *known = (least, now);
        }
        let nearest = *self.nearest.insert(self.nearest.map_or(least, |it| it.min(least)));
        rtt.saturating_sub(known.0) + nearest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    fn peer(number: u32) -> IpAddr {
        IpAddr::V4(number.into())
    }

    #[test]
    fn a_far_peer_has_no_more_delay_than_a_near_one_until_a_queue_forms() {
        let (mut peers, now) = (Peers::default(), Instant::now());
        assert_eq!(peers.delay(peer(1), ms(1), ms(1), now), ms(1));
        assert_eq!(peers.delay(peer(2), ms(80), ms(80), now), ms(1));
        assert_eq!(peers.delay(peer(2), ms(100), ms(80), now), ms(21));
    }

    #[test]
    fn a_connection_made_in_a_queue_is_compared_with_its_peers_earlier_ones_for_a_while() {
        let (mut peers, now) = (Peers::default(), Instant::now());
        peers.delay(peer(1), ms(1), ms(1), now);
        assert_eq!(peers.delay(peer(1), ms(30), ms(30), now), ms(30));
        assert_eq!(peers.delay(peer(1), ms(30), ms(30), now + PEER_LIFE), ms(1));
    }

    #[test]
    fn a_reading_from_just_before_a_job_was_found_sending_is_dropped() {
        let (mut quiet, now) = (QuietReadings::default(), Instant::now());
        assert_eq!(quiet.confirm(Some(ms(1)), false, now), None);
        assert_eq!(quiet.confirm(Some(ms(50)), false, now + DISCOVERY_TIME), Some(ms(1)));
        assert_eq!(quiet.confirm(Some(ms(51)), true, now + DISCOVERY_TIME), Some(ms(51)));
        assert_eq!(quiet.confirm(None, false, now + DISCOVERY_TIME * 3), None);
    }

    #[test]
    fn the_peers_that_are_remembered_are_the_latest_few() {
        let (mut peers, now) = (Peers::default(), Instant::now());
        for number in 0..1000 {
            peers.delay(peer(number), ms(1), ms(1), now + ms(number.into()));
        }
        assert_eq!(peers.least.len(), MAX_PEERS);
        assert!(peers.least.contains_key(&peer(900)) && !peers.least.contains_key(&peer(0)));
    }
}
