//! How a stage ended.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Committed,
    /// A pure function whose result was known.
    Skipped,
    /// The workflow went another way, or gave it another input.
    Mispredicted,
    /// What it read from storage was then changed.
    Conflicted,
    /// It died, or gave up waiting for its turn, before that came.
    Failed,
}

impl Fate {
    pub fn name(self) -> &'static str {
        match self {
            Self::Committed => "committed",
            Self::Skipped => "skipped",
            Self::Mispredicted => "mispredicted",
            Self::Conflicted => "conflicted",
            Self::Failed => "failed",
        }
    }

    pub fn is_squashed(self) -> bool {
        !matches!(self, Self::Committed | Self::Skipped)
    }
}
