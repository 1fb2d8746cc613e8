//! Parses JSON that has a `version`. The version is read first, since a newer format may have any
//! shape.

use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error(transparent)]
    Damaged(#[from] serde_json::Error),
    #[error("it has format {found}, and this Manx knows {known}")]
    Newer { found: u32, known: u32 },
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], known: u32) -> Result<T, Unreadable> {
    match serde_json::from_slice::<Header>(bytes)?.version {
        found if found > known => Err(Unreadable::Newer { found, known }),
        _ => Ok(serde_json::from_slice(bytes)?),
    }
}
