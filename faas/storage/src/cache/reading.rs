//! Answers reads from the cache, and starts a fetch for each miss.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use faas_speculation::Turn;
use faas_types::clock;
use tokio::sync::oneshot;

use super::contents::Fill;
use super::protocol::Controller;
use super::write_set::Read;
use super::{Cache, NamespaceCache};
use crate::combiner::Answer;
use crate::resp::{self, Name, Shape};

/// Nothing is served once Redis has been silent for this long, as invalidations may have been lost.
const MAX_SILENCE: Duration = Duration::from_secs(1);
/// Bounds what a node asks for while a home does not answer.
const MAX_TOKENS: usize = 1 << 21;
const MAX_UNSENT_FILLS: usize = 4096;

/// Replies are in RESP2.
pub(crate) enum Found {
    Hit(Bytes, Shape),
    /// The reply is on its way from Redis.
    Coming(oneshot::Receiver<Answer>, Shape),
    /// The caller must ask Redis itself.
    Nothing,
}

impl Cache {
    fn may_serve(&self, space: &NamespaceCache, now: Duration) -> bool {
        space.has_whole_token.get()
            && space.current_at.get().is_some_and(|at| now < at + MAX_SILENCE)
            && self.is_member()
    }

    /// A miss is fetched for next time, and for this caller too if it `may_wait`. `reader` is a
    /// transaction, which is squashed if the key is then written.
    pub(crate) fn read(
        self: &Rc<Self>,
        space: &Rc<NamespaceCache>,
        request: &[Bytes],
        may_wait: bool,
        reader: Option<&Arc<Turn>>,
    ) -> Found {
        if !self.settings.sees_every_write() {
            return Found::Nothing;
        } else if let Some((key, read)) = Read::of(request) {
            return self.read_key(space, key, read, may_wait, reader);
        } else if Name::of(request.first()).as_str() != "mget" || request.len() < 2 {
            return Found::Nothing;
        }
        let each = request[1..].iter().map(|key| {
            match self.read_key(space, key, Read::String, false, None) {
                Found::Hit(reply, _) => Some(reply),
                _ => None,
            }
        });
        let replies: Option<Vec<_>> = Vec::from_iter(each).into_iter().collect();
        replies.map_or(Found::Nothing, |all| Found::Hit(resp::aggregate(b'*', &all), Shape::Values))
    }

    /// Fetches a value for next time, when the read itself must follow its client's other commands.
    pub(crate) fn prefetch(self: &Rc<Self>, space: &Rc<NamespaceCache>, request: &[Bytes]) {
        let read = Read::of(request).filter(|_| self.settings.sees_every_write());
        let (Some((key, read)), now) = (read, clock::monotonic()) else { return };
        space.used.set(now);
        self.counters.cache_misses.inc();
        if space.contents.borrow_mut().find(key).and_then(|entry| entry.value(&read, now)).is_none()
        {
            self.fetch(space, key, read, now);
        }
    }

    fn read_key(
        self: &Rc<Self>,
        space: &Rc<NamespaceCache>,
        key: &Bytes,
        read: Read,
        may_wait: bool,
        reader: Option<&Arc<Turn>>,
    ) -> Found {
        let now = clock::monotonic();
        let shape = if read == Read::Hash { Shape::Aggregate(b'%') } else { Shape::Scalar };
        space.used.set(now);
        let hit = self
            .may_serve(space, now)
            .then(|| space.contents.borrow_mut().touch(key)?.value(&read, now));
        let found = if let Some(reply) = hit.flatten() {
            self.counters.cache_hits.inc();
            Found::Hit(reply, shape)
        } else {
            self.counters.cache_misses.inc();
            let fill = self
                .fetch(space, key, read, now)
                .filter(|_| may_wait && self.may_serve(space, now));
            fill.map_or(Found::Nothing, |fill| {
                let (waiter, answer) = oneshot::channel();
                fill.waiters.borrow_mut().push(waiter);
                Found::Coming(answer, shape)
            })
        };
        if let Some(reader) = reader.filter(|_| !matches!(found, Found::Nothing)) {
            if let Some(entry) = space.contents.borrow_mut().find(key) {
                entry.readers.retain(|earlier| earlier.strong_count() > 0);
                entry.readers.push(Arc::downgrade(reader));
            }
        }
        found
    }

    /// Asks for the tokens and the value. Returns the fill, if this node has the tokens already.
    fn fetch(
        self: &Rc<Self>,
        space: &Rc<NamespaceCache>,
        key: &Bytes,
        read: Read,
        now: Duration,
    ) -> Option<Rc<Fill>> {
        if now < space.paused_until.get() || self.with_controller(Controller::tokens)? >= MAX_TOKENS
        {
            return None;
        }
        space.filler_waker.wake();
        if !space.has_whole_token.get() {
            self.act(|controller| controller.want_to_read(&space.item(None)));
        }
        let key = Bytes::copy_from_slice(key);
        space.contents.borrow_mut().touch(&key)?.want(read.clone());
        self.act(|controller| controller.want_to_read(&space.item(Some(&key))));
        self.fill_or_release(space, &key);
        self.trim(space);
        space.contents.borrow_mut().find(&key)?.fills.iter().find(|fill| fill.read == read).cloned()
    }

    /// Fetches the key's wanted reads, if it may be cached now. Gives back the token of a key that
    /// has no entry.
    pub(super) fn fill_or_release(self: &Rc<Self>, space: &NamespaceCache, key: &Bytes) {
        let item = space.item(Some(key));
        if space.writing.borrow().contains_key(key) {
            return;
        }
        let may_fill = space.has_whole_token.get()
            && space.current_at.get().is_some()
            && space.unsent.borrow().len() < MAX_UNSENT_FILLS
            && self.with_controller(|controller| controller.may_cache(&item)) == Some(true);
        let mut contents = space.contents.borrow_mut();
        let Some(entry) = contents.find(key) else {
            drop(contents);
            self.act(|controller| controller.evict(&item));
            return;
        };
        while let Some(read) = may_fill.then(|| entry.wanted.pop()).flatten() {
            if entry.fills.iter().all(|fill| fill.read != read) {
                let (waiters, has_begun) = Default::default();
                let fill = Rc::new(Fill { key: key.clone(), read, waiters, has_begun });
                entry.fills.push(Rc::clone(&fill));
                space.unsent.borrow_mut().push_back(fill);
                space.filler_waker.wake();
            }
        }
    }
}
