//! `GET /metrics`, for the operator and for the host's own programs.

use std::sync::Arc;

use faas_http::head::Head;
use faas_http::response;
use faas_http::service::Peer;
use faas_invoke::metrics::Totals;
use http::{Method, StatusCode};

use super::error::{ApiError, ApiResult};
use super::{Api, auth};

pub(super) async fn get(api: &Api, head: &Head, peer: &Peer) -> ApiResult {
    if head.method != Method::GET {
        return Err(ApiError::wrong_method());
    }
    let caller = auth::authenticate(&api.invoker.parts.catalog, head);
    if let Err(refusal) = caller.and_then(|caller| auth::must_be_operator(&caller)) {
        match peer.loopback {
            Some(connection) if api.host_clients.is_sender(head, connection).await => {}
            _ => return Err(refusal),
        }
    }
    let invoker = Arc::clone(&api.invoker);
    invoker.parts.records.flush().await;
    let snapshot = invoker.parts.dispatcher.snapshot().await;
    let totals = Totals {
        in_flight: invoker.admission.in_flight(),
        memo_bytes: invoker.executor.functions.memo.bytes(),
        shared_imports: api.launcher.shared_imports(),
        sandbox: api.launcher.protection().parts().into(),
    };
    // Thousands of actions make megabytes of text.
    let machine = Arc::clone(&api.machine);
    let render =
        move || invoker.parts.metrics.render(&snapshot, &totals, machine.power().as_deref());
    let text = tokio::task::spawn_blocking(render).await.unwrap_or_default();
    Ok(response::typed(StatusCode::OK, prometheus::TEXT_FORMAT, text))
}
