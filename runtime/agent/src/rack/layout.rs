//! What a rack keeps in etcd. Each key expires with its writer's lease, so nothing is ever
//! migrated.

use std::collections::BTreeMap;

use manx_etcd::Entry;
use manx_policy::boost::shares::Forecast;
use manx_protocol::messages::boost::Deployments;
use manx_types::versioned::{self, Unreadable};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(super) const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct ServerEntry {
    pub version: u32,
    pub server: String,
    pub limit_watts: u32,
    pub servers: u32,
    pub forecast: Option<Forecast>,
    pub share_watts: u32,
    /// The revision of the offers that this server has applied.
    pub confirmed: i64,
    /// How many warnings and capping events the rack's manager has sent to this server.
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
pub(super) struct RackState {
    /// By lease.
    pub servers: BTreeMap<i64, ServerEntry>,
    pub offers: Option<Offers>,
    /// The offers' revision, and their writer's lease. Both are zero while there are no offers.
    pub revision: i64,
    pub coordinator: i64,
}

#[derive(Debug)]
pub(super) struct Keys(pub String);

impl Keys {
    pub fn of(rack: &str) -> Self {
        Self(format!("/manx-racks/{rack}/"))
    }

    /// Keyed by name, so that a server which rejoins is never listed twice.
    pub fn server_entry(&self, server: &str) -> String {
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

impl RackState {
    /// An unreadable entry is an error, since its server may be drawing any amount of power.
    pub fn read(keys: &Keys, entries: &[Entry]) -> Result<Self, String> {
        let mut state = Self::default();
        for entry in entries {
            if entry.key == keys.offers() {
                state.offers = Some(parse(entry)?);
                (state.revision, state.coordinator) = (entry.mod_revision, entry.lease);
            } else {
                state.servers.insert(entry.lease, parse(entry)?);
            }
        }
        Ok(state)
    }
}
