//! Results of pure actions, kept within a bound. The least recently used go first.

use std::sync::Arc;

use bytes::Bytes;
use faas_types::deployed::Deployed;
use faas_types::source::Instance;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

/// What an entry takes besides its result.
const ENTRY_BYTES: usize = 192;

/// The instance is part of the key, so a changed action finds none of its old results.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Key(Instance, [u8; 32]);

impl Key {
    pub(super) fn of(action: &Deployed, payload: &[u8]) -> Self {
        Self(action.instance(), Sha256::digest(payload).into())
    }
}

#[derive(Debug, Default)]
struct Table {
    results: LinkedHashMap<Key, (Arc<Deployed>, Bytes)>,
    bytes: usize,
}

#[derive(Debug)]
pub struct Memo {
    max_bytes: usize,
    table: Mutex<Table>,
}

impl Memo {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, table: Mutex::default() }
    }

    pub(super) fn get(&self, key: Key) -> Option<Bytes> {
        self.table.lock().results.to_back(&key).map(|(_, result)| result.clone())
    }

    pub(super) fn insert(&self, key: Key, action: &Arc<Deployed>, result: &Bytes) {
        let mut table = self.table.lock();
        let size = ENTRY_BYTES + result.len();
        if size > self.max_bytes || action.is_superseded() || table.results.contains_key(&key) {
            return;
        }
        table.results.insert(key, (Arc::clone(action), result.clone()));
        table.bytes += size;
        while table.bytes > self.max_bytes {
            let (_, (_, oldest)) = table.results.pop_front().expect("bytes are those of entries");
            table.bytes -= ENTRY_BYTES + oldest.len();
        }
    }

    /// Frees the results of actions that have been changed or deleted.
    pub fn drop_outdated(&self) {
        let Table { results, bytes } = &mut *self.table.lock();
        results.retain(|_, (action, result)| {
            let is_current = !action.is_superseded();
            *bytes -= if is_current { 0 } else { ENTRY_BYTES + result.len() };
            is_current
        });
    }

    pub fn bytes(&self) -> usize {
        self.table.lock().bytes
    }
}
