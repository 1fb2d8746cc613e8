//! The function server's API, its proxy for other platforms, and its start-up.

mod api;
pub mod check;
mod environment;
pub mod node;
pub mod proxy;
mod reload;
mod signals;
