//! Serves the requests that other threads send through the storage handle.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_speculation::Turn;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use super::cache::{Found, WriteSet};
use super::combiner::Answer;
use super::handle::{Commit, Reservation, StorageRequest};
use super::resp::Request;
use super::service::Service;
use super::tenant::{Tenant, Waiter};

/// A transaction that has priority keeps others from its keys for no longer than this.
const RESERVATION_TIME: Duration = Duration::from_secs(1);

pub(crate) async fn serve(
    service: &Service,
    mut requests: mpsc::UnboundedReceiver<StorageRequest>,
) {
    let tenant = |namespace: Arc<str>| service.tenant(namespace.to_string());
    while let Some(request) = requests.recv().await {
        match request {
            StorageRequest::Read { namespace, request, reader, answer } => {
                read(&tenant(namespace), request, reader.as_ref(), answer);
            }
            StorageRequest::Commit { namespace, commit, answer } => {
                spawn_local(send(tenant(namespace), commit, answer));
            }
            StorageRequest::Reserve { namespace, keys, granted } => {
                spawn_local(reserve(tenant(namespace), keys, granted));
            }
            StorageRequest::Resize(unused) => {
                service.cache.iter().for_each(|cache| cache.resize(&unused));
            }
        }
    }
}

fn read(
    tenant: &Tenant,
    request: Request,
    reader: Option<&Arc<Turn>>,
    answer: oneshot::Sender<Answer>,
) {
    match tenant.cache.as_ref().map(|(cache, space)| cache.read(space, &request, true, reader)) {
        Some(Found::Hit(reply, _)) => drop(answer.send(Answer::Reply(reply))),
        Some(Found::Coming(reply, _)) => {
            spawn_local(async { reply.await.map(|it| answer.send(it)) });
        }
        _ => tenant.send(request, 0, Waiter { answer, permit: None }),
    }
}

async fn send(
    tenant: Rc<Tenant>,
    Commit { request, written }: Commit,
    answer: oneshot::Sender<Answer>,
) {
    match tenant.permit(WriteSet::of_keys(&written), false).await {
        Ok(permit) => tenant.send(request, usize::MAX, tenant.waiter(answer, permit)),
        Err(fault) => drop(answer.send(Answer::Reply(fault.reply()))),
    }
}

async fn reserve(tenant: Rc<Tenant>, keys: Vec<Bytes>, granted: oneshot::Sender<Reservation>) {
    let mut permit = tenant.permit(WriteSet::of_keys(&keys), true).await.ok().flatten();
    let (sender, mut commits) = oneshot::channel();
    let _ = granted.send(Reservation(sender));
    let asked = match tokio::time::timeout(RESERVATION_TIME, &mut commits).await {
        Ok(asked) => asked,
        Err(_) => {
            permit = None;
            commits.await
        }
    };
    let Ok((commit, answer)) = asked else { return };
    // Waiting for more keys while holding these could deadlock, so then it gives these up first.
    match permit.filter(|permit| permit.covers(&WriteSet::of_keys(&commit.written))) {
        Some(permit) => {
            tenant.send(commit.request, usize::MAX, tenant.waiter(answer, Some(permit)))
        }
        None => send(tenant, commit, answer).await,
    }
}
