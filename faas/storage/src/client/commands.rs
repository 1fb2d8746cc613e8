//! Decides which way each command goes, and rewrites or refuses those that could leave a database.

use bytes::Bytes;
use faas_speculation::TransactionId;

use super::conversation::{Expect, Topic};
use crate::resp::{self, Name, Request, Shape};

const COPY_SCRIPT: &str = include_str!("copy.lua");
const ALL: usize = usize::MAX;
const NO_SUCH_DATABASE: Route = Route::Local(Local::Fail("ERR DB index is out of range"));
const SYNTAX_ERROR: Route = Route::Local(Local::Fail("ERR syntax error"));

#[derive(Debug)]
pub(super) enum Route {
    /// A plain GET or SET, which the combiner can merge with other clients'.
    Get,
    Set,
    /// Goes on the shared link. It keeps no state, never blocks, and may write the keys among its
    /// first `keys` arguments.
    Shared {
        keys: usize,
        shape: Shape,
    },
    Dedicated(Expect),
    Publish,
    Transaction(Step),
    /// `MANX.JOIN`. It has no reply, so that it can be slipped in between a client library's
    /// commands.
    Join(Option<TransactionId>),
    /// The service handles it, after the client's earlier commands,
    /// because what it does depends on their outcome.
    Local(Local),
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Step {
    Begin(Option<TransactionId>),
    Commit,
    Abort,
}

#[derive(Debug)]
pub(super) enum Local {
    Auth,
    Hello,
    Reset,
    Quit,
    SelectOwn,
    SetName,
    GetName,
    Reply,
    Wait,
    Subscription {
        topic: Topic,
        is_leaving: bool,
    },
    ListChannels,
    Info,
    /// An error that makes a MULTI fail as a whole.
    Refuse(Bytes),
    /// An error that Redis would find only when the command ran.
    Fail(&'static str),
}

/// A request, with what has been decided about it.
pub(super) struct Command {
    pub(super) request: Request,
    pub(super) route: Route,
    /// CLIENT REPLY has turned its reply off.
    pub(super) is_muted: bool,
    pub(super) bytes: usize,
    /// It has been counted and offered to the cache, which must not happen again if it waits.
    pub(super) has_been_seen: bool,
}

impl Command {
    /// Whether it concerns only its own connection, and so needs no buffering.
    pub(super) fn touches_no_data(&self) -> bool {
        match &self.route {
            Route::Local(local) => !matches!(
                local,
                Local::Wait | Local::Info | Local::Subscription { .. } | Local::ListChannels
            ),
            Route::Shared { .. } => {
                matches!(Name::of(self.request.first()).as_str(), "ping" | "echo" | "client")
            }
            _ => false,
        }
    }

    /// Whether later commands would mean something else without this one.
    pub(super) fn sets_state(&self) -> bool {
        match &self.route {
            Route::Dedicated(expect) => expect.sets_state(),
            Route::Transaction(_) => true,
            Route::Local(local) => {
                !matches!(local, Local::Refuse(_) | Local::Fail(_) | Local::Wait | Local::Info)
            }
            _ => false,
        }
    }
}

fn refuse(text: &str) -> Route {
    Route::Local(Local::Refuse(resp::error(text)))
}

fn forbid(what: &str) -> Route {
    refuse(&format!("NOPERM {what} is not available to functions"))
}

pub(super) fn wrong_arity(name: &str) -> Bytes {
    resp::error(&format!("ERR wrong number of arguments for '{name}' command"))
}

/// Redis compares names as C strings, so it could take one with a NUL in it for a shorter one.
fn has_nul(words: &[Bytes]) -> bool {
    words.iter().any(|word| word.contains(&0))
}

pub(super) fn route(request: &mut Request, is_first_namespace: bool) -> Route {
    let name = Name::of(request.first());
    let shared = |keys, shape| Route::Shared { keys, shape };
    let subscription = |topic, is_leaving| Route::Local(Local::Subscription { topic, is_leaving });
    match (name.as_str(), request.len()) {
        ("get", 2) => Route::Get,
        ("set", 3) => Route::Set,
        (
            "set" | "setex" | "psetex" | "setnx" | "getset" | "getdel" | "getex" | "append"
            | "incr" | "incrby" | "decr" | "decrby" | "expire" | "pexpire" | "persist" | "hset"
            | "hdel" | "hincrby" | "lpush" | "rpush" | "sadd" | "srem",
            _,
        ) => shared(1, Shape::Scalar),
        ("del" | "unlink" | "mset", _) => shared(ALL, Shape::Scalar),
        (
            "ping" | "echo" | "exists" | "type" | "ttl" | "pttl" | "strlen" | "hget" | "hexists"
            | "llen" | "scard" | "sismember",
            _,
        ) => shared(0, Shape::Scalar),
        ("mget" | "hmget", _) => shared(0, Shape::Values),
        ("info", _) => Route::Local(Local::Info),

        ("manx.begin", 1) => Route::Transaction(Step::Begin(None)),
        ("manx.begin", 2) => match TransactionId::parse(&request[1]) {
            None => refuse("ERR a transaction's id is 32 hexadecimal digits"),
            id => Route::Transaction(Step::Begin(id)),
        },
        // A malformed id names no transaction, so what follows it is refused.
        ("manx.join", _) => Route::Join(
            request.get(1).map(|id| TransactionId::parse(id).unwrap_or_else(TransactionId::random)),
        ),
        ("manx.commit", 1) => Route::Transaction(Step::Commit),
        ("manx.abort", 1) => Route::Transaction(Step::Abort),
        ("multi", _) => Route::Dedicated(Expect::Multi),
        ("exec", _) | ("discard", 1) => Route::Dedicated(Expect::EndOfMulti),
        ("watch", _) => Route::Dedicated(Expect::Watch),
        ("unwatch", _) => Route::Dedicated(Expect::Unwatch),
        (
            "blpop" | "brpop" | "blmove" | "brpoplpush" | "blmpop" | "bzpopmin" | "bzpopmax"
            | "bzmpop" | "xread" | "xreadgroup",
            _,
        ) => Route::Dedicated(Expect::Blocking),
        ("himport", _) => Route::Dedicated(Expect::Lasting),
        ("wait" | "waitaof", _) => Route::Local(Local::Wait),

        ("publish" | "spublish", _) => Route::Publish,
        ("subscribe", _) => subscription(Topic::Channel, false),
        ("psubscribe", _) => subscription(Topic::Pattern, false),
        ("ssubscribe", _) => subscription(Topic::Shard, false),
        ("unsubscribe", _) => subscription(Topic::Channel, true),
        ("punsubscribe", _) => subscription(Topic::Pattern, true),
        ("sunsubscribe", _) => subscription(Topic::Shard, true),

        ("auth", _) => Route::Local(Local::Auth),
        ("hello", _) => Route::Local(Local::Hello),
        ("quit", _) => Route::Local(Local::Quit),
        ("reset", 1) => Route::Local(Local::Reset),
        ("select", 2) if request[1] == "0" => Route::Local(Local::SelectOwn),
        ("select", 2) => NO_SUCH_DATABASE,
        (name @ ("reset" | "select"), _) => Route::Local(Local::Refuse(wrong_arity(name))),
        ("flushall", _) => {
            request[0] = Bytes::from_static(b"FLUSHDB");
            Route::Dedicated(Expect::Plain)
        }
        ("copy", _) => copy(request),
        (name @ ("client" | "script" | "pubsub" | "memory"), 2..) => {
            subcommand(name, request, is_first_namespace)
        }
        (name @ ("function" | "fcall" | "fcall_ro"), _) if !is_first_namespace => {
            refuse(&format!("NOPERM '{name}' is available only to the first namespace"))
        }
        (
            name @ ("swapdb" | "move" | "migrate" | "acl" | "config" | "debug" | "monitor"
            | "module" | "cluster" | "shutdown" | "save" | "bgsave" | "bgrewriteaof"
            | "lastsave" | "slowlog" | "commandlog" | "latency" | "sync" | "psync"
            | "replconf" | "replicaof" | "slaveof" | "failover" | "role" | "pfdebug"
            | "pfselftest"),
            _,
        ) => forbid(&format!("'{name}'")),
        _ if has_nul(&request[..1]) => refuse("ERR unknown command"),
        _ => Route::Dedicated(Expect::Plain),
    }
}

fn subcommand(command: &str, request: &Request, is_first_namespace: bool) -> Route {
    let name = Name::of(request.get(1));
    let has_option =
        |option: &str| request[2..].iter().any(|word| word.eq_ignore_ascii_case(option.as_bytes()));
    match (command, name.as_str(), request.len()) {
        _ if has_nul(&request[1..2]) => refuse("ERR unknown subcommand"),
        ("client", "setname", 3) => Route::Local(Local::SetName),
        ("client", "getname", 2) => Route::Local(Local::GetName),
        ("client", "reply", 3) => Route::Local(Local::Reply),
        ("client", "setinfo", _) => Route::Shared { keys: 0, shape: Shape::Scalar },
        // Clients try this at every connection. It would send them to Redis's own address.
        ("client", "maint_notifications", _) => {
            refuse("ERR unknown subcommand 'MAINT_NOTIFICATIONS'. Try CLIENT HELP.")
        }
        // These would name every namespace's keys, or write to another client's connection.
        ("client", "tracking", _)
            if has_option("bcast") || has_option("redirect") || has_nul(request) =>
        {
            forbid("tracking with BCAST or REDIRECT")
        }
        // Redis tracks a key by its name alone, and so tells of writes to it in any database.
        ("client", "tracking", _) if !is_first_namespace => {
            refuse("NOPERM 'client|tracking' is available only to the first namespace")
        }
        ("client", "tracking" | "no-touch", _) => Route::Dedicated(Expect::Lasting),
        ("client", "list" | "kill" | "pause" | "unpause" | "unblock" | "no-evict", _)
        | ("memory", "stats" | "doctor" | "malloc-stats" | "purge", _)
        | ("pubsub", "numpat", _)
        | ("script", "kill" | "debug" | "show", _) => {
            forbid(&format!("'{command}|{}'", name.as_str()))
        }
        ("script", "flush", _) if !is_first_namespace => {
            refuse("NOPERM 'script|flush' is available only to the first namespace")
        }
        ("pubsub", "channels" | "numsub" | "shardchannels" | "shardnumsub", _) => {
            Route::Local(Local::ListChannels)
        }
        _ => Route::Dedicated(Expect::Plain),
    }
}

/// An ACL cannot allow COPY without its DB option, so a script stands in for it.
fn copy(request: &mut Request) -> Route {
    let [_, source, destination, options @ ..] = request.as_slice() else {
        return Route::Local(Local::Refuse(wrong_arity("copy")));
    };
    let (mut options, mut mode) = (options.iter(), "keep");
    while let Some(option) = options.next() {
        match Name::of(Some(option)).as_str() {
            "replace" => mode = "replace",
            "db" => match options.next() {
                Some(database) if database == "0" => {}
                Some(_) => return NO_SUCH_DATABASE,
                None => return SYNTAX_ERROR,
            },
            _ => return SYNTAX_ERROR,
        }
    }
    let script = COPY_SCRIPT.as_bytes();
    *request = resp::request(&[b"EVAL", script, b"2", source, destination, mode.as_bytes()]);
    Route::Dedicated(Expect::Plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_commands_never_choose_another_database() {
        let seeds =
            ["SELECT 0", "COPY a b DB 0 REPLACE", "SET a 1 EX 5", "CLIENT SETNAME a", "MSET a 1"];
        manx_mutate::text(&seeds, |text| {
            let mut request = resp::request(&Vec::from_iter(text.split(' ').map(str::as_bytes)));
            let is_sent = !matches!(route(&mut request, false), Route::Local(_));
            let name = Name::of(request.first());
            assert!(!is_sent || !["select", "move", "swapdb"].contains(&name.as_str()));
            true
        });
    }
}
