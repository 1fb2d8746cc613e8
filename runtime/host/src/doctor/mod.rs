//! Which tier each mechanism can run in on a machine, why, and what would raise it.

mod conflicts;
mod hardware;
mod lending;

use std::path::Path;

use manx_types::Tier;
use serde::Serialize;

pub use self::hardware::{cache, energy};

#[derive(Debug, Serialize)]
pub struct Finding {
    pub tier: Tier,
    pub reason: String,
    /// Empty if nothing would improve it.
    pub fix: String,
    /// Whether Manx uses the mechanism, and does not only detect it. It uses all of these.
    pub is_used: bool,
    pub warnings: Vec<String>,
    /// In the model tier, the command that simulates it.
    pub scenario: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub lending: Finding,
    pub cache: Finding,
    pub frequency: Finding,
    pub energy: Finding,
    pub dsa: Finding,
    pub iaa: Finding,
}

impl Finding {
    fn new(tier: Tier, reason: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            tier,
            reason: reason.into(),
            fix: fix.into(),
            is_used: true,
            warnings: Vec::new(),
            scenario: None,
        }
    }

    fn modelled_by(self, preset: &str) -> Self {
        Self {
            scenario: (self.tier == Tier::Model).then(|| format!("manx model run {preset}")),
            ..self
        }
    }
}

impl Diagnosis {
    /// Reads only files under `sysroot`, and changes none.
    pub fn of(sysroot: &Path) -> Self {
        let mut diagnosis = Self {
            lending: lending::examine(sysroot).modelled_by("hardharvest"),
            cache: cache(sysroot).modelled_by("mosaic"),
            frequency: hardware::frequency(sysroot).modelled_by("frequency"),
            energy: energy(sysroot).modelled_by("frequency"),
            dsa: hardware::accelerator(sysroot, "dsa", "DSA"),
            iaa: hardware::accelerator(sysroot, "iax", "IAA"),
        };
        conflicts::warn(sysroot, &mut diagnosis);
        diagnosis
    }

    pub fn findings(&self) -> [(&'static str, &Finding); 6] {
        let Self { lending, cache, frequency, energy, dsa, iaa } = self;
        [
            ("lending", lending),
            ("cache", cache),
            ("frequency", frequency),
            ("energy", energy),
            ("dsa", dsa),
            ("iaa", iaa),
        ]
    }
}
