//! One connection from a function.
//!
//! A [`Client`] joins parts that each keep their own state. `routing` offers each command to them
//! in turn, and `local` answers the commands that concern the connection itself.

mod caching;
mod commands;
mod conversation;
mod dedicated;
mod downstream;
mod info;
mod local;
mod login;
mod routing;
mod shared;
mod speculating;
mod transacting;
mod upstreams;

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::spawn_local;

use self::caching::WritePermits;
use self::conversation::Conversation;
use self::downstream::{Downstream, Input};
use self::login::Login;
use self::speculating::StageState;
use self::transacting::TransactionState;
use self::upstreams::Upstreams;
use crate::redis::upstream::Fault;
use crate::service::Service;

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

struct Client {
    login: Login,
    downstream: Downstream,
    upstreams: Upstreams,
    stage: StageState,
    transaction: TransactionState,
    permits: WritePermits,
}

pub(crate) async fn accept(service: &Rc<Service>, listener: TcpListener) {
    for id in 0.. {
        match listener.accept().await {
            Ok((socket, _)) => drop(spawn_local(serve(Rc::clone(service), id, socket))),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
        // Each client gets to authenticate before a flood of later ones can push it out.
        tokio::task::yield_now().await;
    }
}

async fn serve(service: Rc<Service>, id: u64, socket: TcpStream) {
    let mut client = Client {
        login: Login::new(service, id),
        stage: StageState::new(socket.peer_addr().ok()),
        downstream: Downstream::new(socket),
        upstreams: Upstreams::default(),
        transaction: TransactionState::default(),
        permits: WritePermits::default(),
    };
    poll_fn(|context| client.poll(context)).await;
    if client.downstream.input == Input::Refused && !client.login.handle.is_evicted.get() {
        client.upstreams.dedicated = None;
        client.downstream.close().await;
    }
}

impl Client {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.login.handle.waker.register(context.waker());
        if let Some(error) = self.login.handle.outage.take() {
            self.fail(&error);
        }
        loop {
            while let Poll::Ready(answer) = self.upstreams.shared.poll_answer(context) {
                self.upstreams.pass_on(answer, &self.login, &mut self.downstream);
            }
            self.poll_dedicated(context);
            let has_started = self.start_commands(context);
            self.downstream.write(context);
            let held_bytes = self.downstream.held_bytes() + self.upstreams.held_bytes();
            if self.login.must_close(held_bytes, self.downstream.outbox.len(), context) {
                return Poll::Ready(());
            }
            if !has_started && !self.downstream.read(self.upstreams.may_be_blocked(), context) {
                break;
            }
        }
        let is_done = self.downstream.is_drained() && self.upstreams.is_settled();
        if is_done { Poll::Ready(()) } else { Poll::Pending }
    }

    fn poll_dedicated(&mut self, context: &mut Context<'_>) {
        let Some(dedicated) = &mut self.upstreams.dedicated else { return };
        let is_idle = |it: &Conversation| it.replies_due() == 0 && !it.has_state();
        match dedicated.exchange(&mut self.downstream, context) {
            // Redis then abandons the blocking command, and pops nothing for a client that has
            // gone.
            Ok(()) if self.downstream.input != Input::Open && dedicated.may_be_blocked() => {
                dedicated.hang_up(context);
                self.refuse_input();
            }
            Ok(()) => {}
            Err(_) if dedicated.conversation().is_some_and(is_idle) => {
                self.upstreams.dedicated = None;
            }
            Err(Fault::Closed) if self.downstream.input == Input::Refused => {
                self.upstreams.dedicated = None;
                self.downstream.waiting = None;
            }
            Err(fault) => self.fail(&fault.reply()),
        }
    }

    /// Gives `error` to every command that the client has sent and Redis has not answered.
    fn fail(&mut self, error: &Bytes) {
        // A transaction's command is the only one under way, and will get an error of its own.
        if self.transaction.is_busy() {
            return;
        }
        while let Some(answer) = self.upstreams.shared.answer_or(error) {
            self.upstreams.pass_on(answer, &self.login, &mut self.downstream);
        }
        let waiters = self.upstreams.conversation().map_or(0, Conversation::waiters);
        // More of a long pipeline may still be in the socket.
        let mut has_lost_state = self.upstreams.has_state() || self.downstream.is_far_ahead();
        self.upstreams.dedicated = None;
        self.stage.cancel();
        self.permits = WritePermits::default();
        (0..waiters).for_each(|_| self.downstream.outbox.push(error));
        while let Some(command) = self.next_command() {
            has_lost_state |= command.sets_state()
                || self.transaction.current(&self.login, &self.stage).is_some();
            self.downstream.reply(error, command.is_muted);
        }
        // A client that has turned replies off learns of the loss only when its connection closes.
        if has_lost_state || self.downstream.is_muted() {
            self.refuse_input();
        }
    }

    /// Starts no more commands. The connection closes after the replies that are due.
    fn refuse_input(&mut self) {
        self.stage.cancel();
        self.permits.cancel();
        self.transaction.cancel();
        self.downstream.refuse_input();
    }
}
