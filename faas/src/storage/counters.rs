//! The service's share of `/metrics`.

use prometheus::core::Collector;
use prometheus::{IntCounter, IntGauge};

use super::combiner::Tally;

const VALID: &str = "metric names are valid";

#[derive(Clone, Debug)]
pub(super) struct Counters {
    reads: IntCounter,
    reads_combined: IntCounter,
    reads_sent: IntCounter,
    vectors: IntCounter,
    pub(super) outages: IntCounter,
    pub(super) cache_hits: IntCounter,
    pub(super) cache_misses: IntCounter,
    pub(super) cache_bytes: IntGauge,
    pub(super) up: IntGauge,
    pub(super) clients: IntGauge,
    pub(super) dedicated: IntGauge,
}

impl Default for Counters {
    fn default() -> Self {
        let counter =
            |name, help| IntCounter::new(format!("manx_storage_{name}_total"), help).expect(VALID);
        let gauge = |name, help| IntGauge::new(format!("manx_storage_{name}"), help).expect(VALID);
        Self {
            reads: counter("reads", "GETs that clients sent and a shared link took."),
            reads_combined: counter("reads_combined", "GETs that joined another of their key."),
            reads_sent: counter("reads_sent", "Keys read from Redis for those GETs."),
            vectors: counter("vector_commands", "MGETs and MSETs made of single commands."),
            outages: counter("outages", "Times that a shared link was lost or did not open."),
            cache_hits: counter("cache_hits", "Reads of a key that the cache answered."),
            cache_misses: counter("cache_misses", "Reads of a key that it had no value for."),
            cache_bytes: gauge("cache_bytes", "What it holds."),
            up: gauge("up", "1 if the last contact with Redis succeeded; 0 before the first."),
            clients: gauge("clients", "Connections from functions."),
            dedicated: gauge("dedicated_connections", "Connections to Redis for one client."),
        }
    }
}

impl Counters {
    pub(super) fn add(&self, tally: &Tally) {
        self.reads.inc_by(tally.reads);
        self.reads_combined.inc_by(tally.reads_combined);
        self.reads_sent.inc_by(tally.reads_sent);
        self.vectors.inc_by(tally.vectors);
    }

    pub(super) fn collectors(&self) -> Vec<Box<dyn Collector>> {
        let Self {
            reads,
            reads_combined,
            reads_sent,
            vectors,
            outages,
            up,
            clients,
            dedicated,
            cache_hits,
            cache_misses,
            cache_bytes,
        } = self.clone();
        let counters =
            [reads, reads_combined, reads_sent, vectors, outages, cache_hits, cache_misses];
        let counters = counters.map(|counter| Box::new(counter) as Box<dyn Collector>);
        let gauges = [up, clients, dedicated, cache_bytes]
            .map(|gauge| Box::new(gauge) as Box<dyn Collector>);
        counters.into_iter().chain(gauges).collect()
    }
}
