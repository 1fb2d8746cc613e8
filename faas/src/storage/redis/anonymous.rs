//! Asks Redis what a function could: with no password.

use std::path::{Path, PathBuf};

use super::upstream::{Fault, Upstream};
use crate::config::Sandbox;
use crate::config::redis_url::{Endpoint, RedisUrl};
use crate::exposure::Access;

/// Redis says these only to a client that needs no password. One that may not run `INFO` may still
/// be allowed to read keys.
const AFTER_LOGIN: [&str; 3] = ["NOPERM", "BUSY", "DENIED"];
/// Those that every cell has, and that could hold a socket.
const SYSTEM_FOLDERS: [&str; 3] = ["/etc", "/opt", "/usr"];

pub(crate) fn has_no_password(url: &RedisUrl) -> bool {
    url.password.is_none()
}

pub(crate) async fn probe(url: &RedisUrl, sandbox: &Sandbox) -> Access {
    let Ok(mut stranger) = Upstream::connect(&url.endpoint).await else { return Access::Unknown };
    let about = match stranger.ask(&[b"INFO", b"server"]).await {
        Err(fault) if fault.is_refusal("NOAUTH") => return Access::Guarded,
        Err(fault) if AFTER_LOGIN.iter().any(|code| fault.is_refusal(code)) => return Access::Open,
        // The operator may have taken the command away.
        Err(Fault::Refused { .. }) => {
            return match stranger.ask(&[b"PING"]).await {
                Ok(_) => Access::Open,
                Err(fault) if fault.is_refusal("NOAUTH") => Access::Guarded,
                Err(_) => Access::Unknown,
            };
        }
        Err(_) => return Access::Unknown,
        Ok(about) => about,
    };
    // With no plain port, this field has the TLS one.
    let has_no_port = String::from_utf8_lossy(&about).lines().any(|line| line == "tcp_port:0");
    match &url.endpoint {
        Endpoint::Unix(socket) if has_no_port && !is_shown(socket, sandbox) => Access::Guarded,
        _ => Access::Open,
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
