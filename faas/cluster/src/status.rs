//! What `/manx/v1/cluster` says.

use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::membership::MemberInfo;
use super::mesh::Mesh;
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

impl Status {
    /// Asks every member for a report.
    pub async fn gather(cluster_name: &str, mesh: &Mesh) -> Self {
        let view = mesh.membership.view();
        let asking = view.members.iter().map(|member| async {
            let reply = timeout(REPLY_TIMEOUT, mesh.ask_any(member, Request::Report(None))).await;
            let report =
                if let Ok(Ok(Reply::Report(report, _))) = reply { Some(report) } else { None };
            let MemberInfo { address, release, .. } = member.info.clone();
            NodeStatus { name: member.name.clone(), address, release, report }
        });
        let mut nodes = join_all(asking).await;
        nodes.sort_by(|one, other| one.name.cmp(&other.name));
        Self { name: cluster_name.into(), epoch: view.epoch, seen_from: mesh.name.clone(), nodes }
    }
}
