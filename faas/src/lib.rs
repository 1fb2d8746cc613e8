//! The function server.
//!
//! ```text
//!     workflow
//!        │
//! api → invoke → dispatch ⇄ handler processes (sandbox)
//!   ╰──── store ────╯
//! ```

pub mod allocator;
mod api;
pub mod backup;
pub mod check;
mod clock;
pub mod cluster;
mod codec;
pub mod config;
pub mod data_dir;
pub mod dispatch;
pub mod entity;
mod environment;
pub mod exposure;
mod framing;
mod history;
pub mod http;
mod invoke;
pub mod json;
mod metrics;
pub mod node;
pub mod power;
pub mod proxy;
mod readiness;
mod reload;
pub mod sandbox;
pub mod script;
mod signals;
pub mod speculation;
pub mod storage;
mod store;
pub mod trials;
pub mod warming;
pub mod workflow;
