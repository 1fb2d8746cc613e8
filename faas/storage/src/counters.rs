//! The service's share of `/metrics`.

use prometheus::core::Collector;
use prometheus::{IntCounter, IntGauge};

use super::combiner::Stats;

const VALID: &str = "metric names are valid";

#[derive(Clone, Debug)]
pub(crate) struct Counters {
    reads: IntCounter,
    reads_combined: IntCounter,
    reads_sent: IntCounter,
    vectors: IntCounter,
    pub(crate) outages: IntCounter,
    pub(crate) cache_hits: IntCounter,
    pub(crate) cache_misses: IntCounter,
    pub(crate) cache_bytes: IntGauge,
    pub(crate) up: IntGauge,
    pub(crate) clients: IntGauge,
    pub(crate) dedicated: IntGauge,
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
    pub(crate) fn add(&self, stats: &Stats) {
        self.reads.inc_by(stats.reads);
        self.reads_combined.inc_by(stats.reads_combined);
        self.reads_sent.inc_by(stats.reads_sent);
        self.vectors.inc_by(stats.vectors);
    }

    pub(crate) fn collectors(&self) -> Vec<Box<dyn Collector>> {
        let counters = [
            &self.reads,
            &self.reads_combined,
            &self.reads_sent,
            &self.vectors,
            &self.outages,
            &self.cache_hits,
            &self.cache_misses,
        ];
        let counters = counters.map(|counter| Box::new(counter.clone()) as Box<dyn Collector>);
        let gauges = [&self.up, &self.clients, &self.dedicated, &self.cache_bytes]
            .map(|gauge| Box::new(gauge.clone()) as Box<dyn Collector>);
        counters.into_iter().chain(gauges).collect()
    }
}
