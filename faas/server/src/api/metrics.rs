//! `GET /metrics`, for the operator and for the host's own programs.

use std::sync::Arc;

use faas_http::response::{self, Response};
use faas_http::server::Peer;
use faas_invoke::Invoker;
use faas_invoke::metrics::Totals;
use faas_sandbox::Launcher;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};

use super::auth;
use super::error::ApiError;
use super::host_clients::HostClients;
use super::machine::MachineInfo;

pub(super) struct MetricsEndpoint {
    pub(super) invoker: Arc<Invoker>,
    pub(super) launcher: Arc<Launcher>,
    pub(super) machine: Arc<MachineInfo>,
    pub(super) host_clients: Arc<HostClients>,
}

impl MetricsEndpoint {
    pub(super) async fn get(&self, head: &Parts, peer: &Peer) -> Result<Response, ApiError> {
        if head.method != Method::GET {
            return Err(ApiError::wrong_method());
        }
        let caller = auth::authenticate(&self.invoker.parts.catalog, &head.headers);
        if let Err(refusal) = caller.and_then(|caller| auth::must_be_operator(&caller)) {
            match peer.loopback {
                Some(connection) if self.host_clients.is_sender(head, connection).await => {}
                _ => return Err(refusal),
            }
        }
        Ok(self.render().await)
    }

    async fn render(&self) -> Response {
        let invoker = Arc::clone(&self.invoker);
        invoker.parts.records.flush().await;
        let snapshot = invoker.parts.dispatcher.snapshot().await;
        let totals = Totals {
            in_flight: invoker.admission.in_flight(),
            memo_bytes: invoker.executor.functions.memo.bytes(),
            shared_imports: self.launcher.shared_imports(),
            sandbox: self.launcher.protection().parts().into(),
        };
        // Thousands of actions make megabytes of text.
        let machine = Arc::clone(&self.machine);
        let render =
            move || invoker.parts.metrics.render(&snapshot, &totals, machine.power().as_deref());
        let text = tokio::task::spawn_blocking(render).await.unwrap_or_default();
        response::typed(StatusCode::OK, HeaderValue::from_static(prometheus::TEXT_FORMAT), text)
    }
}
