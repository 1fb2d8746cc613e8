//! Sends a speculative stage's commands to its buffer, until the stage's turn has come.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use faas_speculation::{CurrentStage, Fate, Turn};

use super::commands::{Command, Route};
use super::downstream::{Downstream, Input};
use super::login::Login;
use super::upstreams::Upstreams;
use crate::buffer::{Buffer, Served};

/// A connection's tie to the stages that its handler runs.
pub(super) struct StageState {
    peer: Option<SocketAddr>,
    /// Set once an effect filter has registered the connection as its handler's.
    pub(super) current: Option<Arc<CurrentStage>>,
    /// The buffer's work on the command that is waiting.
    serving: Option<Pin<Box<dyn Future<Output = Served>>>>,
}

impl StageState {
    pub(super) fn new(peer: Option<SocketAddr>) -> Self {
        Self { peer, current: None, serving: None }
    }

    pub(super) fn cancel(&mut self) {
        self.serving = None;
    }

    fn turn(&self) -> Option<Arc<Turn>> {
        self.current.as_ref()?.turn()
    }

    /// Has the buffer serve the command, if the connection's stage is speculative.
    pub(super) fn poll(
        &mut self,
        command: &Command,
        login: &Login,
        upstreams: &Upstreams,
        downstream: &Downstream,
        context: &mut Context<'_>,
    ) -> Poll<Served> {
        if let Some(current) = self.peer.and_then(|peer| login.service.connections.claim(peer)) {
            self.current = Some(current);
        }
        let serving = match &mut self.serving {
            Some(serving) => serving,
            None => {
                let turn = self.turn().filter(|turn| !turn.is_due() && !command.touches_no_data());
                let Some((turn, namespace)) = turn.zip(login.namespace()) else {
                    return Poll::Ready(Served::Direct);
                };
                if !upstreams.is_settled() {
                    return Poll::Pending;
                }
                let may_buffer = Buffer::of(&turn).is_for(namespace)
                    && !command.is_muted
                    && !upstreams.has_state();
                let request = command.request.clone();
                let serving = Buffer::serve(turn, request, downstream.protocol, may_buffer);
                self.serving.insert(Box::pin(serving))
            }
        };
        let served = match serving.as_mut().poll(context) {
            Poll::Ready(served) => served,
            // A function that has given up waiting and hung up might send the command again.
            Poll::Pending if downstream.input != Input::Open && self.squash() => Served::Never,
            Poll::Pending => return Poll::Pending,
        };
        self.serving = None;
        Poll::Ready(served)
    }

    /// False if the stage's turn has begun, in which case what it has sent must still run.
    fn squash(&self) -> bool {
        self.turn().is_some_and(|turn| {
            turn.squash(Fate::Failed);
            turn.is_squashed()
        })
    }

    /// The keys to give [`Self::note_writes`] once the command is on the link.
    pub(super) fn written_keys(&self, command: &Command) -> Vec<Bytes> {
        let count = match command.route {
            _ if self.current.is_none() => return Vec::new(),
            Route::Set => 1,
            Route::Shared { keys, .. } => keys,
            _ => 0,
        };
        command.request.iter().skip(1).take(count).cloned().collect()
    }

    /// Lets the buffer squash later stages that have read these keys too early.
    pub(super) fn note_writes(&self, keys: &[Bytes]) {
        if let Some(turn) = self.turn() {
            Buffer::note_writes(&turn, keys);
        }
    }
}
