//! A process that takes its cores from an agent, and keeps its own threads on them.

use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use nix::unistd::Pid;

use super::protocol::{Grant, Reply, Request, Tenancy};
use super::socket::Client;
use crate::CoreSet;
use crate::cores::{CoreAllocator, CoreError, CoreId, CoreRequest};
use crate::hardware::thread;

const RENEWAL: Duration = Duration::from_millis(200);

/// With no agent to ask, it grants the cores that the process is allowed.
#[derive(Debug)]
pub struct Tenant(Arc<Mutex<CoreSet>>);

struct Link {
    /// In order of preference.
    sockets: Vec<PathBuf>,
    client: Option<(usize, Client)>,
    tenancy: Tenancy,
    /// The process's mask as this last left it. Any other is the operator's doing.
    mask: CoreSet,
    has_warned: bool,
}

impl Tenant {
    pub fn start(
        sockets: Vec<PathBuf>,
        name: String,
        at_most: Option<NonZeroUsize>,
    ) -> std::io::Result<Self> {
        let allowed = thread::affinity(Pid::this().as_raw())?;
        let tenancy = Tenancy { name, allowed, at_most };
        let mut link = Link { sockets, client: None, tenancy, mask: allowed, has_warned: false };
        let granted = Arc::new(Mutex::new(link.renew()));
        let shared = Arc::downgrade(&granted);
        std::thread::Builder::new()
            .name("agent-tenant".into())
            .spawn(move || link.follow(&shared))?;
        Ok(Self(granted))
    }
}

impl CoreAllocator for Tenant {
    fn grant(&self, request: CoreRequest) -> Result<Vec<CoreId>, CoreError> {
        Ok(request.take_from(*self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl Link {
    fn follow(&mut self, granted: &Weak<Mutex<CoreSet>>) {
        loop {
            std::thread::sleep(RENEWAL);
            let cores = self.renew();
            let Some(granted) = granted.upgrade() else { return };
            *granted.lock().unwrap_or_else(PoisonError::into_inner) = cores;
        }
    }

    fn renew(&mut self) -> CoreSet {
        let own = Pid::this().as_raw();
        let mask = thread::affinity(own).unwrap_or(self.mask);
        let is_confined = self.mask != self.tenancy.allowed;
        // While confined, a mask that only shrank has lost a core to hotplug.
        if mask != self.mask && !(is_confined && self.mask.covers(mask)) {
            self.tenancy.allowed = mask;
        }
        self.mask = mask;
        let allowed = self.tenancy.allowed;
        let grant = self.ask().filter(|grant| grant.cores.meets(allowed));
        let wanted = grant
            .filter(|grant| grant.has_neighbours)
            .map_or(allowed, |grant| grant.cores & allowed);
        if wanted != mask {
            thread::confine_own_process(wanted);
            self.mask = thread::affinity(own).unwrap_or(mask);
        }
        grant.map_or(self.mask, |grant| grant.cores & allowed)
    }

    fn ask(&mut self) -> Option<Grant> {
        let better = self.client.as_ref().map_or(self.sockets.len(), |(rank, _)| *rank);
        for (rank, socket) in self.sockets[..better].iter().enumerate() {
            match Client::connect(socket) {
                Ok(client) => {
                    self.client = Some((rank, client));
                    break;
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied && !self.has_warned => {
                    tracing::warn!(
                        "cannot ask the agent at {} for cores: {error}; set its `socket_group`",
                        socket.display()
                    );
                    self.has_warned = true;
                }
                Err(_) => {}
            }
        }
        match self.client.as_mut()?.1.ask(Request::Cores(self.tenancy.clone())) {
            Ok(Reply::Cores(grant)) => Some(grant),
            _ => {
                self.client = None;
                None
            }
        }
    }
}
