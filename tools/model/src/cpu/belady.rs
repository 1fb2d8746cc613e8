//! The best that any replacement policy could have done. It needs the future, so it replays a log.

use rustc_hash::FxHashMap;

const NEVER: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
enum Entry {
    Reference(u32),
    /// Each set may keep this many lines.
    Flush(u32),
}

/// What the services asked of one L2.
#[derive(Clone, Debug)]
pub(crate) struct Log {
    entries: Vec<Entry>,
    limit: usize,
    /// Earlier entries only warm the cache.
    counted_from: usize,
}

impl Log {
    pub(super) fn new(limit: usize) -> Self {
        Self { entries: Vec::new(), limit, counted_from: 0 }
    }

    fn add(&mut self, entry: Entry) {
        if self.entries.len() < self.limit {
            self.entries.push(entry);
        }
    }

    pub(super) fn reference(&mut self, line: u32) {
        self.add(Entry::Reference(line));
    }

    pub(super) fn flush(&mut self, kept_ways: u32) {
        self.add(Entry::Flush(kept_ways));
    }

    pub(super) fn start_counting(&mut self) {
        self.entries.drain(..self.entries.len().saturating_sub(self.limit / 4));
        self.counted_from = self.entries.len();
    }

    /// Hits and references. A flush spares the lines that are needed soonest.
    pub(super) fn replay(&self, sets: u32, ways: u32) -> (u64, u64) {
        let (mut next_use, mut later) = (vec![NEVER; self.entries.len()], FxHashMap::default());
        for (time, entry) in self.entries.iter().enumerate().rev() {
            if let Entry::Reference(line) = entry {
                next_use[time] = later.insert(line, time).unwrap_or(NEVER);
            }
        }
        // A line is known by the time of its next use, and a set is in that order.
        let mut held = vec![Vec::new(); sets as usize];
        let (mut hits, mut references) = (0, 0);
        for (time, entry) in self.entries.iter().enumerate() {
            let set = match *entry {
                Entry::Reference(line) => &mut held[(line % sets) as usize],
                Entry::Flush(kept) => {
                    held.iter_mut().for_each(|set| set.truncate(kept as usize));
                    continue;
                }
            };
            let is_hit = set.first() == Some(&time);
            if is_hit {
                set.remove(0);
            }
            set.truncate(ways as usize - 1);
            set.insert(set.partition_point(|&other| other < next_use[time]), next_use[time]);
            references += u64::from(time >= self.counted_from);
            hits += u64::from(is_hit && time >= self.counted_from);
        }
        (hits, references)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_textbook_string_has_nine_misses_in_three_frames() {
        let mut log = Log::new(100);
        let string = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1];
        string.into_iter().for_each(|line| log.reference(line));
        assert_eq!(log.replay(1, 3), (11, 20));
        log.flush(1);
        [7, 0].into_iter().for_each(|line| log.reference(line));
        assert_eq!(log.replay(1, 3), (12, 22));
    }
}
