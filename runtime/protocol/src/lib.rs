//! What other programs need in order to configure the agent and to talk to it.

pub mod client;
pub mod config;
pub mod cores;
pub mod messages;
