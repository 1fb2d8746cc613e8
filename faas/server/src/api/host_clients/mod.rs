//! Tells the host's own programs, which may read `/metrics` without a key, from functions.
//!
//! Functions share the host's network and can send from any loopback address, so the kernel is
//! asked whose socket the client's is. A client that cannot be identified needs a key.

mod processes;
mod sockets;

use std::cell::LazyCell;
use std::ops::Range;
use std::sync::Arc;

use faas_http::head::Head;
use faas_http::service::Connection;
use faas_sandbox::Launcher;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::sockets::Socket;

type Lookup = (Connection, oneshot::Sender<bool>);

#[derive(Debug)]
pub(super) struct HostClients {
    /// The user ids that a server with root gives to functions.
    function_users: Range<u32>,
    /// The server's user id, if functions run under it too.
    shared_user: Option<u32>,
    /// `Some` while a search is under way. The next search answers all of these together, so a
    /// flood of requests occupies one thread, and delays a scraper by one search at most.
    waiting: Mutex<Option<Vec<Lookup>>>,
}

impl HostClients {
    pub(super) fn new(sandbox: &faas_config::Sandbox, launcher: &Launcher) -> Arc<Self> {
        let first = sandbox.first_user.get();
        let has_own_users = launcher.protection().parts().contains(&("users", true));
        Arc::new(Self {
            function_users: first..first.saturating_add(sandbox.users.get()),
            shared_user: (!has_own_users).then(|| nix::unistd::geteuid().as_raw()),
            waiting: Mutex::default(),
        })
    }

    /// Whether a request on loopback comes straight from a program that is no function.
    pub(super) async fn is_sender(self: &Arc<Self>, head: &Head, connection: Connection) -> bool {
        if is_proxied(head) {
            return false;
        }
        let (reply, answer) = oneshot::channel();
        self.enqueue((connection, reply));
        answer.await.unwrap_or(false)
    }

    fn enqueue(self: &Arc<Self>, lookup: Lookup) {
        let mut waiting = self.waiting.lock();
        if waiting.is_none() {
            let clients = Arc::clone(self);
            tokio::task::spawn_blocking(move || {
                while let Some(lookups) = clients.take_waiting() {
                    clients.answer(lookups);
                }
            });
        }
        waiting.get_or_insert_default().push(lookup);
    }

    fn take_waiting(&self) -> Option<Vec<Lookup>> {
        let mut waiting = self.waiting.lock();
        let lookups = waiting.take().filter(|lookups| !lookups.is_empty())?;
        *waiting = Some(Vec::new());
        Some(lookups)
    }

    fn answer(&self, lookups: Vec<Lookup>) {
        let found = sockets::of_clients(lookups.iter().map(|(connection, _)| *connection));
        let holders =
            LazyCell::new(|| self.shared_user.map(processes::holders).unwrap_or_default());
        let is_the_hosts = |socket: &Socket| {
            if Some(socket.user) == self.shared_user {
                holders.get(&socket.inode).is_some_and(|&pid| processes::is_no_function(pid))
            } else {
                !self.function_users.contains(&socket.user)
            }
        };
        for (connection, reply) in lookups {
            let sockets = &found[&connection];
            let _ = reply.send(!sockets.is_empty() && sockets.iter().all(is_the_hosts));
        }
    }
}

/// A reverse proxy is one of the host's programs, but it speaks for anyone. nginx adds no header by
/// default, but it forwards in HTTP/1.0, which no scraper speaks.
fn is_proxied(head: &Head) -> bool {
    let is_a_proxys = |name: &str| {
        ["forwarded", "via", "x-real-ip"].contains(&name) || name.starts_with("x-forwarded-")
    };
    // A proxy that is meant to forward only /api/ may pass /api/../metrics.
    head.path().contains("..")
        || head.is_http_1_0
        || head.fields().any(|(name, _)| is_a_proxys(name))
}
