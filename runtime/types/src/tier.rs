//! How a mechanism is carried out on a machine.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    /// The real interface.
    Hardware,
    /// A real substitute.
    Software,
    /// Simulation only.
    Model,
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Hardware => "hardware",
            Self::Software => "software",
            Self::Model => "model",
        })
    }
}
