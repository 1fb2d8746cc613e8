//! A connection's part in a transaction: its own, by the `MANX.` commands, or its function's.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::Client;
use super::routing::Next;
use super::speculating::is_harmless;
use crate::storage::buffer::{Transaction, Undone};
use crate::storage::commands::{Route, Step};
use crate::storage::resp::{self, OK};

#[derive(Default)]
pub(super) enum Own {
    #[default]
    None,
    Open(Arc<Transaction>),
    /// The next to begin is its next attempt.
    Conflicted(Arc<Transaction>),
}

/// The reply, and what becomes of the connection's own transaction if that changes.
pub(super) type Transacting = Pin<Box<dyn Future<Output = (Bytes, Option<Own>)>>>;

fn at_once(reply: Bytes) -> Transacting {
    Box::pin(async { (reply, None) })
}

impl Client {
    /// Ready with true once it has been answered, and with false if it is not for a transaction.
    pub(super) fn poll_transaction(
        &mut self,
        next: &Next,
        context: &mut Context<'_>,
    ) -> Poll<bool> {
        if self.transacting.is_none() {
            let outer = self.seat.as_ref().and_then(|seat| seat.turn()?.transaction.get().cloned());
            let is_concerned = outer.is_some()
                || matches!(self.own, Own::Open(_))
                || matches!(next.route, Route::Transaction(_));
            if !is_concerned || self.tenant.is_none() || is_harmless(next) {
                return Poll::Ready(false);
            } else if !self.is_settled() {
                return Poll::Pending;
            }
            self.transacting = Some(self.transact(next, outer));
        }
        let Some(work) = &mut self.transacting else { return Poll::Ready(false) };
        let (reply, own) = ready!(work.as_mut().poll(context));
        self.transacting = None;
        own.into_iter().for_each(|own| self.own = own);
        if !next.is_muted {
            self.outbox.push(&reply);
        }
        Poll::Ready(true)
    }

    fn transact(&self, next: &Next, outer: Option<Arc<Transaction>>) -> Transacting {
        let namespace = self.tenant.as_ref().map_or("", |tenant| &tenant.namespace);
        let has_state = self.conversation().is_some_and(|talk| talk.has_state());
        let (step, current) = match (&next.route, &outer, &self.own) {
            // It is part of its function's, which alone commits.
            (Route::Transaction(Step::Abort), Some(outer), _) => {
                outer.refuse("a transaction inside it was aborted".into());
                return at_once(OK);
            }
            (Route::Transaction(_), Some(_), _) => return at_once(OK),
            (Route::Transaction(step), None, own) => (*step, own),
            (_, Some(open), _) | (_, None, Own::Open(open))
                if has_state || !open.buffer().is_for(namespace) =>
            {
                return at_once(
                    open.refuse("this connection cannot be part of the transaction".into()),
                );
            }
            (_, Some(open), _) | (_, None, Own::Open(open)) => {
                let serving = Arc::clone(open).serve(next.request.clone(), self.protocol);
                return Box::pin(async { (serving.await, None) });
            }
            (_, None, _) => return at_once(resp::error("ERR no transaction is open")),
        };
        match (step, current) {
            (Step::Begin, _) if has_state => {
                at_once(resp::error("ERR MANX.BEGIN cannot follow MULTI, WATCH or SUBSCRIBE"))
            }
            (Step::Begin, Own::Open(_)) => {
                at_once(resp::error("ERR a transaction is open already"))
            }
            (Step::Begin, Own::None) => {
                let begun = Transaction::begin(&self.service.desk, namespace);
                Box::pin(async { (OK, Some(Own::Open(begun))) })
            }
            (Step::Begin, Own::Conflicted(last)) => {
                let last = Arc::clone(last);
                Box::pin(async move { (OK, Some(Own::Open(last.again().await))) })
            }
            (_, Own::Open(open)) => {
                let open = Arc::clone(open);
                Box::pin(async move {
                    match open.end(step == Step::Commit).await {
                        Ok(()) => (OK, Some(Own::None)),
                        Err(undone @ Undone::Conflict) => {
                            (resp::error(&undone.to_string()), Some(Own::Conflicted(open)))
                        }
                        Err(undone) => (resp::error(&undone.to_string()), Some(Own::None)),
                    }
                })
            }
            _ => at_once(resp::error("ERR no transaction is open")),
        }
    }
}
