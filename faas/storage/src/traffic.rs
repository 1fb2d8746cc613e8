//! Samples of the keys that each action reads and writes, for placing actions together.

use std::collections::HashMap;

use manx_policy::placement::Traffic;

const MAX_ACTIONS: usize = 256;

/// The window in progress and the one before, each with its number.
#[derive(Debug, Default)]
pub struct Windows([(u64, HashMap<u64, Traffic>); 2]);

impl Windows {
    pub(crate) fn note(&mut self, window: u64, action: u64, key: u64, is_write: bool) {
        let (number, actions) = &mut self.0[usize::from(window % 2 == 1)];
        if std::mem::replace(number, window) != window {
            actions.clear();
        }
        if actions.len() < MAX_ACTIONS || actions.contains_key(&action) {
            let Traffic { written, read } = actions.entry(action).or_default();
            if is_write { written.add(key) } else { read.add(key) }
        }
    }

    pub fn of(&self, window: u64) -> HashMap<u64, Traffic> {
        let found = self.0.iter().find(|(number, _)| *number == window);
        found.map(|(_, actions)| actions.clone()).unwrap_or_default()
    }
}
