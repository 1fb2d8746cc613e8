//! A connection from a guarded handler, whose commands go to the data buffer until its turn.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;

use super::routing::Next;
use super::{Client, Input};
use crate::speculation::Fate;
use crate::storage::buffer::{Buffer, Served};
use crate::storage::commands::{Local, Name, Route};

pub(super) type Serving = Pin<Box<dyn Future<Output = Served>>>;

/// It concerns only its own connection.
pub(super) fn is_harmless(next: &Next) -> bool {
    match &next.route {
        Route::Local(local) => !matches!(
            local,
            Local::Wait | Local::Info | Local::Subscription { .. } | Local::ListChannels
        ),
        Route::Shared { .. } => {
            matches!(Name::of(next.request.first()).as_str(), "ping" | "echo" | "client")
        }
        _ => false,
    }
}

/// The words that may be keys that it writes.
fn written(next: &Next) -> &[Bytes] {
    let keys = match next.route {
        Route::Set => 1,
        Route::Shared { keys, .. } => keys,
        _ => 0,
    };
    &next.request[1..][..keys.min(next.request.len() - 1)]
}

impl Client {
    /// Ready with true once the buffer has answered it, and with false if it is to go to Redis.
    pub(super) fn poll_buffer(&mut self, next: &Next, context: &mut Context<'_>) -> Poll<bool> {
        if let Some(stage) = self.peer.and_then(|peer| self.service.connections.claim(peer)) {
            self.stage = Some(stage);
        }
        if self.serving.is_none() {
            let turn = self.stage.as_ref().and_then(|stage| stage.turn());
            let Some(turn) =
                turn.filter(|turn| !turn.is_due() && self.tenant.is_some() && !is_harmless(next))
            else {
                return Poll::Ready(false);
            };
            if !self.is_settled() {
                return Poll::Pending;
            }
            let is_own =
                self.tenant.as_ref().is_some_and(|it| Buffer::of(&turn).is_for(&it.namespace));
            let may_buffer = is_own
                && !next.is_muted
                && !self.conversation().is_some_and(|talk| talk.has_state());
            self.serving = Some(Box::pin(Buffer::serve(
                turn,
                next.request.clone(),
                self.protocol,
                may_buffer,
            )));
        }
        match self.serving.as_mut().map(|serving| serving.as_mut().poll(context)) {
            Some(Poll::Pending) if self.input == Input::Open || !self.squash() => {
                return Poll::Pending;
            }
            Some(Poll::Ready(Served::Reply(reply))) => self.outbox.push(&reply),
            Some(Poll::Ready(Served::Direct)) | None => {
                self.serving = None;
                return Poll::Ready(false);
            }
            // A function that has given up waiting might send the command again.
            Some(Poll::Pending | Poll::Ready(Served::Never)) => self.refuse_input(),
        }
        self.serving = None;
        Poll::Ready(true)
    }

    /// False if its turn has begun, in which case what it has sent must still run.
    fn squash(&self) -> bool {
        let turn = self.stage.as_ref().and_then(|stage| stage.turn());
        turn.is_some_and(|turn| {
            turn.squash(Fate::Failed);
            turn.is_squashed()
        })
    }

    pub(super) fn note_writes(&self, keys: &[Bytes]) {
        if let Some(turn) = self.stage.as_ref().and_then(|stage| stage.turn()) {
            Buffer::note_writes(&turn, keys);
        }
    }

    /// What to give [`Self::note_writes`] once the command is on the link.
    pub(super) fn watched_keys(&self, next: &Next) -> Vec<Bytes> {
        if self.stage.is_some() { written(next).to_vec() } else { Vec::new() }
    }
}
