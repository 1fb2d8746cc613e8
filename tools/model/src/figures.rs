//! What a run measures, and its mean over seeds.

use indexmap::IndexMap;
use manx_report::Estimate;
use serde::Serialize;

pub type Figures<T> = IndexMap<&'static str, T>;

#[derive(Clone, Debug, Serialize)]
pub struct Results<T> {
    /// Why the server does not keep up. Its latencies then depend on the run's length.
    pub unstable: Option<&'static str>,
    pub latency_us: Figures<T>,
    /// The mean request's time, along the path that it waited for.
    pub breakdown_us: Figures<T>,
    pub server: Figures<T>,
    pub hit_rates: Figures<T>,
    /// The latency of each service that requests arrive for.
    pub services: IndexMap<String, Figures<T>>,
    /// Chunks in each structure, or ways under CAT.
    pub tiles: IndexMap<String, Figures<u32>>,
    pub effort: Effort,
}

/// How much was simulated, warm-up included.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Effort {
    pub requests: u64,
    pub cache_accesses: u64,
    pub simulated_seconds: f64,
}

fn estimates<'a>(runs: impl Iterator<Item = &'a Figures<f64>>) -> Figures<Estimate> {
    let mut samples = Figures::<Vec<f64>>::new();
    runs.flatten().for_each(|(&name, &value)| samples.entry(name).or_default().push(value));
    samples.into_iter().map(|(name, samples)| (name, Estimate::of(&samples))).collect()
}

impl Results<Estimate> {
    /// Of at least one run.
    pub(crate) fn over(runs: &[Results<f64>]) -> Self {
        let service = |name: &String| {
            (name.clone(), estimates(runs.iter().filter_map(|run| run.services.get(name))))
        };
        let sum = |count: fn(&Effort) -> u64| runs.iter().map(|run| count(&run.effort)).sum();
        Self {
            unstable: runs.iter().find_map(|run| run.unstable),
            latency_us: estimates(runs.iter().map(|run| &run.latency_us)),
            breakdown_us: estimates(runs.iter().map(|run| &run.breakdown_us)),
            server: estimates(runs.iter().map(|run| &run.server)),
            hit_rates: estimates(runs.iter().map(|run| &run.hit_rates)),
            services: runs[0].services.keys().map(service).collect(),
            tiles: runs[0].tiles.clone(),
            effort: Effort {
                requests: sum(|effort| effort.requests),
                cache_accesses: sum(|effort| effort.cache_accesses),
                simulated_seconds: runs.iter().map(|run| run.effort.simulated_seconds).sum(),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_is_students() {
        assert_eq!(Estimate::of(&[5.0]).ci95, None);
        let Estimate { mean, ci95 } = Estimate::of(&[1.0, 2.0, 3.0]);
        assert!(mean == 2.0 && (ci95.unwrap() - 2.484).abs() < 0.001);
    }
}
