//! Decides what a shared link sends, when, and whom each reply answers. It does no I/O.
//!
//! Commands gather into groups, and Redis runs the groups in order. A command may enter an earlier
//! group than the last, or join a read already sent, only if that neither puts it before its own
//! client's previous command nor passes another command on its key.

mod pace;

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use self::pace::Pace;
use crate::resp::{self, NIL, Request};

const MAX_VECTOR_KEYS: usize = 256;
const MAX_VECTOR_BYTES: usize = 1 << 20;
const GET: Bytes = Bytes::from_static(b"GET");
const MGET: Bytes = Bytes::from_static(b"MGET");

/// A command's place in the order that Redis runs them in.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Position {
    group: u64,
    /// Among the group's reads, which may leave as several commands.
    place: usize,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Answer {
    /// Redis's reply, in RESP2.
    Reply(Bytes),
    /// An MGET found no string, and the check that followed found this one. It is the answer unless
    /// the client has later commands under way, which may have run first; then nil is.
    Overtaken(Bytes),
}

/// Counts for the metrics, since they were last taken.
#[derive(Debug, Default)]
pub struct Stats {
    pub reads: u64,
    pub reads_combined: u64,
    pub reads_sent: u64,
    pub vectors: u64,
}

type ReadId = u64;

#[derive(Debug)]
struct Read<W> {
    key: Bytes,
    position: Position,
    waiters: Vec<W>,
    stage: Stage,
    /// How many fences there had been when it was sent.
    fences: Option<u64>,
}

/// MGET says nil where GET says WRONGTYPE, so each nil is checked with a GET, which must reach
/// Redis before any later write of the key does.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Stage {
    Gathering,
    Single,
    InVector,
    Checking,
}

#[derive(Debug)]
enum Group<W> {
    Reads(Vec<ReadId>),
    Writes { pairs: Vec<Bytes>, bytes: usize, waiters: Vec<W> },
    Other(Request, W),
}

#[derive(Debug)]
enum Sent<W> {
    Get(ReadId),
    Vector(Vec<ReadId>),
    Check(ReadId),
    Plain(Vec<W>),
    Heartbeat,
}

/// `W` stands for whoever waits for an answer.
#[derive(Debug)]
pub struct Combiner<W> {
    reads: FxHashMap<ReadId, Read<W>>,
    last_read: ReadId,
    /// The unanswered reads of each key that no write has followed, oldest first.
    joinable: HashMap<Bytes, Vec<ReadId>>,
    /// Reads in an MGET that still need a GET of their own; see [`Stage`].
    checks: Vec<ReadId>,
    gathered: Vec<Group<W>>,
    groups_sent: u64,
    /// The groups that may still grow, as indexes of `gathered`.
    open_reads: Option<usize>,
    open_writes: Option<usize>,
    /// Keys written by groups after the open reads.
    written: HashSet<Bytes>,
    sent: VecDeque<(Sent<W>, Duration)>,
    fences: u64,
    pace: Pace,
    pub stats: Stats,
}

impl<W> Default for Combiner<W> {
    fn default() -> Self {
        Self {
            reads: FxHashMap::default(),
            last_read: 0,
            joinable: HashMap::new(),
            checks: Vec::new(),
            gathered: Vec::new(),
            groups_sent: 0,
            open_reads: None,
            open_writes: None,
            written: HashSet::new(),
            sent: VecDeque::new(),
            fences: 0,
            pace: Pace::default(),
            stats: Stats::default(),
        }
    }
}

impl<W> Combiner<W> {
    /// `after` is the position of the client's previous command. Returns this one's.
    pub fn get(&mut self, key: Bytes, after: Position, waiter: W) -> Position {
        self.stats.reads += 1;
        let latest = self.joinable.get(&key).and_then(|ids| self.reads.get_mut(ids.last()?));
        let is_fresh = |read: &Read<W>| read.fences.is_none_or(|fences| fences == self.fences);
        if let Some(read) = latest.filter(|read| read.position >= after && is_fresh(read)) {
            read.waiters.push(waiter);
            self.stats.reads_combined += 1;
            return read.position;
        }
        let open = self.open_reads.filter(|&index| self.position(index).group >= after.group);
        let index = open.filter(|_| !self.written.contains(&key)).unwrap_or_else(|| {
            self.written.clear();
            self.gather(Group::Reads(Vec::new()))
        });
        self.last_read += 1;
        let mut position = self.position(index);
        if let Group::Reads(ids) = &mut self.gathered[index] {
            position.place = ids.len();
            ids.push(self.last_read);
            self.open_reads = (ids.len() < MAX_VECTOR_KEYS).then_some(index);
        }
        self.joinable.entry(key.clone()).or_default().push(self.last_read);
        let read =
            Read { key, position, waiters: vec![waiter], stage: Stage::Gathering, fences: None };
        self.reads.insert(self.last_read, read);
        position
    }

    pub fn set(&mut self, key: Bytes, value: Bytes, after: Position, waiter: W) -> Position {
        let after = after.max(self.before_write(&key));
        let open = self.open_writes.filter(|&index| self.position(index).group >= after.group);
        let index = open.unwrap_or_else(|| {
            self.gather(Group::Writes { pairs: Vec::new(), bytes: 0, waiters: Vec::new() })
        });
        if self.open_reads.is_some_and(|reads| reads < index) {
            self.written.insert(key.clone());
        }
        if let Group::Writes { pairs, bytes, waiters } = &mut self.gathered[index] {
            *bytes += key.len() + value.len();
            pairs.extend([key, value]);
            waiters.push(waiter);
            let has_room = waiters.len() < MAX_VECTOR_KEYS && *bytes < MAX_VECTOR_BYTES;
            self.open_writes = has_room.then_some(index);
        }
        self.position(index)
    }

    /// Any other command. It may write the keys among its first `keys` arguments.
    pub fn other(&mut self, request: Request, keys: usize, waiter: W) -> Position {
        for key in request.iter().skip(1).take(keys) {
            self.before_write(key);
        }
        (self.open_reads, self.open_writes) = (None, None);
        let index = self.gather(Group::Other(request, waiter));
        self.position(index)
    }

    /// Keeps later reads from joining those in flight. Call it when a client has heard from Redis
    /// on another connection, as it may then know of a newer value than those reads will return.
    pub fn fence(&mut self) {
        self.fences += 1;
    }

    /// When to call [`Self::flush`], if there is anything to send.
    pub fn due(&self) -> Option<Duration> {
        let is_busy = !matches!(self.sent.back(), None | Some((Sent::Heartbeat, _)));
        self.has_unsent().then(|| if is_busy { self.pace.window_end() } else { Duration::ZERO })
    }

    pub fn has_unsent(&self) -> bool {
        !self.gathered.is_empty() || !self.checks.is_empty()
    }

    /// When the oldest unanswered command was sent.
    pub fn waiting_since(&self) -> Option<Duration> {
        self.sent.front().map(|&(_, since)| since)
    }

    pub fn flush(&mut self, now: Duration, mut send: impl FnMut(&[Bytes])) {
        for id in std::mem::take(&mut self.checks) {
            if let Some(read) = self.reads.get(&id) {
                send(&[GET, read.key.clone()]);
                self.stats.reads_sent += 1;
                self.sent.push_back((Sent::Check(id), now));
            }
        }
        self.groups_sent += self.gathered.len() as u64;
        for group in std::mem::take(&mut self.gathered) {
            match group {
                Group::Reads(ids) => self.send_reads(&ids, now, &mut send),
                Group::Writes { mut pairs, waiters, .. } => {
                    let is_vector = waiters.len() > 1;
                    pairs.insert(0, Bytes::from_static(if is_vector { b"MSET" } else { b"SET" }));
                    send(&pairs);
                    self.stats.vectors += u64::from(is_vector);
                    self.sent.push_back((Sent::Plain(waiters), now));
                }
                Group::Other(request, waiter) => {
                    send(&request);
                    self.sent.push_back((Sent::Plain(vec![waiter]), now));
                }
            }
        }
        (self.open_reads, self.open_writes) = (None, None);
        self.pace.sent(now);
    }

    /// Sends a PING, unless a reply is due anyway.
    pub fn heartbeat(&mut self, now: Duration, send: impl FnOnce(&[Bytes])) {
        if self.sent.is_empty() {
            send(&[Bytes::from_static(b"PING")]);
            self.sent.push_back((Sent::Heartbeat, now));
        }
    }

    /// Takes Redis's next reply. False if none was due.
    pub fn receive(&mut self, reply: Bytes, now: Duration, answer: impl Fn(W, Answer)) -> bool {
        let Some((sent, since)) = self.sent.pop_front() else { return false };
        self.pace.answered(now.saturating_sub(since));
        let tell = |waiters: Vec<W>, what: Answer| {
            waiters.into_iter().for_each(|waiter| answer(waiter, what.clone()));
        };
        match sent {
            Sent::Heartbeat => {}
            Sent::Plain(waiters) => tell(waiters, Answer::Reply(reply)),
            Sent::Get(id) => {
                self.pace.found(reply != NIL);
                tell(self.finish(id), Answer::Reply(reply));
            }
            Sent::Check(id) if reply == NIL || resp::is_error(&reply) => {
                tell(self.finish(id), Answer::Reply(reply));
            }
            Sent::Check(id) => tell(self.finish(id), Answer::Overtaken(reply)),
            Sent::Vector(ids) => {
                let mut values = resp::elements(&reply).into_iter();
                for id in ids {
                    // An error has no elements, and goes to every reader.
                    let value = values.next().unwrap_or_else(|| reply.clone());
                    self.pace.found(value != NIL);
                    if value == NIL {
                        self.stop_joining(id);
                        self.require_get(id);
                    } else {
                        tell(self.finish(id), Answer::Reply(value));
                    }
                }
            }
        }
        true
    }

    /// Drops every waiter. Positions go on rising, because clients remember theirs.
    pub fn abandon(&mut self) {
        let groups_sent = self.groups_sent + self.gathered.len() as u64;
        *self = Self { groups_sent, stats: std::mem::take(&mut self.stats), ..Self::default() };
    }

    fn position(&self, index: usize) -> Position {
        Position { group: self.groups_sent + index as u64, place: 0 }
    }

    fn gather(&mut self, group: Group<W>) -> usize {
        self.gathered.push(group);
        self.gathered.len() - 1
    }

    fn send_reads(&mut self, ids: &[ReadId], now: Duration, send: &mut impl FnMut(&[Bytes])) {
        let may_merge =
            |id: &ReadId| self.pace.are_misses_rare() && self.reads[id].stage == Stage::Gathering;
        let runs: Vec<&[ReadId]> =
            ids.chunk_by(|id, next| may_merge(id) && may_merge(next)).collect();
        for run in runs {
            let (name, stage, sent) = match run {
                [id] => (GET, Stage::Single, Sent::Get(*id)),
                _ => (MGET, Stage::InVector, Sent::Vector(run.to_vec())),
            };
            let mut words = vec![name];
            for id in run {
                let Some(read) = self.reads.get_mut(id) else { continue };
                (read.stage, read.fences) = (stage, Some(self.fences));
                words.push(read.key.clone());
            }
            send(&words);
            self.stats.reads_sent += run.len() as u64;
            self.stats.vectors += u64::from(stage == Stage::InVector);
            self.sent.push_back((sent, now));
        }
    }

    /// Prepares for a write of `key`. Returns the position of the last read that it must follow.
    fn before_write(&mut self, key: &Bytes) -> Position {
        let ids = self.joinable.remove(key).unwrap_or_default();
        ids.iter().for_each(|&id| self.require_get(id));
        ids.last().and_then(|id| self.reads.get(id)).map(|read| read.position).unwrap_or_default()
    }

    /// Makes sure that a GET decides the read's answer before anything now gathered changes it.
    fn require_get(&mut self, id: ReadId) {
        let Some(read) = self.reads.get_mut(&id) else { return };
        match read.stage {
            Stage::Gathering => read.stage = Stage::Single,
            Stage::InVector => {
                read.stage = Stage::Checking;
                self.checks.push(id);
            }
            Stage::Single | Stage::Checking => {}
        }
    }

    fn stop_joining(&mut self, id: ReadId) {
        let Some(read) = self.reads.get(&id) else { return };
        if let Some(ids) = self.joinable.get_mut(&read.key) {
            ids.retain(|&other| other != id);
            if ids.is_empty() {
                self.joinable.remove(&read.key);
            }
        }
    }

    fn finish(&mut self, id: ReadId) -> Vec<W> {
        self.stop_joining(id);
        self.reads.remove(&id).map(|read| read.waiters).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests;
