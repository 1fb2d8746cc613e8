//! What functions answered to each input, and whom they called, within a bound. These are only
//! guesses; [`Memo`](super::memo::Memo) has what is certain.

use bytes::Bytes;
use faas_types::deployed::Deployed;
use faas_types::json::is_same;
use faas_workflow::answer::Answer;
use faas_workflow::predictor::{Callee, Callees};
use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::memo::Key;

const ENTRY_BYTES: usize = 192;
/// The prior that a call recurs: likely with the same input, and less so with another.
const SAME_INPUT_CHANCE: f32 = 0.75;
const ANY_INPUT_CHANCE: f32 = 0.35;
/// No real payload is empty. As a key this means any input, and as a payload the caller's own.
const ANY: &[u8] = b"";

#[derive(Debug, Default)]
struct Entry {
    answer: Option<Answer>,
    callees: Option<Callees>,
}

impl Entry {
    fn size_bytes(&self) -> usize {
        ENTRY_BYTES
            + self.answer.as_ref().map_or(0, |it| it.result.len())
            + self.callees.as_ref().map_or(0, Callees::size_bytes)
    }
}

#[derive(Debug)]
pub(super) struct RecentCalls {
    max_bytes: usize,
    /// The entries, least recently changed first, and their total size in bytes.
    table: Mutex<(LinkedHashMap<Key, Entry>, usize)>,
}

impl RecentCalls {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, table: Mutex::default() }
    }

    fn change(&self, key: Key, change: impl FnOnce(&mut Entry)) {
        let (entries, bytes) = &mut *self.table.lock();
        let mut entry =
            entries.remove(&key).inspect(|old| *bytes -= old.size_bytes()).unwrap_or_default();
        change(&mut entry);
        *bytes += entry.size_bytes();
        entries.insert(key, entry);
        while *bytes > self.max_bytes {
            *bytes -= entries.pop_front().map_or(*bytes, |(_, oldest)| oldest.size_bytes());
        }
    }

    pub(super) fn answer(&self, key: Key) -> Option<Answer> {
        self.table.lock().0.get(&key)?.answer.clone()
    }

    /// Returns the answer that this one replaces.
    pub(super) fn note_answer(&self, key: Key, answer: Answer) -> Option<Answer> {
        let mut earlier = None;
        self.change(key, |entry| earlier = entry.answer.replace(answer));
        earlier
    }

    fn callees_by(&self, key: Key) -> Option<Vec<Callee>> {
        self.table.lock().0.get(&key)?.callees.as_ref().map(Callees::likely)
    }

    pub(super) fn callees(&self, caller: &Deployed, input: &Bytes) -> Vec<Callee> {
        let Some(usual) = self.callees_by(Key::of(caller, ANY)) else { return Vec::new() };
        let own =
            |(name, payload): Callee| (name, if payload == ANY { input.clone() } else { payload });
        self.callees_by(Key::of(caller, input))
            .unwrap_or_else(|| usual.into_iter().map(own).collect())
    }

    pub(super) fn note_calls(&self, caller: &Deployed, input: &Bytes, calls: Vec<Callee>) {
        let any = Key::of(caller, ANY);
        if calls.is_empty() && self.callees_by(any).is_none() {
            return;
        }
        let general = |(name, payload): &Callee| {
            (name.clone(), if is_same(payload, input) { Bytes::new() } else { payload.clone() })
        };
        let usual = calls.iter().map(general).collect();
        self.change(any, |it| it.callees.get_or_insert_default().learn(usual, ANY_INPUT_CHANCE));
        self.change(Key::of(caller, input), |it| {
            it.callees.get_or_insert_default().learn(calls, SAME_INPUT_CHANCE)
        });
    }
}
