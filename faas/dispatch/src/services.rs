//! What the engine takes from the rest of the server.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use faas_sandbox::Launcher;
use faas_store::CodeStore;
use faas_types::deployed::Deployed;
use manx_protocol::cores::CoreAllocator;

use super::call::Call;
use super::effect_filter::FilterContext;

/// The variables of the processes that will run a call, and later calls of its action.
pub type Environment = Box<dyn Fn(&Call) -> BTreeMap<String, String> + Send + Sync>;

/// Is told how many bytes of their memory limits each namespace's loaded functions leave unused.
pub type UnusedMemorySink = Box<dyn Fn(std::collections::HashMap<String, usize>) + Send + Sync>;

/// Asked before each handler starts. An error is the reason that it must not.
pub type LaunchCheck = Box<dyn Fn(&Deployed) -> Result<(), String> + Send + Sync>;

pub struct Services {
    pub launcher: Arc<Launcher>,
    pub code: Arc<dyn CodeStore>,
    pub allocator: Arc<dyn CoreAllocator>,
    /// Where functions reach the API.
    pub api_address: Option<SocketAddr>,
    pub environment: Environment,
    pub filters: Option<Arc<FilterContext>>,
    pub unused_memory: Option<UnusedMemorySink>,
    pub launch_check: LaunchCheck,
}
