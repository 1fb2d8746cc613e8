//! How many watts this server may draw: a configured figure, or a share leased from its rack.

use manx_policy::boost::shares::Lease;
use manx_protocol::config::boost::Settings;
use manx_protocol::messages::boost::{RackStatus, ShareSource};

/// After a capping event, RAPL holds the server to its share for this long, boosted or not.
const CAPPED_SECONDS: f64 = 60.0;

#[derive(Debug, Default)]
pub(super) struct PowerShare {
    pub lease: Option<Lease>,
    /// What the link to the rack last reported.
    pub rack: Option<RackStatus>,
    /// When the rack last had to cap its power.
    pub capped_at: Option<f64>,
}

impl PowerShare {
    pub fn is_capped(&self, now: f64) -> bool {
        self.capped_at.is_some_and(|then| now < then + CAPPED_SECONDS)
    }

    /// The lower of the configured and the leased share. `None` until there is one.
    pub fn watts(&self, settings: &Settings, now: f64) -> Option<(u32, ShareSource)> {
        let configured = settings.share_watts.map(|watts| (watts.get(), ShareSource::Configured));
        let Some(lease) = &self.lease else { return configured };
        let basis =
            if lease.is_current(now) { ShareSource::Coordinator } else { ShareSource::Safe };
        let leased = (lease.watts(now)?, basis);
        Some(configured.filter(|it| it.0 < leased.0).unwrap_or(leased))
    }
}
