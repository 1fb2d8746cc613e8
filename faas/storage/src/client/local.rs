//! The commands that the service answers itself, or rewrites according to the connection's state.

use bytes::Bytes;

use super::Client;
use super::commands::{self, Command, Local, Route};
use super::conversation::{Conversation, Expect, Topic};
use super::login::{DEFAULT_USER, LoginError};
use crate::redis::channels;
use crate::resp::{self, Name, OK, Protocol, Request, Shape};

const MAX_NAME_BYTES: usize = 4 << 10;
const HELLO_NEEDS_AUTH: &str = "NOAUTH HELLO must be called with the client already authenticated, \
    otherwise the HELLO AUTH <user> <pass> option can be used to authenticate the client and \
    select the RESP protocol version at the same time";
/// Redis knows no such command, so it marks the MULTI as failed.
const UNKNOWN_COMMAND: &[u8] = b"MANX.REFUSED";
const FAIL_SCRIPT: &[u8] = b"return redis.error_reply(ARGV[1])";

impl Client {
    /// No reply is due when this is called.
    pub(super) fn serve_locally(&mut self, command: Command) {
        let Command { mut request, route, is_muted, bytes, .. } = command;
        let is_in_multi = self.upstreams.conversation().is_some_and(Conversation::is_in_multi);
        let is_listening = self.downstream.protocol == Protocol::Resp2
            && self.upstreams.conversation().is_some_and(Conversation::is_subscribed);
        let local = match route {
            Route::Local(local @ (Local::Auth | Local::Hello | Local::Reset | Local::Quit)) => {
                local
            }
            // A malformed request has no name, and gets its own error even before AUTH.
            Route::Local(local) if self.login.tenant.is_some() || request[0].is_empty() => local,
            _ => Local::Refuse(resp::error("NOAUTH Authentication required.")),
        };
        let reply = match local {
            Local::Quit => {
                self.refuse_input();
                OK
            }
            Local::Reset => {
                self.login.log_out();
                self.downstream.reset();
                (self.upstreams, self.permits, self.transaction) = Default::default();
                return self.downstream.outbox.push(&Bytes::from_static(b"+RESET\r\n"));
            }
            local if is_in_multi => return self.queue(local, request, is_muted),
            Local::Subscription { topic, is_leaving } => {
                let names = (request.len() - 1).max(usize::from(!is_leaving));
                self.upstreams.rename_channels(&mut request, 1, usize::MAX);
                if topic == Topic::Pattern {
                    request[1..].iter_mut().for_each(channels::narrow_pattern);
                }
                let expect = Expect::Confirmations { topic, names };
                return self.upstreams.send_dedicated(&request, expect, is_muted);
            }
            Local::Refuse(reply) => reply,
            _ if is_listening => resp::error(&format!(
                "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / \
                 RESET are allowed in this context",
                Name::of(request.first()).as_str()
            )),
            Local::Auth => self.auth(&request),
            Local::Hello => match self.hello(&request, is_muted) {
                Ok(()) => return,
                Err(reply) => reply,
            },
            Local::SelectOwn => OK,
            Local::Fail(text) => resp::error(text),
            Local::SetName => self.set_name(&request[2]).err().unwrap_or(OK),
            Local::GetName if self.upstreams.conversation().is_some() => {
                return self.upstreams.send_dedicated(&request, Expect::Plain, is_muted);
            }
            Local::GetName if self.downstream.name.is_empty() => self.downstream.protocol.null(),
            Local::GetName => resp::bulk(&self.downstream.name),
            Local::Reply => return self.downstream.set_reply_mode(&request[2], is_muted),
            Local::Wait => return self.wait(&request, is_muted),
            Local::Info => return self.send_shared(request, Shape::Info, is_muted, bytes),
            Local::ListChannels => {
                self.upstreams.rename_channels(&mut request, 2, usize::MAX);
                return self.send_shared(request, Shape::Channels, is_muted, bytes);
            }
        };
        self.downstream.reply(&reply, is_muted);
    }

    fn send_shared(&mut self, request: Request, shape: Shape, is_muted: bool, bytes: usize) {
        let route = Route::Shared { keys: 0, shape };
        let command = Command { request, route, is_muted, bytes, has_been_seen: true };
        self.upstreams.shared.send(command, None, &self.login);
    }

    /// Inside MULTI, Redis must queue something for every command, so that EXEC has a reply for it.
    fn queue(&mut self, local: Local, request: Request, is_muted: bool) {
        let refuse = |reply| (resp::request(&[UNKNOWN_COMMAND]), Expect::Instead(reply));
        let (request, expect) = match local {
            // Like SELECT 0, this answers OK and changes nothing when the transaction runs.
            Local::SelectOwn => (resp::request(&[b"UNWATCH"]), Expect::Plain),
            Local::SetName | Local::GetName | Local::Wait => (request, Expect::Plain),
            Local::Fail(text) => {
                (resp::request(&[b"EVAL", FAIL_SCRIPT, b"0", text.as_bytes()]), Expect::Plain)
            }
            Local::Refuse(reply) => refuse(reply),
            _ => refuse(resp::error("ERR Command not allowed inside a transaction")),
        };
        self.upstreams.send_dedicated(&request, expect, is_muted);
    }

    /// WAIT covers only what came before this connection's last write, but the client's writes may
    /// have gone by the link. So this first publishes a message, which counts as a write and
    /// changes no key.
    fn wait(&mut self, request: &Request, is_muted: bool) {
        let mut marker = resp::request(&[b"PUBLISH", b"manx:wait", b""]);
        self.upstreams.rename_channels(&mut marker, 1, 1);
        self.upstreams.send_dedicated(&marker, Expect::Plain, true);
        self.upstreams.send_dedicated(request, Expect::Blocking, is_muted);
    }

    fn auth(&mut self, request: &Request) -> Bytes {
        let outcome = match request.as_slice() {
            [_] => Err(commands::wrong_arity("auth")),
            [_, token] => self.authenticate(DEFAULT_USER, token),
            [_, user, token] => self.authenticate(user, token),
            _ => Err(resp::error("ERR syntax error")),
        };
        outcome.err().unwrap_or(OK)
    }

    /// On success the reply comes from Redis.
    fn hello(&mut self, request: &Request, is_muted: bool) -> Result<(), Bytes> {
        let protocol =
            request.get(1).map_or(Ok(self.downstream.protocol), |word| protocol_named(word))?;
        let (mut options, mut login, mut name) = (request.get(2..).unwrap_or_default(), None, None);
        while let [option, rest @ ..] = options {
            options = match (Name::of(Some(option)).as_str(), rest) {
                ("auth", [user, token, rest @ ..]) => {
                    login = Some((user, token));
                    rest
                }
                ("setname", [chosen, rest @ ..]) => {
                    name = Some(check_name(chosen)?);
                    rest
                }
                _ => {
                    let option = String::from_utf8_lossy(option);
                    let problem = format!("ERR Syntax error in HELLO option '{option}'");
                    return Err(resp::error(&problem));
                }
            };
        }
        if let Some((user, token)) = login {
            self.authenticate(user, token)?;
        }
        if self.login.tenant.is_none() {
            return Err(resp::error(HELLO_NEEDS_AUTH));
        }
        if let Some(name) = name {
            self.set_name(name)?;
        }
        if self.upstreams.conversation().is_some() {
            let request = resp::request(&[b"HELLO", protocol.number()]);
            self.upstreams.send_dedicated(&request, Expect::Hello(protocol), is_muted);
        } else {
            self.send_shared(resp::request(&[b"HELLO"]), Shape::Hello(protocol), is_muted, 0);
        }
        Ok(())
    }

    fn set_name(&mut self, name: &Bytes) -> Result<(), Bytes> {
        self.downstream.name = Bytes::copy_from_slice(check_name(name)?);
        let request = resp::request(&[b"CLIENT", b"SETNAME", name]);
        self.upstreams.send_dedicated(&request, Expect::Plain, true);
        Ok(())
    }

    fn authenticate(&mut self, user: &[u8], token: &[u8]) -> Result<(), Bytes> {
        self.login.authenticate(user, token).map_err(|error| {
            if error == LoginError::TooManyClients {
                self.refuse_input();
            }
            resp::error(&error.to_string())
        })
    }
}

fn protocol_named(word: &[u8]) -> Result<Protocol, Bytes> {
    match std::str::from_utf8(word).ok().and_then(|word| word.parse::<i64>().ok()) {
        Some(2) => Ok(Protocol::Resp2),
        Some(3) => Ok(Protocol::Resp3),
        Some(_) => Err(resp::error("NOPROTO unsupported protocol version")),
        None => Err(resp::error("ERR Protocol version is not an integer or out of range")),
    }
}

fn check_name(name: &Bytes) -> Result<&Bytes, Bytes> {
    if name.len() > MAX_NAME_BYTES {
        return Err(resp::error(&format!("ERR a name may have at most {MAX_NAME_BYTES} bytes")));
    }
    name.iter().all(u8::is_ascii_graphic).then_some(name).ok_or_else(|| {
        resp::error("ERR Client names cannot contain spaces, newlines or special characters.")
    })
}
