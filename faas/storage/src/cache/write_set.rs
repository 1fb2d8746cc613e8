//! Which cached keys a command can write, and which reads the cache can answer.
//!
//! Only strings and hashes that exist are cached. So a command for lists, sets, sorted sets or
//! streams cannot change a cached key, unless it replaces one: on any other type it fails.

use bytes::Bytes;

use crate::resp::Name;

/// A command with more keys is treated as one that could write any.
const MAX_KEYS: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(crate) enum WriteSet {
    #[default]
    Nothing,
    Keys(Vec<Bytes>),
    /// A script, or a command that is not known here.
    Anything,
}

impl WriteSet {
    pub(crate) fn of_keys<'a>(keys: impl IntoIterator<Item = &'a Bytes>) -> Self {
        // Copies, as a slice would keep a connection's buffer alive.
        let copies = keys.into_iter().take(MAX_KEYS + 1).map(|key| Bytes::copy_from_slice(key));
        Self::Nothing.and(Self::Keys(copies.collect()))
    }

    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Anything, _) | (_, Self::Anything) => Self::Anything,
            (Self::Keys(mut keys), Self::Keys(more)) => {
                keys.extend(more);
                Self::Nothing.and(Self::Keys(keys))
            }
            (_, Self::Keys(keys)) if keys.len() > MAX_KEYS => Self::Anything,
            (own, Self::Keys(keys)) if keys.is_empty() => own,
            (only, Self::Nothing) | (Self::Nothing, only) => only,
        }
    }

    pub(crate) fn of(request: &[Bytes]) -> Self {
        let (name, rest) = (Name::of(request.first()), request.get(1..).unwrap_or_default());
        let first = |count| Self::of_keys(rest.iter().take(count));
        let has = |word: &[u8]| rest.iter().any(|it| it.eq_ignore_ascii_case(word));
        match name.as_str() {
            "set" | "setex" | "psetex" | "setnx" | "getset" | "getdel" | "getex" | "append"
            | "setrange" | "setbit" | "bitfield" | "incr" | "incrby" | "incrbyfloat" | "decr"
            | "decrby" | "pfadd" | "expire" | "pexpire" | "expireat" | "pexpireat" | "persist"
            | "restore" | "hset" | "hmset" | "hsetnx" | "hdel" | "hincrby" | "hincrbyfloat"
            | "hexpire" | "hpexpire" | "hexpireat" | "hpexpireat" | "hpersist" | "hsetex"
            | "hgetex" | "hgetdel" | "sdiffstore" | "sinterstore" | "sunionstore"
            | "zdiffstore" | "zinterstore" | "zunionstore" | "zrangestore" | "geosearchstore" => {
                first(1)
            }
            "rename" | "renamenx" | "bitop" => first(2),
            // A HyperLogLog is a string, in which a count is kept.
            "del" | "unlink" | "pfcount" | "pfmerge" => first(usize::MAX),
            "mset" | "msetnx" => Self::of_keys(rest.iter().step_by(2)),
            "sort" | "georadius" | "georadiusbymember" if has(b"store") || has(b"storedist") => {
                Self::Anything
            }
            name if writes_no_cached_key(name) => Self::Nothing,
            _ => Self::Anything,
        }
    }
}

#[rustfmt::skip]
fn writes_no_cached_key(name: &str) -> bool {
    matches!(name,
        "get" | "mget" | "getrange" | "substr" | "strlen" | "lcs" | "getbit" | "bitcount" | "bitpos"
        | "bitfield_ro" | "hget" | "hmget" | "hgetall" | "hkeys" | "hvals" | "hlen" | "hexists"
        | "hstrlen" | "hrandfield" | "hscan" | "httl" | "hpttl" | "hexpiretime" | "hpexpiretime"
        | "exists" | "type" | "ttl" | "pttl" | "expiretime" | "pexpiretime" | "keys" | "scan"
        | "randomkey" | "dbsize" | "dump" | "touch" | "object" | "memory" | "sort" | "sort_ro"
        | "ping" | "echo" | "info" | "time" | "hello" | "client" | "command" | "script" | "function"
        | "eval_ro" | "evalsha_ro" | "fcall_ro" | "publish" | "spublish" | "pubsub" | "lolwut"
        | "multi" | "exec" | "discard" | "watch" | "unwatch"
        | "lpush" | "rpush" | "lpushx" | "rpushx" | "lpop" | "rpop" | "lmpop" | "llen" | "lrange"
        | "lindex" | "linsert" | "lset" | "lrem" | "ltrim" | "lpos" | "lmove" | "rpoplpush"
        | "blpop" | "brpop" | "blmpop" | "blmove" | "brpoplpush"
        | "sadd" | "srem" | "spop" | "smove" | "scard" | "sismember" | "smismember" | "smembers"
        | "srandmember" | "sscan" | "sdiff" | "sinter" | "sintercard" | "sunion"
        | "zadd" | "zincrby" | "zrem" | "zremrangebyrank" | "zremrangebyscore" | "zremrangebylex"
        | "zpopmin" | "zpopmax" | "zmpop" | "bzpopmin" | "bzpopmax" | "bzmpop" | "zcard" | "zcount"
        | "zlexcount" | "zscore" | "zmscore" | "zrank" | "zrevrank" | "zrange" | "zrevrange"
        | "zrangebyscore" | "zrevrangebyscore" | "zrangebylex" | "zrevrangebylex" | "zrandmember"
        | "zscan" | "zdiff" | "zinter" | "zintercard" | "zunion"
        | "geoadd" | "geopos" | "geodist" | "geohash" | "geosearch" | "georadius" | "georadius_ro"
        | "georadiusbymember" | "georadiusbymember_ro"
        | "xadd" | "xdel" | "xtrim" | "xlen" | "xrange" | "xrevrange" | "xread" | "xreadgroup"
        | "xack" | "xclaim" | "xautoclaim" | "xpending" | "xgroup" | "xinfo" | "xsetid")
}

/// A read of one key that the cache can answer.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) enum Read {
    String,
    Field(Bytes),
    Hash,
}

impl Read {
    pub(super) fn of(request: &[Bytes]) -> Option<(&Bytes, Self)> {
        match (Name::of(request.first()).as_str(), request) {
            ("get", [_, key]) => Some((key, Self::String)),
            ("hget", [_, key, field]) => Some((key, Self::Field(Bytes::copy_from_slice(field)))),
            ("hgetall", [_, key]) => Some((key, Self::Hash)),
            _ => None,
        }
    }

    pub(super) fn request(&self, key: &Bytes) -> Vec<Bytes> {
        match self {
            Self::String => vec!["GET".into(), key.clone()],
            Self::Field(field) => vec!["HGET".into(), key.clone(), field.clone()],
            Self::Hash => vec!["HGETALL".into(), key.clone()],
        }
    }

    pub(super) fn bytes(&self) -> usize {
        if let Self::Field(field) = self { field.len() } else { 0 }
    }
}
