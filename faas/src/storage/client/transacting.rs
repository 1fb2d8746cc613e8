//! A connection's part in a transaction: one that it began, one that it joined, or its function's.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::Client;
use super::routing::Next;
use super::speculating::is_harmless;
use crate::speculation::{TransactionHandle, TransactionId};
use crate::storage::buffer::{Batch, CommitError, Transaction};
use crate::storage::commands::{Local, Route, Step};
use crate::storage::resp::{self, OK};

/// The reply to a BEGIN with an id, when the connection's function is in a transaction already.
const NESTED: Bytes = Bytes::from_static(b"+NESTED\r\n");

#[derive(Default)]
pub(super) enum Own {
    #[default]
    None,
    Open(Arc<Transaction>),
    /// The next to begin is its next attempt.
    Conflicted(Arc<Transaction>),
}

#[derive(Default)]
pub(super) struct Membership {
    own: Own,
    /// Set by `MANX.JOIN`.
    pub(super) joined: Option<TransactionId>,
    /// The connection's WATCH and MULTI in a transaction, which never reach Redis.
    batch: Option<Batch>,
}

/// The reply, and what becomes of the connection's own transaction if that changes.
pub(super) type Transacting = Pin<Box<dyn Future<Output = (Bytes, Option<Own>)>>>;

fn replying(reply: impl Future<Output = Bytes> + 'static) -> Transacting {
    Box::pin(async { (reply.await, None) })
}

fn failing(text: &str) -> Transacting {
    replying(ready(resp::error(text)))
}

fn ending(open: Arc<Transaction>, commits: bool) -> Transacting {
    Box::pin(async move {
        match open.end(commits, None).await {
            Ok(()) => (OK, Some(Own::None)),
            Err(undone @ CommitError::Conflict) => {
                (resp::error(&undone.to_string()), Some(Own::Conflicted(open)))
            }
            Err(undone) => (resp::error(&undone.to_string()), Some(Own::None)),
        }
    })
}

impl Client {
    /// Ready with true once it has been answered, and with false if it is not for a transaction.
    pub(super) fn poll_transaction(
        &mut self,
        next: &Next,
        context: &mut Context<'_>,
    ) -> Poll<bool> {
        if self.transacting.is_none() {
            let current = self.transaction();
            let is_step = matches!(next.route, Route::Transaction(_)) && self.tenant.is_some();
            if !(is_step || current.is_some()) || self.passes_by(next) {
                return Poll::Ready(false);
            } else if !self.is_settled() {
                return Poll::Pending;
            }
            self.transacting = match (&next.route, current) {
                (Route::Transaction(step), current) => Some(self.take_step(*step, current)),
                (_, current) => current.map(|current| self.serve_within(current, next)),
            };
        }
        let Some(work) = &mut self.transacting else { return Poll::Ready(false) };
        let (reply, own) = ready!(work.as_mut().poll(context));
        self.transacting = None;
        own.into_iter().for_each(|own| self.membership.own = own);
        if !next.is_muted {
            self.outbox.push(&reply);
        }
        Poll::Ready(true)
    }

    /// The one that the connection's commands belong to. It may have ended, and then refuses them.
    pub(super) fn transaction(&self) -> Option<Arc<Transaction>> {
        let namespace = &self.tenant.as_ref()?.namespace;
        match &self.membership {
            Membership { batch: Some(batch), .. } if batch.is_queueing() => {
                Some(Arc::clone(&batch.transaction))
            }
            Membership { own: Own::Open(own), .. } => Some(Arc::clone(own)),
            Membership { joined: Some(id), .. } => {
                Some(self.service.transactions.find(namespace, *id))
            }
            _ => self.stage.as_ref()?.transaction().map(Transaction::of),
        }
    }

    fn is_queueing(&self) -> bool {
        self.membership.batch.as_ref().is_some_and(Batch::is_queueing)
    }

    /// Whether it is answered as it would be outside a transaction. Clients send INFO to connect.
    fn passes_by(&self, next: &Next) -> bool {
        match next.route {
            Route::Local(Local::Quit | Local::Reset) => true,
            _ if self.is_queueing() => false,
            Route::Local(Local::Info) => true,
            _ => is_harmless(next),
        }
    }

    fn has_state_in_redis(&self) -> bool {
        self.conversation().is_some_and(|talk| talk.has_state())
    }

    fn serve_within(&mut self, current: Arc<Transaction>, next: &Next) -> Transacting {
        let is_own = self.tenant.as_ref().is_some_and(|it| current.buffer.is_for(&it.namespace));
        if !is_own || self.has_state_in_redis() {
            let reason = "this connection cannot be part of the transaction";
            return replying(ready(current.refuse_command(reason.into())));
        }
        let batch = &mut self.membership.batch;
        batch.take_if(|batch| !Arc::ptr_eq(&batch.transaction, &current));
        let batch = batch.get_or_insert_with(|| Batch::new(current));
        replying(batch.serve(next.request.clone(), self.protocol))
    }

    fn take_step(&self, step: Step, current: Option<Arc<Transaction>>) -> Transacting {
        let Membership { own, joined, .. } = &self.membership;
        match (step, own, current) {
            (_, _, Some(current)) if self.is_queueing() => {
                replying(ready(current.refuse_command("a MANX command came inside MULTI".into())))
            }
            (Step::Begin(_), Own::Open(_), _) => failing("ERR a transaction is open already"),
            (_, Own::Open(open), _) => ending(Arc::clone(open), step == Step::Commit),
            _ if joined.is_some() => {
                failing("ERR this is not the connection that began the transaction")
            }
            // It is part of its function's, which alone commits.
            (Step::Abort, _, Some(outer)) => {
                outer.refuse("a transaction inside it was aborted".into());
                replying(ready(OK))
            }
            (Step::Begin(Some(_)), _, Some(_)) => replying(ready(NESTED)),
            (_, _, Some(_)) => replying(ready(OK)),
            (Step::Begin(_), ..) if self.has_state_in_redis() => {
                failing("ERR MANX.BEGIN cannot follow MULTI, WATCH or SUBSCRIBE")
            }
            (Step::Begin(id), Own::Conflicted(last), _) => {
                let last = Arc::clone(last);
                Box::pin(async move { (OK, Some(Own::Open(last.again(id).await))) })
            }
            (Step::Begin(id), ..) => {
                let namespace = self.tenant.as_ref().map_or("", |tenant| &tenant.namespace);
                let begun = self.service.transactions.begin(namespace, id);
                Box::pin(ready((OK, Some(Own::Open(begun)))))
            }
            _ => failing("ERR no transaction is open"),
        }
    }
}
