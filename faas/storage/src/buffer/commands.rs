//! The commands that can be buffered, each expressed as reads and writes of single values.
//!
//! Whatever Redis would answer with an error is left to Redis, so a buffered write cannot fail.

use bytes::Bytes;

use super::effects::{ONE, Query, ZERO};
use crate::resp::{self, NIL, Name, OK, Request, Shape};

const MAX_WORDS: usize = 256;
/// Far below the longest lifetime that Redis accepts, in seconds or in milliseconds.
const MAX_LIFETIME: i64 = 1 << 40;

/// Why a command cannot run in the buffer yet.
pub(super) enum Blocked {
    /// Redis must first answer this query.
    Fetch(Query),
    /// It must wait for the buffer to change, or for the stage's turn.
    Wait,
}

/// The data as one stage sees it.
pub(super) trait View {
    fn read(&mut self, query: Query) -> Result<Bytes, Blocked>;
    fn write(&mut self, query: Query, reply: Bytes);
    fn delete(&mut self, key: &Bytes);
}

/// The reply is in RESP2.
pub(super) struct Executed {
    pub(super) reply: Bytes,
    pub(super) shape: Shape,
    pub(super) is_write: bool,
}

/// Redis accepts only the canonical form of a number, with no `+` or leading zero.
fn number(text: &[u8]) -> Result<i64, Blocked> {
    let number = std::str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
    number.filter(|number| number.to_string().as_bytes() == text).ok_or(Blocked::Wait)
}

fn lifetime(text: &[u8]) -> Result<(), Blocked> {
    (1..MAX_LIFETIME).contains(&number(text)?).then_some(()).ok_or(Blocked::Wait)
}

fn integer(number: impl ToString) -> Bytes {
    format!(":{}\r\n", number.to_string()).into()
}

fn exists(view: &mut impl View, key: &Bytes) -> Result<bool, Blocked> {
    Ok(view.read(Query::new("EXISTS", key, None))? == ONE)
}

fn replace(view: &mut impl View, key: &Bytes, value: &[u8]) -> Bytes {
    view.delete(key);
    view.write(Query::new("GET", key, None), resp::bulk(value));
    OK
}

/// `rest` is the value, and then SET's options.
fn set(view: &mut impl View, key: &Bytes, rest: &[Bytes]) -> Result<Bytes, Blocked> {
    let (value, options) = rest.split_first().ok_or(Blocked::Wait)?;
    let (mut options, mut must_exist, mut has_lifetime) = (options.iter(), None, false);
    while let Some(option) = options.next() {
        match Name::of(Some(option)).as_str() {
            word @ ("nx" | "xx") if must_exist.is_none() => must_exist = Some(word == "xx"),
            "ex" | "px" if !std::mem::replace(&mut has_lifetime, true) => {
                lifetime(options.next().ok_or(Blocked::Wait)?)?
            }
            _ => return Err(Blocked::Wait),
        }
    }
    let is_refused = must_exist.is_some() && must_exist != Some(exists(view, key)?);
    Ok(if is_refused { NIL } else { replace(view, key, value) })
}

fn add(view: &mut impl View, query: Query, amount: Option<i64>) -> Result<Bytes, Blocked> {
    let old = view.read(query.clone())?;
    let old = if old == NIL { 0 } else { number(resp::bulk_text(&old).ok_or(Blocked::Wait)?)? };
    let new = amount.and_then(|amount| old.checked_add(amount)).ok_or(Blocked::Wait)?;
    view.write(query, resp::bulk(new.to_string().as_bytes()));
    Ok(integer(new))
}

/// An integer reply that counts the items for which `test` is true.
fn count<T>(
    items: impl IntoIterator<Item = T>,
    mut test: impl FnMut(T) -> Result<bool, Blocked>,
) -> Result<Bytes, Blocked> {
    items.into_iter().map(|item| test(item).map(usize::from)).sum::<Result<usize, _>>().map(integer)
}

fn read_each(view: &mut impl View, queries: impl Iterator<Item = Query>) -> Result<Bytes, Blocked> {
    let replies: Result<Vec<_>, _> = queries.map(|query| view.read(query)).collect();
    Ok(resp::aggregate(b'*', &replies?))
}

/// `all` is the command's arguments. There is at least one.
fn write(view: &mut impl View, name: &str, all: &[Bytes]) -> Result<Bytes, Blocked> {
    let (key, rest) = (&all[0], &all[1..]);
    let get = || Query::new("GET", key, None);
    match (name, rest) {
        ("set", _) => set(view, key, rest),
        ("setex" | "psetex", [time, value]) => lifetime(time).map(|()| replace(view, key, value)),
        ("setnx", [_]) if exists(view, key)? => Ok(ZERO),
        ("setnx", [value]) => Ok((replace(view, key, value), ONE).1),
        ("mset", _) if all.len() % 2 == 0 => {
            Ok(all.chunks(2).fold(OK, |_, pair| replace(view, &pair[0], &pair[1])))
        }
        ("del" | "unlink", _) => count(all, |key| exists(view, key).inspect(|_| view.delete(key))),
        ("incr", []) => add(view, get(), Some(1)),
        ("decr", []) => add(view, get(), Some(-1)),
        ("incrby", [amount]) => add(view, get(), Some(number(amount)?)),
        ("decrby", [amount]) => add(view, get(), number(amount)?.checked_neg()),
        ("hincrby", [field, amount]) => {
            add(view, Query::new("HGET", key, Some(field)), Some(number(amount)?))
        }
        ("append", [more]) => {
            let old = view.read(get())?;
            let new = [resp::bulk_text(&old).unwrap_or_default(), more].concat();
            view.write(get(), resp::bulk(&new));
            Ok(integer(new.len()))
        }
        ("expire" | "pexpire", [time]) => {
            lifetime(time).and_then(|()| count([key], |key| exists(view, key)))
        }
        ("hset", [_, _, ..]) if rest.len() % 2 == 0 => count(rest.chunks(2), |pair| {
            let query = Query::new("HGET", key, Some(&pair[0]));
            let is_new = view.read(query.clone())? == NIL;
            view.write(query, resp::bulk(&pair[1]));
            Ok(is_new)
        }),
        ("sadd", [_, ..]) => count(rest, |member| {
            let query = Query::new("SISMEMBER", key, Some(member));
            let is_new = view.read(query.clone())? == ZERO;
            view.write(query, ONE);
            Ok(is_new)
        }),
        ("lpush" | "rpush", [_, ..]) => {
            let query = Query::new("LLEN", key, None);
            let old = resp::integer(&view.read(query.clone())?).ok_or(Blocked::Wait)?;
            let length = integer(old.unsigned_abs() + rest.len() as u64);
            view.write(query, length.clone());
            Ok(length)
        }
        _ => Err(Blocked::Wait),
    }
}

pub(super) fn run(view: &mut impl View, request: &Request) -> Result<Executed, Blocked> {
    let (name, all) = (Name::of(request.first()), &request[1..]);
    let Some((key, rest)) = all.split_first().filter(|_| request.len() <= MAX_WORDS) else {
        return Err(Blocked::Wait);
    };
    let get = |key| Query::new("GET", key, None);
    let hget = |field| Query::new("HGET", key, Some(field));
    let has_scores = || rest.iter().any(|word| word.eq_ignore_ascii_case(b"withscores"));
    let (reply, shape) = match (name.as_str(), rest) {
        ("get", []) => (view.read(get(key)), Shape::Scalar),
        ("llen", []) => (view.read(Query::new("LLEN", key, None)), Shape::Scalar),
        ("hget", [field]) => (view.read(hget(field)), Shape::Scalar),
        ("sismember", [member]) => {
            (view.read(Query::new("SISMEMBER", key, Some(member))), Shape::Scalar)
        }
        ("exists", _) => (count(all, |key| exists(view, key)), Shape::Scalar),
        ("mget", _) => (read_each(view, all.iter().map(get)), Shape::Values),
        ("hmget", [_, ..]) => (read_each(view, rest.iter().map(hget)), Shape::Values),
        (
            "strlen" | "getrange" | "type" | "hlen" | "hexists" | "lindex" | "scard" | "zcard"
            | "zcount",
            _,
        ) => (view.read(Query::whole(request)), Shape::Scalar),
        ("hkeys" | "hvals" | "lrange" | "zrange" | "zrevrange" | "zrangebyscore", _)
            if !has_scores() =>
        {
            (view.read(Query::whole(request)), Shape::Values)
        }
        ("hgetall", []) => (view.read(Query::whole(request)), Shape::Aggregate(b'%')),
        ("smembers", []) => (view.read(Query::whole(request)), Shape::Aggregate(b'~')),
        (name, _) => {
            let reply = write(view, name, all)?;
            return Ok(Executed { reply, shape: Shape::Scalar, is_write: true });
        }
    };
    Ok(Executed { reply: reply?, shape, is_write: false })
}
