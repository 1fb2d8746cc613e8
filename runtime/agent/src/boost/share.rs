//! How many watts this server may draw, and the RAPL limits that hold it to that. The share is a
//! configured figure, or is leased from the rack.

use std::collections::BTreeMap;

use manx_policy::boost::limiter::{Limiter, Package};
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
    pub limiter: Limiter,
}

impl PowerShare {
    pub fn is_capped(&self, now: f64) -> bool {
        self.capped_at.is_some_and(|then| now < then + CAPPED_SECONDS)
    }

    /// Returns each package's limit. `watts` are the share and the draw, while the share is
    /// enforced.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn enforce(
        &mut self,
        now: f64,
        watts: Option<(f64, f64)>,
        packages: BTreeMap<String, Package>,
    ) -> BTreeMap<String, u32> {
        let (zones, packages): (Vec<_>, Vec<_>) = packages.into_iter().unzip();
        let limits = self.limiter.step(now, watts, &packages);
        // Rounding must not take a limit above its ceiling.
        let whole =
            |(limit, package): (&f64, &Package)| limit.round().min(package.ceiling_watts) as u32;
        zones.into_iter().zip(limits.iter().zip(&packages).map(whole)).collect()
    }

    pub fn note(&self) -> Option<String> {
        let note = "the server is over its share, though RAPL's limits are at their floor";
        self.limiter.is_exhausted().then(|| note.into())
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
