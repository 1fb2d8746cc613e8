//! Keeps the writes of nodes that have left from ever reaching Redis.
//!
//! The fence is a record in Redis of the current members. Every connection carries its node's
//! incarnation, in its own name or its user's. A new link first takes its name and then checks the
//! fence. The oldest member first updates the fence and then closes connections by name. However
//! the two interleave, each link of an old incarnation is either refused or closed.

use faas_config::redis_url::RedisUrl;

use super::isolation::registry_database;
use super::upstream::{Fault, Upstream};
use crate::peers::{Incarnation, View};
use crate::resp;

const SCRIPT: &[u8] = include_bytes!("fence.lua");

/// What follows `manx-` in the names of an incarnation's connections and users.
pub(super) fn label(cluster: &str, incarnation: Incarnation) -> String {
    format!("{cluster}-{incarnation}")
}

async fn run(
    upstream: &mut Upstream,
    url: &RedisUrl,
    cluster: &str,
    arguments: &[String],
) -> Result<bool, Fault> {
    let registry = registry_database(url.database).to_string();
    let start: [&[u8]; 5] = [b"EVAL", SCRIPT, b"0", registry.as_bytes(), cluster.as_bytes()];
    let words: Vec<_> = start.into_iter().chain(arguments.iter().map(String::as_bytes)).collect();
    Ok(resp::integer(&upstream.ask(&words).await?) == Some(1))
}

/// Names a new link after its incarnation, and fails if that incarnation has been fenced.
pub(super) async fn pass(
    link: &mut Upstream,
    url: &RedisUrl,
    cluster: &str,
    incarnation: Incarnation,
) -> Result<(), Fault> {
    let name = format!("manx-{}-link", label(cluster, incarnation));
    link.ask(&[b"CLIENT", b"SETNAME", name.as_bytes()]).await?;
    let has_passed = run(link, url, cluster, &[incarnation.to_string()]).await?;
    has_passed
        .then_some(())
        .ok_or_else(|| Fault::Namespace("this node has lost its lease, and is fenced".into()))
}

/// Records `view`'s members in Redis, and closes the connections of all earlier incarnations.
pub(crate) async fn raise(url: &RedisUrl, cluster: &str, view: &View) -> Result<(), Fault> {
    let members: Vec<_> = view.members.iter().map(|member| member.incarnation).collect();
    let is_fenced = |name: &str| {
        let rest = name.strip_prefix(&format!("manx-{cluster}-"));
        let incarnation = rest.and_then(|rest| rest.split('-').next()?.parse().ok());
        incarnation.is_some_and(|it: Incarnation| it <= view.epoch && !members.contains(&it))
    };
    let mut upstream = Upstream::log_in(url).await?;
    let list: String = members.iter().map(|member| format!("{member} ")).collect();
    run(&mut upstream, url, cluster, &[view.epoch.to_string(), format!(" {list}")]).await?;
    let clients = upstream.ask(&[b"CLIENT", b"LIST"]).await?;
    for line in String::from_utf8_lossy(resp::bulk_text(&clients).unwrap_or_default()).lines() {
        let field = |key| line.split(' ').find_map(|field| field.strip_prefix(key));
        if let Some(id) = field("id=").filter(|_| field("name=").is_some_and(is_fenced)) {
            upstream.ask(&[b"CLIENT", b"KILL", b"ID", id.as_bytes()]).await?;
        }
    }
    // Only a link makes users, and deleting one closes its connections.
    let users = resp::elements(&upstream.ask(&[b"ACL", b"USERS"]).await?);
    for name in users.iter().filter_map(|user| resp::bulk_text(user)) {
        if is_fenced(&String::from_utf8_lossy(name)) {
            upstream.ask(&[b"ACL", b"DELUSER", name]).await?;
        }
    }
    Ok(())
}
