//! Runs calls on handler processes.
//!
//! The server gives each [`Call`] to the [`Dispatcher`], which sends it to a shard's `engine`.
//! The [`policy`] decides where calls run; the engine observes handlers and carries decisions out.
//! The `ledger` divides the cores among the shards, and `memory` keeps the node within its budget.
//! [`warming`] chooses which actions stay loaded, and [`power`] keeps functions' measured times.

mod call;
pub mod callers;
mod dispatcher;
pub mod effect_filter;
mod engine;
mod handler;
mod job;
mod ledger;
mod memory;
pub mod policy;
pub mod power;
mod ring;
mod services;
mod setup;
pub mod trial;
pub mod warming;

pub use self::call::{Call, Cancellation, Context, Lineage, MAX_VARIABLES_BYTES};
pub use self::dispatcher::{Dispatcher, answered};
pub use self::engine::Snapshot;
pub use self::engine::warming::{Demand, PoolOrder};
pub use self::policy::PoolCounts;
pub use self::services::{Environment, LaunchCheck, Services};
