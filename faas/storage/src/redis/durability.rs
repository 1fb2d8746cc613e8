//! What a Redis does to keep what it has acknowledged, for `manx doctor`.

use std::time::Duration;

use faas_config::redis_url::RedisUrl;
use serde::Serialize;

use super::upstream::{Fault, Upstream, within};
use crate::resp;

const TIMEOUT: Duration = Duration::from_secs(3);
const FIX: &str = "set appendonly yes and appendfsync always in Redis's configuration";

#[derive(Debug, Serialize)]
pub struct Durability {
    /// `always`, `everysec` or `no` for an append-only file; else `snapshots`, `none` or `unknown`.
    pub persistence: String,
    pub reason: String,
    pub fix: String,
}

async fn settings(url: &RedisUrl) -> Result<Vec<String>, Fault> {
    let (mut upstream, mut values) = (Upstream::log_in(url).await?, Vec::new());
    for name in ["appendonly", "appendfsync", "save"] {
        let reply = resp::elements(&upstream.ask(&[b"CONFIG", b"GET", name.as_bytes()]).await?);
        let value = reply.get(1).and_then(|value| resp::bulk_text(value)).unwrap_or_default();
        values.push(String::from_utf8_lossy(value).into_owned());
    }
    Ok(values)
}

impl Durability {
    pub fn of(url: &RedisUrl) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let found =
            runtime.map_err(Fault::from).and_then(|it| it.block_on(within(TIMEOUT, settings(url))));
        let values = match found {
            Ok(values) => values,
            Err(fault) => {
                let reason = format!("cannot ask the Redis at {url}: {fault}");
                return Self { persistence: "unknown".into(), reason, fix: String::new() };
            }
        };
        let (persistence, loss) = match (&*values[0], &*values[1], &*values[2]) {
            ("yes", "always", _) => ("always", "no acknowledged write"),
            ("yes", "everysec", _) => ("everysec", "up to two seconds of writes"),
            ("yes", ..) => ("no", "the writes that the kernel had not yet flushed"),
            (_, _, "") => ("none", "everything"),
            _ => ("snapshots", "every write since the last snapshot"),
        };
        let fix = if persistence == "always" { "" } else { FIX };
        Self {
            persistence: persistence.into(),
            reason: format!("a crash of Redis's machine loses {loss}"),
            fix: fix.into(),
        }
    }
}
