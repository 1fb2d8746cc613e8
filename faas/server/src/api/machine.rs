//! Asks the node's agent and its hardware about the machine. Every method may block.

use std::path::PathBuf;
use std::sync::OnceLock;

use manx_host::doctor::Diagnosis;
use manx_protocol::client::Client;
use manx_protocol::messages::boost::{BoostStatus, Command};
use manx_protocol::messages::power::PowerStatus;
use manx_protocol::messages::{Reply, Request, Status};

#[derive(Debug)]
pub struct MachineInfo {
    /// The first that answers is the node's agent.
    agent_sockets: Vec<PathBuf>,
    sysroot: PathBuf,
    diagnosis: OnceLock<Diagnosis>,
}

impl MachineInfo {
    pub fn new(agent_sockets: Vec<PathBuf>, sysroot: PathBuf) -> Self {
        Self { agent_sockets, sysroot, diagnosis: OnceLock::new() }
    }

    fn ask(&self, request: &Request) -> Option<Reply> {
        self.agent_sockets.iter().find_map(|it| Client::connect(it).ok()?.ask(request.clone()).ok())
    }

    pub(super) fn agent_status(&self) -> Option<Box<Status>> {
        let Reply::Status(status) = self.ask(&Request::Status)? else { return None };
        Some(status)
    }

    pub(super) fn power(&self) -> Option<Box<PowerStatus>> {
        let Reply::Power(power) = self.ask(&Request::Power)? else { return None };
        Some(power)
    }

    /// `None` if there is no agent.
    pub(crate) fn boost(&self, command: Command) -> Option<std::io::Result<Box<BoostStatus>>> {
        Some(self.agent_sockets.iter().find_map(|it| Client::connect(it).ok())?.boost(command))
    }

    pub(super) fn diagnosis(&self) -> &Diagnosis {
        self.diagnosis.get_or_init(|| Diagnosis::of(&self.sysroot))
    }
}
