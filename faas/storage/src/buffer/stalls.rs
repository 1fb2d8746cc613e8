//! Learns which reads keep being squashed, so that they wait for the write instead of racing it.

use faas_speculation::ReadConflict;
use faas_types::source::Instance;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

/// A read is stalled after this many squashes in a row, as in SpecFaaS.
const SQUASHES_TO_STALL: u8 = 3;
/// After this many, waiting for the writer has not been enough, so it waits for its stage's turn.
const SQUASHES_TO_WAIT_FOR_TURN: u8 = 5;
/// After this many stalls a read is tried early again, in case the workflow has changed.
const STALLS_BETWEEN_TRIALS: u8 = 64;
const MAX_READERS: usize = 65_536;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Stall {
    UntilWrittenBy(Instance),
    UntilTurn,
}

#[derive(Debug, Default)]
struct Record {
    squashes: u8,
    stalls: u8,
    writer: Option<Instance>,
}

#[derive(Debug, Default)]
pub struct StallTable(Mutex<FxHashMap<Instance, FxHashMap<usize, Record>>>);

impl StallTable {
    pub(super) fn of(&self, reader: Instance, read: usize) -> Option<Stall> {
        let records = self.0.lock();
        let record =
            records.get(&reader)?.get(&read).filter(|it| it.squashes >= SQUASHES_TO_STALL)?;
        let writer = record.writer.filter(|_| record.squashes < SQUASHES_TO_WAIT_FOR_TURN);
        Some(writer.map_or(Stall::UntilTurn, Stall::UntilWrittenBy))
    }

    /// Call it when a stage that was begun early has run in its turn. `conflict` is the read that
    /// made it run again, if one did.
    pub fn learn(&self, reader: Instance, conflict: Option<ReadConflict>) {
        let mut readers = self.0.lock();
        if readers.len() >= MAX_READERS {
            readers.clear();
        }
        let mut records = readers.remove(&reader).unwrap_or_default();
        let conflicted_read = conflict.map(|it| it.read);
        records.retain(|&read, record| {
            record.squashes >= SQUASHES_TO_STALL || conflicted_read.is_some_and(|it| it <= read)
        });
        for record in records.values_mut().filter(|it| it.squashes >= SQUASHES_TO_STALL) {
            record.stalls += 1;
            if record.stalls == STALLS_BETWEEN_TRIALS {
                (record.squashes, record.stalls) = (SQUASHES_TO_STALL - 1, 0);
            }
        }
        if let Some(ReadConflict { read, writer }) = conflict {
            let record = records.entry(read).or_default();
            (record.squashes, record.writer) = (record.squashes.saturating_add(1), writer);
        }
        if !records.is_empty() {
            readers.insert(reader, records);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_squashes_in_a_row_stall_a_read_until_it_is_tried_again() {
        let (stalls, reader, writer) = (StallTable::default(), Instance::next(), Instance::next());
        let squash = || stalls.learn(reader, Some(ReadConflict { read: 1, writer: Some(writer) }));
        (0..2).for_each(|_| squash());
        stalls.learn(reader, None);
        (0..2).for_each(|_| squash());
        assert_eq!(stalls.of(reader, 1), None);
        squash();
        assert_eq!(
            (stalls.of(reader, 0), stalls.of(reader, 1)),
            (None, Some(Stall::UntilWrittenBy(writer)))
        );
        (0..2).for_each(|_| squash());
        assert_eq!(stalls.of(reader, 1), Some(Stall::UntilTurn));
        (0..STALLS_BETWEEN_TRIALS).for_each(|_| stalls.learn(reader, None));
        assert_eq!(stalls.of(reader, 1), None);
    }
}
