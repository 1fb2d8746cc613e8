//! WATCH, MULTI and EXEC on one connection of a transaction.
//!
//! The transaction takes effect at one instant, so only its own other connections can come between
//! a WATCH and its EXEC, or between two queued commands.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};

use super::Transaction;
use super::columns::{MAX_BYTES, MAX_COMMANDS, size_of_words};
use crate::resp::{self, Name, OK, Protocol, Request};

const QUEUED: Bytes = Bytes::from_static(b"+QUEUED\r\n");
const NIL_ARRAY: Bytes = Bytes::from_static(b"*-1\r\n");

pub(crate) struct Batch {
    pub(crate) transaction: Arc<Transaction>,
    /// Each key, with how often the transaction had written it.
    watched: Vec<(Bytes, usize)>,
    /// Set from MULTI until EXEC or DISCARD.
    queued: Option<Vec<Request>>,
    bytes: usize,
}

impl Batch {
    pub(crate) fn new(transaction: Arc<Transaction>) -> Self {
        Self { transaction, watched: Vec::new(), queued: None, bytes: 0 }
    }

    pub(crate) fn is_queueing(&self) -> bool {
        self.queued.is_some()
    }

    /// Serves any command that the connection sends during the transaction.
    pub(crate) fn serve(
        &mut self,
        request: Request,
        protocol: Protocol,
    ) -> BoxFuture<'static, Bytes> {
        let (name, transaction) = (Name::of(request.first()), Arc::clone(&self.transaction));
        let reply = match (name.as_str(), self.is_queueing()) {
            ("exec", true) => return self.take().execute(protocol).boxed(),
            ("discard", true) | ("unwatch", false) => {
                self.take();
                OK
            }
            ("multi", false) => {
                self.queued = Some(Vec::new());
                OK
            }
            ("exec" | "discard", false) => {
                resp::error(&format!("ERR {} without MULTI", name.as_str().to_uppercase()))
            }
            ("watch", false) | (_, true) => self.queue_or_watch(request),
            _ => return transaction.serve(request, protocol).boxed(),
        };
        ready(reply).boxed()
    }

    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(Arc::clone(&self.transaction)))
    }

    /// Queues a command, or before MULTI notes the keys of a WATCH.
    fn queue_or_watch(&mut self, request: Request) -> Bytes {
        self.bytes += size_of_words(&request);
        let count =
            self.queued.as_ref().map_or(self.watched.len() + request.len(), |queued| queued.len());
        if self.bytes > MAX_BYTES || count > MAX_COMMANDS {
            let reason = "a MULTI or WATCH is too large for a transaction";
            return self.transaction.refuse_command(reason.into());
        }
        if let Some(queued) = &mut self.queued {
            queued.push(request);
            return QUEUED;
        }
        let keys = request.into_iter().skip(1);
        self.watched.extend(keys.map(|key| (key.clone(), self.transaction.writes_to(&key))));
        OK
    }

    async fn execute(self, protocol: Protocol) -> Bytes {
        let Self { transaction, watched, queued, .. } = self;
        let _alone = transaction.commands.write().await;
        if watched.iter().any(|(key, writes)| transaction.writes_to(key) != *writes) {
            return if protocol == Protocol::Resp2 { NIL_ARRAY } else { protocol.null() };
        }
        let mut replies = Vec::new();
        for request in queued.unwrap_or_default() {
            replies.push(transaction.run(&request, protocol).await);
        }
        resp::aggregate(b'*', &replies)
    }
}
