//! The function server.
//!
//! ```text
//! api → invoke → dispatch ⇄ handler processes (sandbox)
//!   ╰──── store ────╯
//! ```

mod api;
mod clock;
pub mod config;
pub mod data_dir;
pub mod dispatch;
pub mod entity;
mod invoke;
pub mod json;
mod metrics;
pub mod node;
mod readiness;
mod sandbox;
pub mod storage;
mod store;
