//! The types, constants and functions of manxflow.h, as build.rs generates them.
#![allow(dead_code, non_camel_case_types, clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/manxflow.rs"));
