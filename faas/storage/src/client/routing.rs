//! Starts a client's commands in order, each by the first way that will take it: a speculative
//! stage's buffer, a transaction, the cache, the service itself, or a connection to Redis.

use std::task::{Context, Poll, ready};

use super::commands::{Command, Local, Route};
use super::conversation::Expect;
use super::shared::MAX_SHARED_BYTES;
use super::{Client, caching};
use crate::buffer::Served;
use crate::cache::Permit;

#[derive(Clone, Copy, Eq, PartialEq)]
enum Way {
    Answered,
    Shared,
    Dedicated,
    Local,
}

impl Client {
    /// True if any started, or if a connection began to open for one.
    pub(super) fn start_commands(&mut self, context: &mut Context<'_>) -> bool {
        let had_connection = self.upstreams.dedicated.is_some();
        let mut has_started = false;
        while let Some(mut command) = self.next_command() {
            match self.poll_way(&mut command, context) {
                Poll::Ready((Way::Answered, _)) => {}
                Poll::Ready((Way::Shared, permit)) => {
                    let keys = self.stage.written_keys(&command);
                    self.upstreams.shared.send(command, permit, &self.login);
                    self.stage.note_writes(&keys);
                }
                Poll::Ready((Way::Dedicated, permit)) => self.send_dedicated(command, permit),
                Poll::Ready((Way::Local, _)) => self.serve_locally(command),
                Poll::Pending => {
                    self.downstream.waiting = Some(command);
                    break;
                }
            }
            has_started = true;
        }
        has_started || had_connection != self.upstreams.dedicated.is_some()
    }

    pub(super) fn next_command(&mut self) -> Option<Command> {
        loop {
            match self.downstream.next_command(&self.login)? {
                Command { route: Route::Join(id), .. } => self.transaction.joined = id,
                command => return Some(command),
            }
        }
    }

    fn poll_way(
        &mut self,
        command: &mut Command,
        context: &mut Context<'_>,
    ) -> Poll<(Way, Option<Permit>)> {
        if self.upstreams.shared.awaits_fill() {
            return Poll::Pending;
        } else if ready!(self.poll_buffers_and_cache(command, context)) {
            return Poll::Ready((Way::Answered, None));
        }
        let way = match self.way_for(command) {
            None => return Poll::Pending,
            Some(Way::Local) => return Poll::Ready((Way::Local, None)),
            Some(way) => way,
        };
        match ready!(self.permits.poll(command, &self.login, &self.upstreams, context)) {
            Ok(permit) => Poll::Ready((way, permit)),
            // Failing closes the dedicated connection, which makes Redis discard the MULTI.
            Err(fault) if self.permits.is_in_multi() => {
                self.downstream.requests = Default::default();
                self.fail(&fault.reply());
                self.downstream.outbox.push(&fault.reply());
                Poll::Ready((Way::Answered, None))
            }
            Err(fault) => {
                command.route = Route::Local(Local::Refuse(fault.reply()));
                self.poll_way(command, context)
            }
        }
    }

    /// Ready with true if a stage's buffer, a transaction or the cache has taken the command.
    fn poll_buffers_and_cache(
        &mut self,
        command: &mut Command,
        context: &mut Context<'_>,
    ) -> Poll<bool> {
        let Self { login, downstream, upstreams, stage, transaction, .. } = self;
        match ready!(stage.poll(command, login, upstreams, downstream, context)) {
            Served::Reply(reply) => downstream.outbox.push(&reply),
            Served::Never => self.refuse_input(),
            Served::Direct => {
                let protocol = downstream.protocol;
                match ready!(transaction.poll(command, login, stage, upstreams, protocol, context))
                {
                    Some(reply) => downstream.reply(&reply, command.is_muted),
                    None => {
                        return caching::try_cache(command, login, upstreams, downstream).into();
                    }
                }
            }
        }
        Poll::Ready(true)
    }

    /// `None` if the command must wait.
    fn way_for(&mut self, command: &Command) -> Option<Way> {
        let Self { login, downstream, upstreams, .. } = self;
        if login.tenant.is_none() {
            return Some(Way::Local);
        }
        let must_stay_dedicated =
            upstreams.conversation().is_some_and(|it| it.replies_due() > 0 || it.has_state());
        match &command.route {
            Route::Get | Route::Set | Route::Shared { .. }
                if !must_stay_dedicated && command.bytes <= MAX_SHARED_BYTES =>
            {
                upstreams.shared.has_room().then_some(Way::Shared)
            }
            Route::Local(Local::Subscription { .. } | Local::ListChannels | Local::Wait) => {
                let has_room = upstreams.has_dedicated_room(login, downstream);
                (has_room && upstreams.is_settled()).then_some(Way::Local)
            }
            Route::Local(_) => upstreams.is_settled().then_some(Way::Local),
            _ => {
                let has_room = upstreams.has_dedicated_room(login, downstream);
                (has_room && upstreams.shared.is_empty()).then_some(Way::Dedicated)
            }
        }
    }

    fn send_dedicated(&mut self, command: Command, permit: Option<Permit>) {
        self.permits.follow_multi(&command);
        let Command { mut request, route, is_muted, .. } = command;
        if matches!(route, Route::Publish) {
            self.upstreams.rename_channels(&mut request, 1, 1);
        }
        let expect = if let Route::Dedicated(expect) = route { expect } else { Expect::Plain };
        if let Some(dedicated) = &mut self.upstreams.dedicated {
            dedicated.send(&request, expect, is_muted, permit);
        }
    }
}
