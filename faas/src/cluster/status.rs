//! What `/manx/v1/cluster` says.

use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Cluster;
pub use super::message::Report;
use super::message::{Reply, Request};

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Deserialize, Serialize)]
pub struct NodeStatus {
    pub name: String,
    pub address: String,
    pub release: String,
    /// None if it does not answer.
    pub report: Option<Report>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Status {
    pub name: String,
    pub epoch: i64,
    /// The node that was asked.
    pub seen_from: String,
    pub nodes: Vec<NodeStatus>,
}

impl Cluster {
    pub(crate) async fn status(&self) -> Status {
        let view = self.membership.view();
        let mut nodes =
            join_all(view.members.iter().map(|member| async {
                let report =
                    match timeout(REPLY_TIMEOUT, self.mesh.ask_any(member, Request::Report(None)))
                        .await
                    {
                        Ok(Ok(Reply::Report(report, _))) => Some(report),
                        _ => None,
                    };
                let (address, release) = (member.info.address.clone(), member.info.release.clone());
                NodeStatus { name: member.name.clone(), address, release, report }
            }))
            .await;
        nodes.sort_by(|one, other| one.name.cmp(&other.name));
        Status {
            name: self.settings.name.clone(),
            epoch: view.epoch,
            seen_from: self.name.clone(),
            nodes,
        }
    }
}
