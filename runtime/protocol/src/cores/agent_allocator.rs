//! Takes cores from an agent, and keeps this process's threads on them. A background thread renews
//! the grant, so no caller waits for the socket.

use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use manx_host::cpuset::{Cpusets, within};
use manx_host::scheduling::{self, CoreError};
use manx_host::thread;
use manx_host::tile_device::TileDevice;
use manx_policy::pacing::frequencies::{FrequencySetting, FrequencyTable};
use manx_types::{CoreId, CoreSet};
use nix::unistd::Pid;

use super::frequency_sender::FrequencySender;
use super::{CoreAllocator, CoreRequest, PowerInfo, TileInfo};
use crate::client::Client;
use crate::messages::cache::FunctionReport;
use crate::messages::{Grant, Registration, Reply, Request};

const RENEWAL: Duration = Duration::from_millis(200);

/// While no agent answers, it grants the cores in the process's affinity mask.
#[derive(Debug)]
pub struct AgentAllocator(Arc<Mutex<Shared>>);

#[derive(Debug, Default)]
struct Shared {
    cores: CoreSet,
    /// The functions to report next. `None` while the agent does not want reports.
    functions: Option<Vec<FunctionReport>>,
    tiles: TileInfo,
    power_info: PowerInfo,
    sender: Option<FrequencySender>,
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Link {
    /// In order of preference.
    sockets: Vec<PathBuf>,
    client: Option<(usize, Client)>,
    registration: Registration,
    /// The affinity that this code last set. Any other mask was set by the operator.
    mask: CoreSet,
    /// While the process is confined to its grant, the mask that gives it back its own cores.
    unconfined: Option<CoreSet>,
    has_warned: bool,
    grant: Option<Grant>,
    module: Option<Arc<TileDevice>>,
}

impl AgentAllocator {
    pub fn start(
        sockets: Vec<PathBuf>,
        name: String,
        at_most: Option<NonZeroUsize>,
    ) -> std::io::Result<Self> {
        let allowed = thread::affinity(Pid::this().as_raw())?;
        let registration = Registration { name, allowed, at_most };
        let mut link = Link {
            sockets,
            client: None,
            registration,
            mask: allowed,
            unconfined: None,
            has_warned: false,
            grant: None,
            module: None,
        };
        let granted = Arc::new(Mutex::new(Shared { cores: link.renew(), ..Shared::default() }));
        link.renew_power_info(&granted);
        let shared = Arc::downgrade(&granted);
        std::thread::Builder::new()
            .name("agent-tenant".into())
            .spawn(move || link.follow(&shared))?;
        Ok(Self(granted))
    }
}

impl CoreAllocator for AgentAllocator {
    fn grant(&self, request: CoreRequest) -> Result<Vec<CoreId>, CoreError> {
        Ok(request.take_from(lock(&self.0).cores))
    }

    fn tile(&self, functions: &dyn Fn() -> Vec<FunctionReport>) -> TileInfo {
        let mut shared = lock(&self.0);
        shared.functions.iter_mut().for_each(|known| *known = functions());
        shared.tiles.clone()
    }

    fn power_info(&self) -> PowerInfo {
        lock(&self.0).power_info.clone()
    }

    fn pace(&self, settings: Vec<FrequencySetting>) {
        if let Some(sender) = &lock(&self.0).sender {
            sender.set(settings);
        }
    }
}

impl Link {
    fn follow(&mut self, granted: &Weak<Mutex<Shared>>) {
        loop {
            std::thread::sleep(RENEWAL);
            let cores = self.renew();
            let Some(granted) = granted.upgrade() else { return };
            let functions = {
                let mut shared = lock(&granted);
                shared.cores = cores;
                shared.functions = self
                    .grant
                    .is_some_and(|it| it.wants_functions)
                    .then(|| shared.functions.take().unwrap_or_default());
                shared.functions.clone()
            };
            let tiles = functions.and_then(|functions| self.report(functions));
            self.module.take_if(|_| tiles.as_ref().is_none_or(|tiles| !tiles.tiling.has_module));
            lock(&granted).tiles = tiles.unwrap_or_default();
            self.renew_power_info(&granted);
        }
    }

    fn ask_for_frequencies(&mut self) -> Option<(FrequencyTable, PathBuf)> {
        let (rank, client) =
            self.client.as_mut().filter(|_| self.grant.is_some_and(|it| it.has_frequencies))?;
        let Ok(Reply::Frequencies(frequencies)) = client.ask(Request::Frequencies) else {
            return None;
        };
        Some((frequencies.filter(|it| !it.levels.is_empty())?, self.sockets[*rank].clone()))
    }

    fn renew_power_info(&mut self, granted: &Mutex<Shared>) {
        let (frequencies, socket) = self.ask_for_frequencies().unzip();
        let mut shared = lock(granted);
        shared.power_info.busy_watts = self.grant.and_then(|grant| grant.busy_watts);
        shared.power_info.has_boost = self.grant.is_some_and(|grant| grant.has_boost);
        shared.power_info.is_boosted = self.grant.is_some_and(|grant| grant.is_boosted);
        if shared.power_info.frequencies.as_deref() != frequencies.as_ref() {
            shared.sender = socket.and_then(|socket| FrequencySender::start(socket).ok());
            shared.power_info.frequencies =
                frequencies.filter(|_| shared.sender.is_some()).map(Arc::new);
        }
    }

    fn report(&mut self, functions: Vec<FunctionReport>) -> Option<TileInfo> {
        let client = &mut self.client.as_mut()?.1;
        let Ok(Reply::Tiling(tiling)) = client.ask(Request::Functions { functions }) else {
            return None;
        };
        if tiling.has_module && self.module.is_none() {
            let device = client.ask_for_file(Request::Tables).and_then(TileDevice::map);
            self.module = device.ok().map(Arc::new);
        }
        Some(TileInfo {
            tiling,
            module: self.module.as_ref().map(Arc::downgrade).unwrap_or_default(),
        })
    }

    fn renew(&mut self) -> CoreSet {
        let own = Pid::this().as_raw();
        let mask = thread::affinity(own).unwrap_or(self.mask);
        if mask != self.mask {
            self.follow_operator(mask);
        }
        let allowed = self.registration.allowed;
        let grant = self.ask().filter(|grant| grant.cores.intersects(allowed));
        self.grant = grant;
        let granted = grant.filter(|grant| grant.has_neighbours).map(|it| it.cores & allowed);
        match granted.filter(|&cores| cores != allowed) {
            Some(cores) if cores != mask => {
                self.unconfined.get_or_insert_with(|| {
                    let cpusets = Cpusets::of_this_machine();
                    cpusets.request_behind(own, mask, cpusets.cores_for(own))
                });
                scheduling::confine_own_family(cores);
                self.mask = thread::affinity(own).unwrap_or(mask);
            }
            Some(_) => {}
            None => {
                if let Some(request) = self.unconfined.take() {
                    scheduling::confine_own_family(request);
                    self.mask = thread::affinity(own).unwrap_or(mask);
                    self.registration.allowed = self.mask;
                }
            }
        }
        grant.map_or(self.mask, |grant| grant.cores & allowed)
    }

    /// Takes note of a mask that this code did not set.
    fn follow_operator(&mut self, mask: CoreSet) {
        let cpuset = Cpusets::of_this_machine().cores_for(Pid::this().as_raw());
        let before = std::mem::replace(&mut self.mask, mask);
        // A mask that only a cpuset or an offline core has changed is still the grant's.
        self.unconfined.take_if(|_| mask != within(before, cpuset));
        self.registration.allowed = self.unconfined.map_or(mask, |request| within(request, cpuset));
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
        match self.client.as_mut()?.1.ask(Request::Cores(self.registration.clone())) {
            Ok(Reply::Cores(grant)) => Some(grant),
            _ => {
                self.client = None;
                None
            }
        }
    }
}
