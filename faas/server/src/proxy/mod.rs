//! One function in a container: behind OpenWhisk's action-container protocol, or as a Knative
//! service. It has the node's dispatcher, and no keys, records or catalog.

mod context;
mod events;
mod function;
mod knative;
mod openwhisk;
mod tenancy;

use std::sync::Arc;
use std::time::Duration;

use faas_config::Config;
use faas_config::data_dir::DataDir;
use faas_http::server::{Server, bind};
use faas_http::service::HttpService;
use faas_io::shards::Shards;
use faas_sandbox::Launcher;
use faas_storage::Storage;
use faas_types::pairs::Pairs;
use manx_protocol::cores::{CoreAllocator, CoreRequest};

pub use self::function::Definition;
use self::function::Runner;
use self::tenancy::Tenancy;
use crate::node::{self, NodeError};
use crate::signals::StopSignals;

/// What the proxy serves.
#[derive(Debug)]
pub enum Role {
    /// Whatever `/init` brings. `kind` overrides the guess from its code.
    OpenWhisk {
        kind: Option<String>,
        annotations: Pairs,
    },
    Knative(Definition),
}

/// Serves until SIGTERM or SIGINT. The data folder holds only scratch files. `first_namespace`
/// is the one whose functions get the database in Redis's URL.
pub fn serve(
    mut config: Config,
    role: Role,
    first_namespace: Option<String>,
    allocator: Arc<dyn CoreAllocator>,
) -> Result<(), NodeError> {
    let data_dir = DataDir::open(&config.server.data_dir)?;
    let (shards, runtime) = node::prepare(&mut config, &*allocator)?;
    runtime.block_on(async {
        let mut signals = StopSignals::listen()?;
        let cores =
            allocator.grant(CoreRequest { at_most: config.dispatch.cores.map(usize::from) })?;
        let launcher = Arc::new(Launcher::start(&config, &data_dir.scratch(), cores).await?);
        // A private Redis would end with the container.
        let storage = config.storage.redis.as_ref().map(|_| Storage::start(&config, &data_dir));
        let tenancy = storage.transpose()?.map(|it| Tenancy::new(it, first_namespace, &config));
        let runner = Runner::new(&config, Arc::clone(&launcher), allocator, tenancy, &shards);
        let served = match role {
            Role::OpenWhisk { kind, annotations } => {
                listen(
                    &config,
                    openwhisk::Container::new(runner, kind, annotations),
                    &shards,
                    &mut signals,
                )
                .await
            }
            Role::Knative(definition) => match knative::Service::load(runner, definition).await {
                Ok(service) => listen(&config, service, &shards, &mut signals).await,
                Err(problem) => Err(NodeError::Function(problem)),
            },
        };
        launcher.stop().await;
        served
    })
}

async fn listen(
    config: &Config,
    service: impl HttpService,
    shards: &Shards,
    signals: &mut StopSignals,
) -> Result<(), NodeError> {
    let listener = bind(config.server.listen)?;
    tracing::info!("serving at http://{}", listener.local_addr()?);
    let mut server = Server::new(service.into(), &config.server, shards);
    server.listen(listener, None);
    signals.next().await;
    server.close();
    tokio::select! {
        () = server.closed(Duration::from_secs(config.server.drain_seconds.into())) => {}
        () = signals.next() => {}
    }
    Ok(())
}
