//! The things that users create and read: names, actions, namespaces and activation records.

pub mod action;
pub mod activation;
pub mod name;
pub mod namespace;
pub mod pairs;
