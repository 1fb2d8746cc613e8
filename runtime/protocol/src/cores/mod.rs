//! How a function server gets its cores, cache tiles and frequencies.

mod agent_allocator;
mod frequency_sender;

use std::sync::{Arc, Weak};

use manx_host::scheduling::{self, CoreError};
use manx_host::tile_device::TileDevice;
use manx_policy::pacing::frequencies::{FrequencySetting, FrequencyTable};
use manx_types::{CoreId, CoreSet};

pub use self::agent_allocator::AgentAllocator;
use crate::messages::cache::{FunctionReport, Tiling};

/// What a server asks of the allocator.
#[derive(Clone, Copy, Debug, Default)]
pub struct CoreRequest {
    /// `None` asks for every core that can be had.
    pub at_most: Option<usize>,
}

impl CoreRequest {
    pub(crate) fn take_from(self, cores: CoreSet) -> Vec<CoreId> {
        cores.iter().take(self.at_most.unwrap_or(usize::MAX).max(1)).collect()
    }
}

#[derive(Clone, Debug, Default)]
pub struct TileInfo {
    pub tiling: Tiling,
    /// A weak reference, so that the module can be unloaded once the agent has closed it.
    pub module: Weak<TileDevice>,
}

/// What a server knows of its cores' frequencies and power.
#[derive(Clone, Debug, Default)]
pub struct PowerInfo {
    /// The frequencies that it may set. A different `Arc` means that earlier settings have been
    /// lost.
    pub frequencies: Option<Arc<FrequencyTable>>,
    /// An estimate of what a busy thread adds at the top frequency.
    pub busy_watts: Option<f64>,
    /// The agent takes requests for boosts.
    pub has_boost: bool,
    /// Its cores may be running above the highest of `frequencies`.
    pub is_boosted: bool,
}

pub trait CoreAllocator: Send + Sync {
    /// The cores that the server may use from now on: at least one, in ascending order.
    ///
    /// A grant replaces the previous one, so a server repeats its request to learn of changes. This
    /// must not block, because dispatchers call it between invocations.
    fn grant(&self, request: CoreRequest) -> Result<Vec<CoreId>, CoreError>;

    /// Reports the server's functions, if the agent wants them, and returns the tiles in the
    /// agent's last reply. This must not block.
    fn tile(&self, _functions: &dyn Fn() -> Vec<FunctionReport>) -> TileInfo {
        TileInfo::default()
    }

    /// From the agent's last reply.
    fn power_info(&self) -> PowerInfo {
        PowerInfo::default()
    }

    /// Asks for frequencies, without waiting. Cores that are left out go back to their governors.
    fn pace(&self, _settings: Vec<FrequencySetting>) {}
}

/// Grants the cores in this process's affinity mask, and so follows `taskset` and cpusets.
#[derive(Debug, Default)]
pub struct AffinityAllocator;

impl CoreAllocator for AffinityAllocator {
    fn grant(&self, request: CoreRequest) -> Result<Vec<CoreId>, CoreError> {
        Ok(request.take_from(scheduling::allowed_cores()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_is_capped_by_the_request_and_never_empty() {
        let grant = |at_most| AffinityAllocator.grant(CoreRequest { at_most }).unwrap();
        let all = grant(None);
        assert_eq!(grant(Some(1)), all[..1]);
        assert_eq!(grant(Some(0)), all[..1]);
        assert_eq!(grant(Some(all.len() + 1)), all);
    }
}
