//! The coherence protocol: which node may cache each item, and which may write it. It does no I/O.
//!
//! A node asks an item's home for a token, and the home first recalls those that conflict. Values
//! never travel. They go straight to and from Redis, which is safe to read at any time, because no
//! write reaches it while another node could serve a copy.
//!
//! When the members change, every node tells each home what it holds, and homes grant again once
//! all have. So a directory that died with its home is rebuilt, and no cache is emptied.
//! Messages between two nodes must arrive once, and in order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::peers::Incarnation;

/// One epoch's members.
pub(super) trait Domain {
    type Item: Clone + Ord;
    fn epoch(&self) -> i64;
    fn members(&self) -> impl Iterator<Item = Incarnation>;
    /// The member that keeps the item's directory entry.
    fn home(&self, item: &Self::Item) -> Incarnation;
    /// Whether the item stands for all of a namespace's keys. Such an item is never exclusive.
    fn is_whole(item: &Self::Item) -> bool;
}

/// What a token allows its holder. A node with no token may neither cache nor write the item.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(super) enum Mode {
    /// The holder may cache.
    Shared,
    /// The holder may cache and write.
    Exclusive,
    /// The holder may write, as others may, and no node caches.
    Uncached,
}

impl Mode {
    fn is_compatible_with(self, other: Self) -> bool {
        self == other && self != Self::Exclusive
    }
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(super) enum Message<I> {
    Ask(I, Mode),
    Grant(I, Mode),
    /// With what the holder may keep.
    Recall(I, Option<Mode>),
    /// What the sender holds now.
    Hold(I, Option<Mode>),
    /// The sender has reported every token that it holds in this epoch.
    Ready,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(super) struct Envelope<I> {
    pub(super) epoch: i64,
    pub(super) message: Message<I>,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) enum Effect<I> {
    Send(Incarnation, Envelope<I>),
    Readable(I),
    /// The waiting writers may go on. The item has been pinned once for them all.
    Writable(I),
    /// Drop every copy before anything else is done.
    Lost(I),
}

#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
struct Token {
    held: Option<Mode>,
    asked: Option<Mode>,
    is_wanted_for_writing: bool,
    /// Writes under way. A recall waits for them.
    pins: u32,
    /// Set during a recall, to the mode that this node may keep.
    recalled_to: Option<Option<Mode>>,
}

#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
struct DirectoryEntry {
    /// Each with whether it has been recalled.
    holders: Vec<(Incarnation, Mode, bool)>,
    queue: VecDeque<(Incarnation, Mode)>,
}

/// One node's side of the protocol: its tokens, and the directory of the items whose home it is.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) struct Controller<D, I> {
    pub(super) domain: D,
    tokens: BTreeMap<I, Token>,
    directory: BTreeMap<I, DirectoryEntry>,
    /// The members whose `Ready` has not come. Nothing is granted until there are none.
    unready: BTreeSet<Incarnation>,
    /// Messages from an epoch that this node has not reached.
    early: Vec<(Incarnation, Envelope<I>)>,
    pub(super) effects: VecDeque<Effect<I>>,
}

impl<I: Clone + Ord, D: Domain<Item = I>> Controller<D, I> {
    /// Call [`Self::announce`] after this, and after each [`Self::adopt`].
    pub(super) fn new(domain: D) -> Self {
        let (tokens, directory, early, effects) = Default::default();
        Self { unready: domain.members().collect(), domain, tokens, directory, early, effects }
    }

    pub(super) fn adopt(&mut self, domain: D) {
        (self.unready, self.domain) = (domain.members().collect(), domain);
        self.directory.clear();
        let tokens =
            self.tokens.iter().map(|(item, token)| (item.clone(), token.held, token.asked));
        for (item, held, asked) in tokens.collect::<Vec<_>>() {
            let hold = held.map(|_| Message::Hold(item.clone(), held));
            let ask = asked.map(|mode| Message::Ask(item.clone(), mode));
            hold.into_iter().chain(ask).for_each(|message| self.send_home(&item, message));
        }
        for (from, envelope) in std::mem::take(&mut self.early) {
            self.receive(from, envelope);
        }
    }

    /// Sends `Ready`. One member must first have fenced those that have left.
    pub(super) fn announce(&mut self) {
        for to in Vec::from_iter(self.domain.members()) {
            self.send(to, Message::Ready);
        }
    }

    pub(super) fn may_cache(&self, item: &I) -> bool {
        let held = self.tokens.get(item).and_then(|token| token.held);
        matches!(held, Some(Mode::Shared | Mode::Exclusive))
    }

    pub(super) fn is_uncached(&self, item: &I) -> bool {
        self.tokens.get(item).is_some_and(|token| token.held == Some(Mode::Uncached))
    }

    pub(super) fn tokens(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn want_to_read(&mut self, item: &I) {
        let is_idle = |token: &Token| token.asked.is_none() && token.pins == 0;
        if !self.may_cache(item) && self.tokens.get(item).is_none_or(is_idle) {
            self.ask(item, Mode::Shared);
        }
    }

    /// False if the write must wait for [`Effect::Writable`].
    pub(super) fn pin(&mut self, item: &I) -> bool {
        let token = self.tokens.entry(item.clone()).or_default();
        let is_settled = token.asked.is_none() && token.recalled_to.is_none();
        if is_settled && token.held == Some(Self::writing_mode(item)) {
            token.pins += 1;
            return true;
        }
        token.is_wanted_for_writing = true;
        self.review(item);
        false
    }

    /// Redis has answered the write. If it may not have, only a new incarnation is safe.
    pub(super) fn unpin(&mut self, item: &I) {
        self.tokens.get_mut(item).into_iter().for_each(|token| token.pins -= 1);
        self.review(item);
    }

    pub(super) fn evict(&mut self, item: &I) {
        let token = self.tokens.get_mut(item);
        if let Some(token) = token.filter(|it| it.held.is_some() && it.asked.is_none()) {
            token.recalled_to = Some(None);
            self.review(item);
        }
    }

    pub(super) fn receive(&mut self, from: Incarnation, envelope: Envelope<I>) {
        if envelope.epoch != self.domain.epoch() {
            let is_early = envelope.epoch > self.domain.epoch();
            return self.early.extend(is_early.then_some((from, envelope)));
        }
        match envelope.message {
            Message::Ask(item, mode) => {
                self.directory.entry(item.clone()).or_default().queue.push_back((from, mode));
                self.serve(&item);
            }
            Message::Hold(item, mode) => {
                let holders = &mut self.directory.entry(item.clone()).or_default().holders;
                holders.retain(|&(node, ..)| node != from);
                holders.extend(mode.map(|mode| (from, mode, false)));
                self.serve(&item);
            }
            Message::Ready => {
                if self.unready.remove(&from) && self.unready.is_empty() {
                    let waiting = self.directory.iter().filter(|(_, it)| !it.queue.is_empty());
                    let items: Vec<_> = waiting.map(|(item, _)| item.clone()).collect();
                    items.iter().for_each(|item| self.serve(item));
                }
            }
            Message::Grant(item, mode) => self.accept_grant(item, mode),
            Message::Recall(item, kept) => {
                if let Some(token) = self.tokens.get_mut(&item).filter(|it| it.held.is_some()) {
                    token.recalled_to = Some(kept.filter(|_| token.recalled_to != Some(None)));
                    self.review(&item);
                }
            }
        }
    }

    fn writing_mode(item: &I) -> Mode {
        if D::is_whole(item) { Mode::Uncached } else { Mode::Exclusive }
    }

    fn send(&mut self, to: Incarnation, message: Message<I>) {
        self.effects.push_back(Effect::Send(to, Envelope { epoch: self.domain.epoch(), message }));
    }

    fn send_home(&mut self, item: &I, message: Message<I>) {
        self.send(self.domain.home(item), message);
    }

    fn ask(&mut self, item: &I, mode: Mode) {
        self.tokens.entry(item.clone()).or_default().asked = Some(mode);
        self.send_home(item, Message::Ask(item.clone(), mode));
    }

    fn accept_grant(&mut self, item: I, mode: Mode) {
        let token = self.tokens.entry(item.clone()).or_default();
        (token.held, token.asked) = (Some(mode), None);
        // Pinned at once, so that the write happens however soon the token is recalled.
        let is_for_writing =
            mode == Self::writing_mode(&item) && std::mem::take(&mut token.is_wanted_for_writing);
        token.pins += u32::from(is_for_writing);
        self.effects.push_back(match mode {
            Mode::Uncached => Effect::Lost(item.clone()),
            _ => Effect::Readable(item.clone()),
        });
        self.effects.extend(is_for_writing.then(|| Effect::Writable(item.clone())));
        self.review(&item);
    }

    /// Gives back what has been recalled, and asks for what a write waits for.
    fn review(&mut self, item: &I) {
        let Some(token) = self.tokens.get_mut(item).filter(|token| token.pins == 0) else { return };
        let must_ask = token.is_wanted_for_writing && token.asked.is_none();
        // Others may write as soon as its home has granted it that mode, before it hears so.
        let must_stop_caching = must_ask && D::is_whole(item) && token.held == Some(Mode::Shared);
        let given_back = token.recalled_to.take().or(must_stop_caching.then_some(None));
        token.held = given_back.unwrap_or(token.held);
        if *token == Token::default() {
            self.tokens.remove(item);
        }
        if let Some(kept) = given_back {
            self.effects.extend(kept.is_none().then(|| Effect::Lost(item.clone())));
            self.send_home(item, Message::Hold(item.clone(), kept));
        }
        if must_ask {
            self.ask(item, Self::writing_mode(item));
        }
    }

    /// As the item's home, grants the queued requests in order, and recalls tokens in their way.
    fn serve(&mut self, item: &I) {
        let Some(DirectoryEntry { holders, queue }) = self.directory.get_mut(item) else { return };
        let mut messages = Vec::new();
        while let Some(&(asker, mode)) = queue.front().filter(|_| self.unready.is_empty()) {
            let mut conflicting = holders
                .iter_mut()
                .filter(|it| it.0 != asker && !it.1.is_compatible_with(mode))
                .peekable();
            if conflicting.peek().is_some() {
                for (node, held, is_recalled) in conflicting.filter(|it| !it.2) {
                    let kept = (*held == Mode::Exclusive && mode == Mode::Shared).then_some(mode);
                    messages.push((*node, Message::Recall(item.clone(), kept)));
                    *is_recalled = true;
                }
                break;
            }
            holders.retain(|&(node, ..)| node != asker);
            // A lone reader can then write without asking again.
            let is_lone = holders.is_empty() && queue.len() == 1 && !D::is_whole(item);
            let mode = if is_lone { Mode::Exclusive } else { mode };
            holders.push((asker, mode, false));
            messages.push((asker, Message::Grant(item.clone(), mode)));
            queue.pop_front();
        }
        if holders.is_empty() && queue.is_empty() {
            self.directory.remove(item);
        }
        messages.into_iter().for_each(|(to, message)| self.send(to, message));
    }
}
