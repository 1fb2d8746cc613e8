//! A connection's part in a transaction: one that it began, one that it joined, or its function's.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use faas_speculation::{TransactionHandle, TransactionId};

use super::commands::{Command, Local, Route, Step};
use super::login::Login;
use super::speculating::StageState;
use super::upstreams::Upstreams;
use crate::buffer::{Batch, CommitError, Transaction};
use crate::resp::{self, OK, Protocol};

/// The reply to a BEGIN with an id, when the connection's function is in a transaction already.
const NESTED: Bytes = Bytes::from_static(b"+NESTED\r\n");

/// The transaction that the connection began itself, with `MANX.BEGIN`.
#[derive(Default)]
enum Own {
    #[default]
    None,
    Open(Arc<Transaction>),
    /// The next `MANX.BEGIN` starts another attempt at this one.
    Conflicted(Arc<Transaction>),
}

#[derive(Default)]
pub(super) struct TransactionState {
    own: Own,
    /// Set by `MANX.JOIN`.
    pub(super) joined: Option<TransactionId>,
    /// The connection's WATCH and MULTI in a transaction, which never reach Redis.
    batch: Option<Batch>,
    /// The work on the command that is waiting.
    work: Option<Work>,
}

/// The reply, and what becomes of the connection's own transaction if that changes.
type Work = Pin<Box<dyn Future<Output = (Bytes, Option<Own>)>>>;

fn replying(reply: impl Future<Output = Bytes> + 'static) -> Work {
    Box::pin(async { (reply.await, None) })
}

fn failing(text: &str) -> Work {
    replying(ready(resp::error(text)))
}

fn ending(open: Arc<Transaction>, commits: bool) -> Work {
    Box::pin(async move {
        match open.end(commits, None).await {
            Ok(()) => (OK, Some(Own::None)),
            Err(error @ CommitError::Conflict) => {
                (resp::error(&error.to_string()), Some(Own::Conflicted(open)))
            }
            Err(error) => (resp::error(&error.to_string()), Some(Own::None)),
        }
    })
}

impl TransactionState {
    /// Ready with the reply, or with None if the command is not for a transaction.
    pub(super) fn poll(
        &mut self,
        command: &Command,
        login: &Login,
        stage: &StageState,
        upstreams: &Upstreams,
        protocol: Protocol,
        context: &mut Context<'_>,
    ) -> Poll<Option<Bytes>> {
        if self.work.is_none() {
            let current = self.current(login, stage);
            let is_step = matches!(command.route, Route::Transaction(_)) && login.tenant.is_some();
            if !(is_step || current.is_some()) || self.is_exempt(command) {
                return Poll::Ready(None);
            } else if !upstreams.is_settled() {
                return Poll::Pending;
            }
            let namespace = login.namespace().unwrap_or_default();
            self.work = match (&command.route, current) {
                (Route::Transaction(step), current) => {
                    Some(self.take_step(*step, current, login, upstreams))
                }
                (_, Some(current))
                    if !current.buffer.is_for(namespace) || upstreams.has_state() =>
                {
                    let reason = "this connection cannot be part of the transaction";
                    Some(replying(ready(current.refuse_command(reason.into()))))
                }
                (_, current) => current.map(|current| self.serve(current, command, protocol)),
            };
        }
        let Some(work) = &mut self.work else { return Poll::Ready(None) };
        let (reply, own) = ready!(work.as_mut().poll(context));
        self.work = None;
        own.into_iter().for_each(|own| self.own = own);
        Poll::Ready(Some(reply))
    }

    pub(super) fn is_busy(&self) -> bool {
        self.work.is_some()
    }

    pub(super) fn cancel(&mut self) {
        self.work = None;
    }

    /// The transaction that the connection's commands belong to. If it has ended, it refuses them.
    pub(super) fn current(&self, login: &Login, stage: &StageState) -> Option<Arc<Transaction>> {
        let namespace = login.namespace()?;
        match self {
            Self { batch: Some(batch), .. } if batch.is_queueing() => {
                Some(Arc::clone(&batch.transaction))
            }
            Self { own: Own::Open(own), .. } => Some(Arc::clone(own)),
            Self { joined: Some(id), .. } => Some(login.service.transactions.find(namespace, *id)),
            _ => stage.current.as_ref()?.transaction().map(Transaction::of),
        }
    }

    fn is_queueing(&self) -> bool {
        self.batch.as_ref().is_some_and(Batch::is_queueing)
    }

    /// Whether the command is answered as it would be outside a transaction. Clients send INFO to
    /// connect.
    fn is_exempt(&self, command: &Command) -> bool {
        match command.route {
            Route::Local(Local::Quit | Local::Reset) => true,
            _ if self.is_queueing() => false,
            Route::Local(Local::Info) => true,
            _ => command.touches_no_data(),
        }
    }

    fn serve(&mut self, current: Arc<Transaction>, command: &Command, protocol: Protocol) -> Work {
        let batch = &mut self.batch;
        batch.take_if(|batch| !Arc::ptr_eq(&batch.transaction, &current));
        let batch = batch.get_or_insert_with(|| Batch::new(current));
        replying(batch.serve(command.request.clone(), protocol))
    }

    fn take_step(
        &self,
        step: Step,
        current: Option<Arc<Transaction>>,
        login: &Login,
        upstreams: &Upstreams,
    ) -> Work {
        let Self { own, joined, .. } = self;
        match (step, own, current) {
            (_, _, Some(current)) if self.is_queueing() => {
                replying(ready(current.refuse_command("a MANX command came inside MULTI".into())))
            }
            (Step::Begin(_), Own::Open(_), _) => failing("ERR a transaction is open already"),
            (_, Own::Open(open), _) => ending(Arc::clone(open), step == Step::Commit),
            _ if joined.is_some() => {
                failing("ERR this is not the connection that began the transaction")
            }
            // A nested transaction is part of its function's, and only that one commits.
            (Step::Abort, _, Some(outer)) => {
                outer.refuse("a transaction inside it was aborted".into());
                replying(ready(OK))
            }
            (Step::Begin(Some(_)), _, Some(_)) => replying(ready(NESTED)),
            (_, _, Some(_)) => replying(ready(OK)),
            (Step::Begin(_), ..) if upstreams.has_state() => {
                failing("ERR MANX.BEGIN cannot follow MULTI, WATCH or SUBSCRIBE")
            }
            (Step::Begin(id), Own::Conflicted(last), _) => {
                let last = Arc::clone(last);
                Box::pin(async move { (OK, Some(Own::Open(last.again(id).await))) })
            }
            (Step::Begin(id), ..) => {
                let namespace = login.namespace().unwrap_or_default();
                let begun = login.service.transactions.begin(namespace, id);
                Box::pin(ready((OK, Some(Own::Open(begun)))))
            }
            _ => failing("ERR no transaction is open"),
        }
    }
}
