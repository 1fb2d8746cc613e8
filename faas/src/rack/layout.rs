//! What a rack keeps in etcd. Every key ends with its writer's lease, so nothing is ever migrated.

use std::collections::BTreeMap;

use manx_policy::boost::shares::Forecast;
use manx_protocol::messages::boost::Deployments;
use manx_types::versioned::{self, Unreadable};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cluster::etcd::Entry;

pub(super) const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Card {
    pub version: u32,
    pub server: String,
    pub limit_watts: u32,
    pub servers: u32,
    pub forecast: Option<Forecast>,
    pub share_watts: u32,
    /// The revision of the offers that are in force on it.
    pub confirmed: i64,
    /// How many of each it has been told of.
    pub warnings: u64,
    pub cappings: u64,
    pub deployments: Deployments,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Offers {
    pub version: u32,
    pub coordinator: String,
    /// By lease.
    pub watts: BTreeMap<i64, u32>,
}

/// The rack as of one revision.
#[derive(Debug, Default)]
pub(super) struct Board {
    /// By lease.
    pub cards: BTreeMap<i64, Card>,
    pub offers: Option<Offers>,
    /// Of the offers. Both are zero while there are none.
    pub revision: i64,
    pub coordinator: i64,
}

#[derive(Debug)]
pub(super) struct Keys(pub String);

impl Keys {
    pub fn of(rack: &str) -> Self {
        Self(format!("/manx-racks/{rack}/"))
    }

    /// By name, so that a server which comes back is never there twice.
    pub fn card(&self, server: &str) -> String {
        format!("{}servers/{server}", self.0)
    }

    pub fn offers(&self) -> String {
        format!("{}coordinator", self.0)
    }
}

fn parse<T: DeserializeOwned>(entry: &Entry) -> Result<T, String> {
    let key = String::from_utf8_lossy(&entry.key);
    versioned::parse(&entry.value, VERSION).map_err(|error| match error {
        Unreadable::Damaged(_) => format!("etcd's {key} is not what Manx wrote: {error}"),
        Unreadable::Newer { found, .. } => {
            format!("etcd's {key} has format {found}, and this Manx knows {VERSION}")
        }
    })
}

impl Board {
    /// A server that cannot be understood may be using anything, so that is an error.
    pub fn read(keys: &Keys, entries: &[Entry]) -> Result<Self, String> {
        let mut board = Self::default();
        for entry in entries {
            if entry.key == keys.offers() {
                board.offers = Some(parse(entry)?);
                (board.revision, board.coordinator) = (entry.mod_revision, entry.lease);
            } else {
                board.cards.insert(entry.lease, parse(entry)?);
            }
        }
        Ok(board)
    }
}
