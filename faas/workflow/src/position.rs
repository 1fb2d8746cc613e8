//! Where a machine is in its innermost workflow, as another node needs to know it.

use serde::{Deserialize, Serialize};

use super::frames::Frames;

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Position {
    pub(super) next: usize,
    pub(super) frames: Frames,
    pub(super) programs: usize,
    pub(super) outer_depth: usize,
}
