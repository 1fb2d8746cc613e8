//! Runs calls on handlers. [`policy`] decides; the engine observes and carries decisions out.

mod call;
pub mod callers;
mod dispatcher;
pub mod effect_filter;
mod engine;
mod handler;
mod job;
pub mod policy;
pub mod power;
mod ring;
mod services;
mod setup;
pub mod trial;
pub mod warming;

pub use self::call::{Call, Cancellation, Context, Lineage, MAX_VARIABLES_BYTES};
pub use self::dispatcher::Dispatcher;
pub use self::dispatcher::answered;
pub use self::engine::pools::Snapshot;
pub use self::engine::warming::{Demand, PoolOrder};
pub use self::services::{Environment, LaunchCheck, Services};
