//! The values that the server's crates share: entities, activations, annotations and JSON.

pub mod action;
pub mod activation;
pub mod allocator;
pub mod allotment;
pub mod annotation_keys;
pub mod annotations;
pub mod clock;
pub mod deployed;
pub mod header;
pub mod json;
pub mod name;
pub mod namespace;
pub mod package;
pub mod pairs;
pub mod resolver;
pub mod schedule;
pub mod source;
pub mod traffic;
pub mod trigger;
