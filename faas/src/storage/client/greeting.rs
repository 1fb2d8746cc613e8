//! AUTH, HELLO and a connection's name. No client's credentials ever reach Redis.

use std::rc::Rc;

use bytes::Bytes;

use super::Client;
use super::routing::Next;
use crate::storage::commands::{self, Name, Route};
use crate::storage::conversation::Expect;
use crate::storage::resp::{self, OK, Protocol, Request};
use crate::storage::shape::Shape;
use crate::storage::tokens;

const DEFAULT_USER: &[u8] = b"default";
const MAX_NAME_BYTES: usize = 4 << 10;
const HELLO_NEEDS_AUTH: &str = "NOAUTH HELLO must be called with the client already authenticated, \
    otherwise the HELLO AUTH <user> <pass> option can be used to authenticate the client and \
    select the RESP protocol version at the same time";

impl Client {
    pub(super) fn auth(&mut self, request: &Request) -> Bytes {
        let outcome = match request.as_slice() {
            [_] => Err(commands::wrong_arity("auth")),
            [_, token] => self.authenticate(DEFAULT_USER, token),
            [_, user, token] => self.authenticate(user, token),
            _ => Err(resp::error("ERR syntax error")),
        };
        outcome.err().unwrap_or(OK)
    }

    /// On success the reply comes from Redis.
    pub(super) fn hello(&mut self, request: &Request, is_muted: bool) -> Result<(), Bytes> {
        let protocol = request.get(1).map_or(Ok(self.protocol), |word| protocol_named(word))?;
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
                    return Err(resp::error(&format!(
                        "ERR Syntax error in HELLO option '{option}'"
                    )));
                }
            };
        }
        if let Some((user, token)) = login {
            self.authenticate(user, token)?;
        }
        if self.tenant.is_none() {
            return Err(resp::error(HELLO_NEEDS_AUTH));
        }
        if let Some(name) = name {
            self.set_name(name)?;
        }
        if self.conversation().is_some() {
            let request = resp::request(&[b"HELLO", protocol.number()]);
            self.send(&request, Expect::Hello(protocol), is_muted);
        } else {
            let route = Route::Shared { keys: 0, shape: Shape::Hello(protocol) };
            self.share(
                Next {
                    request: resp::request(&[b"HELLO"]),
                    route,
                    is_muted,
                    bytes: 0,
                    has_been_seen: true,
                },
                None,
            );
        }
        Ok(())
    }

    pub(super) fn set_name(&mut self, name: &Bytes) -> Result<(), Bytes> {
        self.name = Bytes::copy_from_slice(check_name(name)?);
        self.send(&resp::request(&[b"CLIENT", b"SETNAME", name]), Expect::Plain, true);
        Ok(())
    }

    fn authenticate(&mut self, user: &[u8], token: &[u8]) -> Result<(), Bytes> {
        let (token, action) = tokens::unlabelled(token);
        self.action = action;
        let tenant = self.service.tenant_for(token).filter(|_| user == DEFAULT_USER);
        let tenant = tenant.ok_or_else(|| {
            resp::error("WRONGPASS invalid username-password pair or user is disabled.")
        })?;
        match &self.tenant {
            Some(own) if Rc::ptr_eq(own, &tenant) => Ok(()),
            Some(_) => Err(resp::error("ERR send RESET before changing to another namespace")),
            None if self.service.admit(self.id, &self.member, &tenant) => {
                (self.tenant, self.greeting_end) = (Some(tenant), None);
                Ok(())
            }
            None => {
                self.refuse_input();
                Err(resp::error("ERR max number of clients reached"))
            }
        }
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
