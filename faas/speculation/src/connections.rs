//! Tells storage which handler a connection comes from.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::current_stage::CurrentStage;

/// Storage claims a connection at its next request. One that is left this long has been closed.
const UNCLAIMED_TIME: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Registration {
    stage: Arc<CurrentStage>,
    /// Keeps the kernel from giving the address to another connection.
    _socket: OwnedFd,
    made: Instant,
}

/// Connections to storage that an effect filter has seen, until storage claims them.
#[derive(Debug)]
pub struct StorageConnections {
    /// Where the storage service listens.
    pub storage_address: SocketAddr,
    /// By the address of the handler's end.
    unclaimed: Mutex<HashMap<SocketAddr, Registration>>,
    /// Spares each of storage's requests the lock.
    has_unclaimed: AtomicBool,
}

impl StorageConnections {
    pub fn new(storage_address: SocketAddr) -> Self {
        Self { storage_address, unclaimed: Mutex::default(), has_unclaimed: false.into() }
    }

    /// Must be called before the handler can send on the connection.
    pub fn register(&self, from: SocketAddr, socket: OwnedFd, stage: Arc<CurrentStage>) {
        let mut unclaimed = self.unclaimed.lock();
        unclaimed.retain(|_, it| it.made.elapsed() < UNCLAIMED_TIME);
        unclaimed.insert(from, Registration { stage, _socket: socket, made: Instant::now() });
        self.has_unclaimed.store(true, Ordering::SeqCst);
    }

    pub fn claim(&self, from: SocketAddr) -> Option<Arc<CurrentStage>> {
        if !self.has_unclaimed.load(Ordering::SeqCst) {
            return None;
        }
        let mut unclaimed = self.unclaimed.lock();
        let claimed = unclaimed.remove(&from);
        self.has_unclaimed.store(!unclaimed.is_empty(), Ordering::SeqCst);
        claimed.map(|it| it.stage)
    }
}
