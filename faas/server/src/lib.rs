//! The function server's API, its proxy for other platforms, and its start-up.
//!
//! [`node::serve`] runs a server and [`proxy::serve`] a proxy. [`check`] starts neither.

mod api;
pub mod check;
mod environment;
pub mod node;
pub mod proxy;
mod reload;
mod signals;
