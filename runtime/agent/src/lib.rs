//! The node agent: the one owner of a machine's cores, caches and frequencies.
//!
//! `daemon` answers requests, and has `reconciler` run a round a few times a second. A round finds
//! the `workloads`, asks manx-policy what they should get, and carries that out through `harvest`,
//! `cache`, `power` and `boost`. Each of those writes the old settings to the `journal` first, so
//! that `recovery` can put them back after a crash. The `guard` watches the Primaries between
//! rounds, on threads of its own.

mod boost;
mod cache;
mod containers;
pub mod daemon;
mod guard;
mod harvest;
mod interrupts;
pub mod journal;
mod power;
pub mod rack;
mod reconciler;
pub mod recovery;
mod unlisted;
pub mod webhook;
mod workloads;

pub use self::cache::{Profiler, sweep};
pub use self::guard::read_history;
