//! The memory allocators that a program or an action can be given.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Allocator {
    #[default]
    Glibc,
    Tcmalloc,
    Jemalloc,
    Mimalloc,
}

impl Allocator {
    pub const ALL: [Self; 4] = [Self::Glibc, Self::Tcmalloc, Self::Jemalloc, Self::Mimalloc];
}

impl fmt::Display for Allocator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(["glibc", "tcmalloc", "jemalloc", "mimalloc"][*self as usize])
    }
}
