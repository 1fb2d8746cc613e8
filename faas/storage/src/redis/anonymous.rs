//! Connects to Redis with no password, as a function could, to see whether it is let in.

use std::path::{Path, PathBuf};

use faas_config::Sandbox;
use faas_config::redis_url::{Endpoint, RedisUrl};

use super::upstream::{Fault, Upstream};

/// Redis gives these errors only to a client that needs no password. One that may not run `INFO`
/// may still be allowed to read keys.
const AFTER_LOGIN: [&str; 3] = ["NOPERM", "BUSY", "DENIED"];
/// The folders that every function's sandbox shows, and that could hold a socket.
const SYSTEM_FOLDERS: [&str; 3] = ["/etc", "/opt", "/usr"];

/// Whether a function could use this Redis without a password. None if Redis cannot be asked.
pub async fn is_open(url: &RedisUrl, sandbox: &Sandbox) -> Option<bool> {
    let mut anonymous = Upstream::connect(&url.endpoint).await.ok()?;
    let about = match anonymous.ask(&[b"INFO", b"server"]).await {
        Err(fault) if fault.is_refusal("NOAUTH") => return Some(false),
        Err(fault) if AFTER_LOGIN.iter().any(|code| fault.is_refusal(code)) => return Some(true),
        // The operator may have taken the command away.
        Err(Fault::Refused { .. }) => {
            return match anonymous.ask(&[b"PING"]).await {
                Ok(_) => Some(true),
                Err(fault) if fault.is_refusal("NOAUTH") => Some(false),
                Err(_) => None,
            };
        }
        Err(_) => return None,
        Ok(about) => about,
    };
    // With no plain port, this field has the TLS one.
    let has_no_port = String::from_utf8_lossy(&about).lines().any(|line| line == "tcp_port:0");
    match &url.endpoint {
        Endpoint::Unix(socket) if has_no_port && !is_shown(socket, sandbox) => Some(false),
        _ => Some(true),
    }
}

/// Whether functions have a folder that holds the socket.
fn is_shown(socket: &Path, sandbox: &Sandbox) -> bool {
    let Some(socket) = socket.canonicalize().ok().filter(|_| sandbox.enabled) else { return true };
    let holds = |paths: &[PathBuf]| {
        paths.iter().flat_map(|path| path.canonicalize()).any(|path| socket.starts_with(path))
    };
    let is_always_shown = SYSTEM_FOLDERS.iter().any(|folder| socket.starts_with(folder));
    (is_always_shown || holds(&sandbox.readable) || holds(&sandbox.writable))
        && !holds(&sandbox.hidden)
}
