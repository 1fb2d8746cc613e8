//! Decisions about cores, caches, frequencies and the placement of calls.
//!
//! A policy takes observations and a time, and returns decisions. Nothing here does I/O or reads a
//! clock, so the daemons and the model run the same code.

pub mod allocation;
pub mod boost;
pub mod guard;
pub mod interrupts;
pub mod lending;
pub mod pacing;
pub mod placement;
pub mod tiles;
