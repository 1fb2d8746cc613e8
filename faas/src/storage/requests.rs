//! Serves the requests that other threads send through the storage handle.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use super::cache::{Footprint, Found};
use super::combiner::Answer;
use super::handle::{Commit, Reservation, StorageRequest};
use super::resp::Request;
use super::service::Service;
use super::tenant::{Tenant, Waiter};
use crate::speculation::Turn;

/// A transaction that has priority keeps others from its keys for no longer than this.
const RESERVATION_TIME: Duration = Duration::from_secs(1);

impl Service {
    pub(super) async fn serve_requests(
        self: &Rc<Self>,
        mut requests: mpsc::UnboundedReceiver<StorageRequest>,
    ) {
        while let Some(errand) = requests.recv().await {
            let tenant = |namespace: Arc<str>| self.tenant_named(namespace.to_string());
            match errand {
                StorageRequest::Read { namespace, request, reader, answer } => {
                    self.read(&tenant(namespace), request, reader, answer)
                }
                StorageRequest::Commit { namespace, commit, answer } => {
                    drop(spawn_local(send(tenant(namespace), commit, answer)))
                }
                StorageRequest::Reserve { namespace, keys, granted } => {
                    drop(spawn_local(reserve(tenant(namespace), keys, granted)))
                }
                StorageRequest::Resize(unused) => {
                    self.cache.iter().for_each(|cache| cache.resize(&unused))
                }
            }
        }
    }

    fn read(
        &self,
        tenant: &Tenant,
        request: Request,
        reader: Option<Arc<Turn>>,
        answer: oneshot::Sender<Answer>,
    ) {
        let found = tenant
            .cache
            .as_ref()
            .map(|(cache, space)| cache.read(space, &request, true, reader.as_ref()));
        match found {
            Some(Found::Hit(reply, _)) => drop(answer.send(Answer::Reply(reply))),
            Some(Found::Coming(reply, _)) => {
                drop(spawn_local(async { reply.await.map(|it| answer.send(it)) }))
            }
            _ => tenant.send(request, 0, Waiter { answer, permit: None }),
        }
    }
}

async fn send(
    tenant: Rc<Tenant>,
    Commit { request, written }: Commit,
    answer: oneshot::Sender<Answer>,
) {
    match tenant.permit(Footprint::of_keys(&written), false).await {
        Ok(permit) => tenant.send(request, usize::MAX, tenant.waiter(answer, permit)),
        Err(fault) => drop(answer.send(Answer::Reply(fault.reply()))),
    }
}

async fn reserve(tenant: Rc<Tenant>, keys: Vec<Bytes>, granted: oneshot::Sender<Reservation>) {
    let (mut permit, (sender, mut commits)) =
        (tenant.permit(Footprint::of_keys(&keys), true).await.ok().flatten(), oneshot::channel());
    let _ = granted.send(Reservation(sender));
    let asked = match tokio::time::timeout(RESERVATION_TIME, &mut commits).await {
        Ok(asked) => asked,
        Err(_) => {
            permit = None;
            commits.await
        }
    };
    let Ok((commit, answer)) = asked else { return };
    // To wait for more keys while holding these could be to wait for ever.
    match permit.filter(|permit| permit.covers(&Footprint::of_keys(&commit.written))) {
        Some(permit) => {
            tenant.send(commit.request, usize::MAX, tenant.waiter(answer, Some(permit)))
        }
        None => send(tenant, commit, answer).await,
    }
}
