//! A composition's stack of handlers and variables.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::builtin::{Scope, Variables};
use super::value;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) enum Frame {
    Catch(usize),
    Let(Variables),
    Mask,
    /// A branch starts here, and its errors go no further.
    Branch,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Frames(pub(super) Vec<Frame>);

impl Frames {
    /// The places of the frames whose variables can be seen, innermost first.
    fn visible(&self) -> impl Iterator<Item = (usize, &Variables)> {
        let mut masks = 0_usize;
        self.0.iter().enumerate().rev().filter_map(move |(index, frame)| {
            match frame {
                Frame::Let(variables) if masks == 0 => return Some((index, variables)),
                Frame::Let(_) => masks -= 1,
                Frame::Mask => masks += 1,
                _ => {}
            }
            None
        })
    }

    /// Drops frames up to the nearest handler, and returns where that is.
    pub(super) fn unwind(&mut self) -> Option<usize> {
        loop {
            match self.0.pop()? {
                Frame::Catch(place) => return Some(place),
                Frame::Branch => return None,
                _ => {}
            }
        }
    }

    /// Counts masked variables too.
    pub(super) fn variable_count(&self) -> usize {
        let count = |frame: &Frame| if let Frame::Let(all) = frame { all.len() } else { 0 };
        self.0.iter().map(count).sum()
    }

    /// Every variable that can be seen, as an object.
    pub(super) fn variables(&self) -> Bytes {
        let mut all = BTreeMap::new();
        for (name, value) in self.visible().flat_map(|(_, variables)| variables) {
            all.entry(&**name).or_insert(Some(&**value));
        }
        value::object(all)
    }
}

impl Scope for Frames {
    fn get(&self, name: &str) -> Option<Bytes> {
        let mut all = self.visible().flat_map(|(_, variables)| variables);
        all.find(|(own, _)| **own == *name).map(|(_, value)| value.clone())
    }

    fn set(&mut self, name: &str, value: Bytes) {
        let position = |variables: &Variables| variables.iter().position(|(own, _)| **own == *name);
        let found = self.visible().find_map(|(frame, it)| Some((frame, position(it)?)));
        if let Some((frame, index)) = found {
            if let Frame::Let(variables) = &mut self.0[frame] {
                variables[index].1 = value;
            }
        }
    }
}
