//! Cuts Redis's INFO down to what says nothing of other namespaces.

use bytes::Bytes;

use crate::resp;

/// The server's version, settings and state. Counts of keys, clients, commands and bytes are left
/// out, as they cover all namespaces together.
#[rustfmt::skip]
const SHOWN: [&str; 26] = [
    "redis_version", "valkey_version", "server_name", "redis_mode", "server_mode", "os",
    "arch_bits", "process_id", "run_id", "tcp_port", "server_time_usec", "uptime_in_seconds",
    "uptime_in_days", "maxclients", "maxmemory", "maxmemory_human", "maxmemory_policy", "loading",
    "async_loading", "loading_eta_seconds", "aof_enabled", "role", "connected_slaves",
    "master_link_status", "cluster_enabled", "module",
];

/// `reply` is in RESP2. The namespace's `database` is shown as database 0.
pub(super) fn confine(reply: Bytes, database: Option<u32>) -> Bytes {
    let Some(text) = resp::bulk_text(&reply) else { return reply };
    let own = database.map(|number| format!("db{number}"));
    let mut shown = String::new();
    for line in String::from_utf8_lossy(text).split_inclusive('\n') {
        match line.split_once(':') {
            Some((name, counts)) if Some(name) == own.as_deref() => shown.extend(["db0:", counts]),
            Some((name, _)) if !SHOWN.contains(&name) => {}
            _ => shown.push_str(line),
        }
    }
    resp::bulk(shown.as_bytes())
}
